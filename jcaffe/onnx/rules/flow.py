"""The layers of FlowNet and its successors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jcaffe.layers.forks import augmentation, channel_norm, correlation, exp_max, resample, warp
from jcaffe.layers.forks.accum import AccumParameter, accum, create_interp_config
from jcaffe.layers.forks.neg_relu import neg_relu
from jcaffe.layers.relu import ReLUParameter
from jcaffe.onnx.graph import Graph, Size, Value, Values, Weights, is_static
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.elementwise import export_exp, export_relu
from jcaffe.onnx.rules.resizing import export_interp


def size_to_float(g: Graph, size: Size) -> Value:
    """Convert a size to a float32 scalar."""
    return (
        g.as_value(size).astype(np.float32) if isinstance(size, Value) else g.as_value(float(size))
    )


def evaluate_triangle_kernel(g: Graph, distance: Value) -> Value:
    return g.op("Relu", 1 - distance)


def evaluate_cubic_kernel(g: Graph, d: Value) -> Value:
    near, far = 1 + d - d * d * 1.5, evaluate_triangle_kernel(g, d - 1) ** 2 / 2
    return (1 - d) * g.op("Where", d < 1, near, far)


def build_interpolation_matrix(
    g: Graph,
    positions: Value,
    size: Size,
    kernel: Callable[..., Value] = evaluate_triangle_kernel,
    kernel_scale: Any = 1,
) -> Value:
    """Return the (positions, size) matrix of each pixel's weight at each sample position."""
    weights = kernel(g, g.op("Abs", positions.reshape(-1, 1) - g.arange(size)) / kernel_scale)
    total = g.reduce("Sum", weights, [1])
    return weights / (total + g.op("Equal", total, 0.0))


def interpolate_separable(g: Graph, x: Value, vertical: Value, horizontal: Value) -> Value:
    return g.op("MatMul", g.op("MatMul", vertical, x), horizontal.transpose(1, 0))


@rule(resample.resample)
def export_resample(g: Graph, cfg: resample.ResampleParameter, params: Weights, x: Values) -> Value:
    input_size, output_size = (
        x[0].shape[2:],
        x[1].shape[2:] if len(x) == 2 else (cfg.height, cfg.width),
    )
    if len(x) == 1 and not cfg.height:
        output_size = tuple(
            g.op("Round", size_to_float(g, n) * cfg.factor).astype(np.int64) for n in input_size
        )
        output_size = (
            resample.compute_configured_size(cfg, (x[0].built,))
            if is_static(input_size)
            else output_size
        )
    steps = [
        size_to_float(g, n) / size_to_float(g, count)
        for n, count in zip(input_size, output_size, strict=True)
    ]
    positions = [g.arange(output_size[i]) * steps[i] + steps[1 - i] / 2 - 0.5 for i in range(2)]
    if cfg.type == "NEAREST":
        y = x[0]
        for i in range(2):
            first = g.op("Floor", positions[i])
            nearest = g.op(
                "Min", first + (positions[i] - first >= 0.5), size_to_float(g, input_size[i] - 1)
            )
            y = g.op("Gather", y, nearest.astype(np.int64), axis=2 + i)
        return y
    is_downsampling, kernel = (
        g.op("Max", *steps) > 1,
        evaluate_cubic_kernel if cfg.type == "CUBIC" else evaluate_triangle_kernel,
    )
    kernel_scales = [
        g.op("Where", is_downsampling, step, 1.0) if cfg.antialias else 1 for step in steps
    ]
    return interpolate_separable(
        g,
        x[0],
        *(
            build_interpolation_matrix(g, positions[i], input_size[i], kernel, kernel_scales[i])
            for i in range(2)
        ),
    )


@rule(resample.downsample)
def export_downsample(
    g: Graph, cfg: resample.DownsampleParameter, params: Weights, x: Values
) -> Value:
    output_size, matrices = x[1].shape[2:] if len(x) == 2 else (cfg.top_height, cfg.top_width), []
    for n, count in zip(x[0].shape[2:], output_size, strict=True):
        step = g.op("Max", size_to_float(g, n - 1), 1.0) / g.op(
            "Max", size_to_float(g, count - 1), 1.0
        )
        matrices.append(
            build_interpolation_matrix(g, g.arange(count) * step, n, evaluate_triangle_kernel, step)
        )
    is_nan = g.op("IsNaN", x[0])
    total = interpolate_separable(g, g.op("Where", is_nan, 0.0, x[0]), *matrices)
    valid_fraction = 1 - interpolate_separable(g, is_nan.astype(np.float32), *matrices)
    return g.op("Where", valid_fraction < 2 / 3, math.nan, total / valid_fraction)


@rule(accum)
def export_accum(g: Graph, cfg: AccumParameter, params: Weights, x: Values) -> Value:
    def get_max_size(*sizes: Size) -> Any:
        return max(sizes) if is_static(sizes) else g.op("Max", *sizes)

    size, concat_count = (
        create_interp_config(cfg, [bottom.shape[2:] for bottom in x], get_max_size),
        len(x) - cfg.have_reference,
    )
    return g.op(
        "Concat",
        *(export_interp(g, size, params, (bottom,)) for bottom in x[:concat_count]),
        axis=1,
    )


