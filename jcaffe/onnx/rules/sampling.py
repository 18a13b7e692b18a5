"""ROIAlign and DeformableConvolution. Most forks handle borders unlike the ONNX operators."""

import functools
import itertools
import operator
from collections.abc import Iterable

import numpy as np

from jcaffe.layers.forks import deformable, roi_align
from jcaffe.layers.windows import make_convolution_window
from jcaffe.onnx.graph import Graph, Size, Value, Values, Weights
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.regions import split_padded_regions

Taps = list[tuple[Value, Value]]


def sum_values(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


def clip_coordinates(g: Graph, points: Value, size: Size) -> Value:
    return g.op("Max", g.op("Min", *g.promote_dtypes(points, size - 1)), 0.0)


def compute_taps(
    g: Graph, points: Value, size: Size, inside: Value | None = None, cubic: bool = False
) -> Taps:
    """Return the index and weight of each pixel that neighbours ``points`` along one axis."""
    low = g.op("Floor", points)
    t = points - low
    s = 1 - t
    weights = [-t * s * s, s * (1 + t * s), t * (1 + t * s), -s * t * t] if cubic else [s, t]
    if inside is not None:
        weights = [g.op("Where", inside, weight, 0.0) for weight in weights]
    shifted = enumerate(weights, -1 if cubic else 0)
    return [
        (clip_coordinates(g, low + shift, size).astype(np.int64), weight)
        for shift, weight in shifted
    ]


def interpolate_pixels(g: Graph, pixels: Value, rows: Taps, columns: Taps) -> Value:
    """Return the weighted sum of ``pixels[i + j]`` over row taps ``i`` and column taps ``j``."""
    return sum_values(
        g.op("Gather", pixels, i + j) * g.op("Unsqueeze", a * b, [-1])
        for (i, a), (j, b) in itertools.product(rows, columns)
    )


def compute_region_taps(
    g: Graph, cfg: roi_align.Sampling, first: Value, last: Value, t: np.ndarray, size: Size
) -> Taps:
    """Return the taps at the fractions ``t`` of the interval from ``first`` to ``last``."""
    if cfg.fork == "mscnn":
        points = (1 - t) * first + t * last
        return compute_taps(
            g, points - 0.5, size, (last > first) & (points >= 0) & (points <= size)
        )
    if cfg.fork == "affordance":
        length = g.op("Max", last - first + 1, 1.0)
        ends = (
            clip_coordinates(g, first + (t + offset / t.size) * length, size)
            for offset in (-0.5, 0.5)
        )
        return compute_taps(g, sum_values(ends) / 2, size)
    end = g.op("Floor", size / cfg.scale + 0.5) - 1
    first, last = g.op("Max", first, 0.0), g.op("Min", last, end)
    points = clip_coordinates(g, first + t * g.op("Max", last - first + 1, 1.0), size)
    return compute_taps(g, points, size, None if cfg.cubic else points < size - 1, cfg.cubic)


@rule(
    roi_align.roi_align,
    roi_align.corner_roi_align,
    roi_align.max_roi_align,
    roi_align.roi_alignment,
    sharp=True,
)
def export_roi_align(g: Graph, cfg: roi_align.Sampling, params: Weights, x: Values) -> Value:
    image, corners = split_padded_regions(g, x[1], cfg.pad_ratio)
    (_, c, h, w), image = x[0].shape, image.astype(np.int64)
    if cfg.fork == "detectron":
        return g.op(
            "RoiAlign",
            x[0],
            corners,
            image.reshape(-1),
            output_height=cfg.bins[0],
            output_width=cfg.bins[1],
            sampling_ratio=cfg.samples,
            spatial_scale=cfg.scale,
            coordinate_transformation_mode="output_half_pixel",
        )
    scaled = (corners * cfg.scale).reshape(-1, 4, 1)
    left, top, right, bottom = g.ops("Split", 4, scaled, axis=1, num_outputs=4)
    rows = compute_region_taps(g, cfg, top, bottom, cfg.compute_fractions(cfg.bins[0])[:, None], h)
    rows = [((image.reshape(-1, 1, 1) * h + i) * w, weight) for i, weight in rows]
    columns = compute_region_taps(g, cfg, left, right, cfg.compute_fractions(cfg.bins[1]), w)
    y = interpolate_pixels(g, x[0].transpose(0, 2, 3, 1).reshape(-1, c), rows, columns).transpose(
        0, 3, 1, 2
    )
    window = [cfg.samples] * 2
    return y if cfg.samples == 1 else g.op("MaxPool", y, kernel_shape=window, strides=window)


@rule(deformable.deformable_convolution, sharp=True)
def export_deformable_convolution(
    g: Graph, cfg: deformable.DeformableConvolutionParameter, params: Weights, x: Values
) -> Value:
    """Gather the sampled values as channels, then apply a 1x1 convolution."""
    (n, c, h, w), size, groups = x[0].shape, x[1].shape[2:], cfg.deformable_group
    window = make_convolution_window(cfg, 2)
    kernel = np.indices(window.kernel, np.float32).reshape(2, -1, 1, 1)
    offsets = g.ops(
        "Split", 2, x[1].reshape(n * groups, kernel[0].size, 2, *size), axis=2, num_outputs=2
    )
    points = [  # (N G, K, H', W')
        g.arange(size[i]).reshape(-1, *[1] * (1 - i)) * window.stride[i]
        + (kernel[i] * window.dilation[i] - window.pad[i][0])
        + g.op("Squeeze", offsets[i], [2])
        for i in (0, 1)
    ]
    rows, columns = (
        compute_taps(g, p, length, (p >= 0) & (p < length))
        for p, length in zip(points, (h, w), strict=True)
    )
    plane = g.arange(n * groups).astype(np.int64).reshape(-1, 1, 1, 1)
    rows = [((plane * h + i) * w, tap_weight) for i, tap_weight in rows]
    pixels = x[0].reshape(n * groups, c // groups, -1).transpose(0, 2, 1).reshape(-1, c // groups)
    patches = interpolate_pixels(g, pixels, rows, columns).transpose(0, 4, 1, 2, 3)
    weight = params["weight"].reshape(cfg.num_output, -1, 1, 1)
    patches = patches.reshape(n, c * kernel[0].size, *size)
    return g.op("Conv", patches, weight, params.get("bias"), group=cfg.group)
