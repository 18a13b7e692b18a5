"""ImResize and Nms, the final layers of the pose estimation nets."""

import functools
import operator

import numpy as np

from jcaffe.layers.forks import im_resize, peaks
from jcaffe.onnx.graph import Graph, Size, Value, Weights
from jcaffe.onnx.lookup import rule


def _build_resize_weights(
    g: Graph, cfg: im_resize.ImResizeParameter, x: Value, axis: int, target: int
) -> Value:
    """Return the interpolation weights along ``axis``: (N, 1, output size, input size)."""
    input_size = g.as_value(x.shape[axis])
    output_size: Size = (input_size * cfg.factor).astype(np.int64) if cfg.factor else target
    items = g.arange(x.shape[0]).reshape(-1, 1, 1, 1)
    crop_fraction = items * cfg.scale_gap + float(1 - np.float32(cfg.start_scale))
    margins = g.op("Floor", input_size // 2 * crop_fraction)
    crop_size = input_size - 2 * margins
    position = (g.arange(output_size).reshape(-1, 1) + 0.5) * (crop_size / output_size) - 0.5
    base_pixel = g.op("Relu", g.op("Floor", position))
    t, pixel_indices, parts = position - base_pixel, g.arange(x.shape[axis]), []
    for step, (a, b, c, d) in enumerate(im_resize.SPLINE_COEFFICIENTS.T.tolist(), -1):
        pixel = margins + g.op("Min", g.op("Relu", base_pixel + step), crop_size - 1)
        parts.append(
            g.op("Where", g.op("Equal", pixel, pixel_indices), ((t * d + c) * t + b) * t + a, 0.0)
        )
    return g.op("Sum", *parts)


@rule(im_resize.im_resize)
def export_im_resize(
    g: Graph, cfg: im_resize.ImResizeParameter, params: Weights, x: Value
) -> Value:
    rows = _build_resize_weights(g, cfg, x, 2, cfg.target_spatial_height)
    columns = _build_resize_weights(g, cfg, x, 3, cfg.target_spatial_width).transpose(0, 1, 3, 2)
    return g.reduce("Mean", g.op("MatMul", rows, g.op("MatMul", x, columns)), [0])


@rule(peaks.nms, sharp=True)
def export_nms(g: Graph, cfg: peaks.NmsParameter, params: Weights, x: Value) -> Value:
    (n, _, height, width), max_peaks = x.shape, cfg.max_peaks
    maps = g.slice(x, 1, 0, cfg.num_parts).reshape(-1, height, width)
    padded = g.op("Pad", maps, [0, 1, 1] * 2, np.inf)
    comparisons = (
        maps > g.op("Slice", padded, [1 + i, 1 + j], [height + 1 + i, width + 1 + j], [1, 2])
        for i, j in peaks.NEIGHBOUR_OFFSETS
    )
    is_peak = functools.reduce(operator.and_, comparisons, maps > cfg.threshold).astype(np.int64)
    is_peak = g.op("Flatten", is_peak, axis=1)
    count = g.reduce("Sum", is_peak, [1]).astype(np.float32).reshape(-1, 1, 1)

    # Each peak scatters its pixel index to the column of its rank. Column 0 receives the non-peaks
    # and the last column the excess peaks; both are discarded.
    ranks = g.op("Min", g.op("CumSum", is_peak, 1) * is_peak, max_peaks + 1)
    indices = is_peak * g.op("Range", 0, height * width, 1)
    empty = g.op("Expand", 0, [n * cfg.num_parts, max_peaks + 2])
    indices = g.op("ScatterElements", empty, ranks, indices, axis=1, reduction="max")
    indices = g.op("Unsqueeze", g.slice(indices, 1, 1, -1), [2])

    def gather_scores(pixel_indices: Value) -> Value:
        flat = g.op("Flatten", maps, axis=1)
        return g.op("GatherND", flat, g.op("Unsqueeze", pixel_indices, [3]), batch_dims=1)

    rows = indices // width + np.repeat(peaks.WINDOW_OFFSETS, len(peaks.WINDOW_OFFSETS))
    columns = indices % width + np.tile(peaks.WINDOW_OFFSETS, len(peaks.WINDOW_OFFSETS))
    inside = (rows > 0) & (rows < height) & (columns > 0) & (columns < width)
    weights = g.op("Relu", gather_scores(g.op("Where", inside, rows * width + columns, 0)))
    weights = g.op("Where", inside, weights, 0.0)
    centre = [
        g.reduce("Sum", weights * coordinates, [2]) / g.reduce("Sum", weights, [2])
        for coordinates in (columns, rows)
    ]
    peak_rows = g.op(
        "Where", indices > 0, g.op("Concat", *centre, gather_scores(indices), axis=2), 0.0
    )
    table = g.op("Concat", count * np.array([1.0, 0, 0]), peak_rows, axis=1)
    return table.reshape(n, cfg.num_parts, max_peaks + 1, 3)