@rule(augmentation.augmentation)
def export_augmentation(
    g: Graph, cfg: augmentation.AugmentationParameter, params: Weights, x: Value
) -> Value:
    """The model is stateless, so every run uses the stored iteration count."""
    y, matrices = x, []
    for n, count in zip(x.shape[2:], augmentation.get_crop_size(cfg), strict=False):
        last = g.op("Relu", size_to_float(g, n - 1) - augmentation.EDGE_MARGIN)
        matrices.append(
            build_interpolation_matrix(
                g, g.op("Min", g.arange(count) + size_to_float(g, n - count) / 2, last), n
            )
        )
    y = interpolate_separable(g, x, *matrices) if matrices else x
    if not cfg.recompute_mean:
        return y - np.reshape(cfg.mean, (-1, 1, 1)) if cfg.mean else y
    mean: Any = params["pixel_mean" if cfg.mean_per_pixel else "channel_mean"]
    if weight := np.asarray(augmentation.compute_batch_weight(cfg, dict[str, Any](params))).item():
        axes = [0] if cfg.mean_per_pixel else [0, 2, 3]
        mean = g.reduce("Mean", y, axes) * weight + mean * (1 - weight)
    return y - mean


def correlate_bottoms(
    g: Graph,
    cfg: correlation.CorrelationParameter,
    searches: Sequence[correlation.SearchRange],
    x: Values,
) -> Value:
    """Correlate the first bottom with one slice of the second bottom per shift."""
    vertical, horizontal = searches
    max_shifts = [max(-s.shifts[0], s.shifts[-1]) for s in searches]
    margins = [-s.start for s in searches]
    size = [length + 2 * margin for length, margin in zip(x[0].shape[2:], margins, strict=True)]
    a = g.op("Pad", x[0], [0, 0, *margins] * 2)
    b = g.op("Pad", x[1], [0, 0, *np.add(margins, max_shifts).tolist()] * 2)
    planes = []
    for i in vertical.shifts:
        rows = g.slice(b, 2, max_shifts[0] + i, size[0] + (max_shifts[0] + i))
        for j in horizontal.shifts:
            shifted = g.slice(rows, 3, max_shifts[1] + j, size[1] + (max_shifts[1] + j))
            is_product = cfg.correlation_type == "MULTIPLY"
            planes.append(
                g.reduce("Mean", a * shifted if is_product else g.op("Abs", a - shifted), [1])
            )
    patch = {"kernel_shape": [cfg.kernel_size] * 2, "strides": [cfg.stride_1] * 2}
    return g.op("AveragePool", g.op("Concat", *planes, axis=1), **patch)


@rule(correlation.correlation)
def export_correlation(
    g: Graph, cfg: correlation.CorrelationParameter, params: Weights, x: Values
) -> Value:
    return correlate_bottoms(g, cfg, correlation.get_2d_search_ranges(cfg), x)


@rule(correlation.correlation_1d)
def export_correlation_1d(
    g: Graph, cfg: correlation.CorrelationParameter, params: Weights, x: Values
) -> Value:
    return correlate_bottoms(g, cfg, correlation.get_1d_search_ranges(cfg), x)


@rule(channel_norm.channel_norm)
def export_channel_norm(g: Graph, cfg: None, params: Weights, x: Value) -> Value:
    return g.reduce("L2", x, [1])


@rule(neg_relu)
def export_neg_relu(g: Graph, cfg: ReLUParameter, params: Weights, x: Value) -> Value:
    return -export_relu(g, cfg, params, -x)


@rule(exp_max.neg_square)
def export_neg_square(g: Graph, cfg: None, params: Weights, x: Value) -> Value:
    return -(x * x)


@rule(exp_max.exp_max)
def export_exp_max(g: Graph, cfg: exp_max.ExpMaxParameter, params: Weights, x: Value) -> Value:
    return export_exp(g, exp_max.create_exp_config(cfg), params, x - g.reduce("Max", x, [1]))


@rule(warp.grid)
def export_grid(g: Graph, cfg: None, params: Weights, x: Value) -> Value:
    n, _, h, w = x.shape
    positions = g.arange(w), g.arange(h).reshape(-1, 1)
    return g.op(
        "Concat", *(g.op("Expand", coordinate, [n, 1, h, w]) for coordinate in positions), axis=1
    )


@rule(warp.warp, warp.point_warp, sharp=True)
def export_warp(g: Graph, cfg: warp.WarpConfig, params: Weights, x: Values) -> Value:
    size = g.as_value(list(x[0].shape[:1:-1])).astype(np.float32).reshape(2, 1, 1)
    has_points = cfg.fork == "liteflownet"
    points = x[1] if has_points else x[1] + export_grid(g, None, params, x[1])
    # GridSample maps -1 and 1 to the outer edges of the image.
    scaled = ((points * 2 + 1) / size - 1).transpose(0, 2, 3, 1)
    y = g.op("GridSample", x[0], scaled, padding_mode="zeros" if has_points else "border")
    if has_points:
        return y
    inside = (points >= 0) & (points <= size - 1 if cfg.fork == "pwcnet" else points < size)
    return g.op("Where", g.slice(inside, 1, 0, 1) & g.slice(inside, 1, 1), y, cfg.fill)


@rule(warp.flow_warp, sharp=True)
def export_flow_warp(g: Graph, cfg: warp.FlowWarpParameter, params: Weights, x: Values) -> Value:
    return export_warp(g, warp.create_flownet_config(cfg), params, x)
