"""ROIPooling and PSROIPooling."""

import numpy as np

from jcaffe.layers.forks import psroi_pooling, roi_pooling
from jcaffe.onnx.graph import Graph, Size, Value, Values, Weights
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.suppression import compute_box_sizes


def split_padded_regions(g: Graph, regions: Value, pad_ratio: float) -> tuple[Value, Value]:
    """Return each region's image index, (R, 1), and its corners padded by ``pad_ratio``, (R, 4)."""
    image, corners = g.ops("Split", 2, regions.reshape(regions.shape[0], 5), [1, 4], axis=1)
    pads = (compute_box_sizes(g, corners) + 1) * pad_ratio
    return image, corners + g.op("Concat", -pads, pads, axis=1) if pad_ratio else corners


@rule(roi_pooling.roi_pooling, sharp=True)
def export_roi_pooling(
    g: Graph, cfg: roi_pooling.ROIPoolingParameter, params: Weights, x: Values
) -> Value:
    rows, bins = x[1].reshape(x[1].shape[0], 5), (cfg.pooled_h, cfg.pooled_w)
    if cfg.pad_ratio:
        rows = g.op("Concat", *split_padded_regions(g, x[1], cfg.pad_ratio), axis=1)
    return g.op("MaxRoiPool", x[0], rows, pooled_shape=bins, spatial_scale=cfg.spatial_scale)


@rule(psroi_pooling.psroi_pooling, sharp=True)
def export_psroi_pooling(
    g: Graph, cfg: psroi_pooling.PSROIPoolingParameter, params: Weights, x: Values
) -> Value:
    """Compute each bin's mean as a product with normalised row and column weights."""
    (n, _, h, w), bins = x[0].shape, cfg.group_size
    image, *corners = g.ops("Split", 5, x[1].reshape(-1, 5, 1), axis=1, num_outputs=5)
    # ONNX's Round rounds half to even, whereas C rounds half away from zero.
    left, top, right, bottom = (
        g.op("Sign", corner) * g.op("Floor", g.op("Abs", corner) + 0.5) for corner in corners
    )

    def compute_bin_weights(first: Value, last: Value, size: Size) -> Value:  # (R, G, size)
        start = first * cfg.spatial_scale
        step = g.op("Max", (last + 1) * cfg.spatial_scale - start, 0.1) / bins
        # The layer's fused multiply-add rounds once, which can determine a bin edge. This also
        # rounds once, because the products and the first sum are exact.
        coarse, bin_indices = g.op("Floor", step * 256) / 256, np.arange(bins + 1.0)[:, None]
        edges, pixels = (
            (coarse * bin_indices + start) + (step - coarse) * bin_indices,
            g.arange(size),
        )
        begin, end = g.op("Floor", g.slice(edges, 1, 0, -1)), g.op("Ceil", g.slice(edges, 1, 1))
        inside = ((pixels >= begin) & (pixels < end)).astype(np.float32)
        return inside / g.op("Max", g.reduce("Sum", inside, [2]), 1.0)

    image_mask = g.op("Equal", g.op("Floor", image), g.arange(n))  # (R, 1, N)
    rows = g.op("Unsqueeze", compute_bin_weights(top, bottom, h), [2]) * g.op(
        "Unsqueeze", image_mask, [3]
    )
    features = x[0].reshape(n, cfg.output_dim, bins, bins, h, w).transpose(2, 0, 4, 1, 3, 5)
    strips = g.op(
        "MatMul",
        rows.transpose(1, 0, 2, 3).reshape(bins, -1, n * h),
        features.reshape(bins, n * h, -1),
    ).reshape(bins, -1, cfg.output_dim, bins, w)
    weighted = strips * g.op("Unsqueeze", compute_bin_weights(left, right, w), [1])
    return g.reduce("Sum", weighted, [4], keepdims=False).transpose(1, 2, 0, 3)
