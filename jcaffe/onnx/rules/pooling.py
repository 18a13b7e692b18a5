"""Pooling and SPP.

Runtimes implement ``ceil_mode`` differently, so it is never used: the part of the last window that
extends beyond the input is exported as padding.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jcaffe.kernels.window import Window
from jcaffe.layers import pooling, spp
from jcaffe.layers.windows import PoolingParameter, make_pooling_window
from jcaffe.onnx.graph import Graph, Value, Values, Weights, is_static, multiply_sizes
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.convolution import get_window_attributes
from jcaffe.onnx.rules.elementwise import RANDOM_LAYER_MESSAGE


def get_pooling_window(cfg: PoolingParameter, x: Value) -> Window:
    """Return the window. For a dynamic size, the high padding is the maximum over all sizes."""
    window = make_pooling_window(cfg, x.built.shape[2:])
    if is_static(x.shape[2:]):
        return window
    rounds_up = cfg.round_mode == "CEIL" and cfg.ceil_mode
    axes = zip(window.kernel, window.stride, window.pad, strict=True)
    pad = tuple((low, min(low + (s - 1) * rounds_up, k - 1)) for k, s, (low, _) in axes)
    return window._replace(pad=pad)


def apply_average_pool(g: Graph, x: Value, window: Window) -> Value:
    """Average as Caffe does: the divisor counts padding, but not the overhang beyond it."""
    # An explicit Pad, because OpenCV 4 ignores count_include_pad.
    before = [low for low, _ in window.pad]
    if any(before):
        after = [min(low, high) for low, high in window.pad]
        x = g.op("Pad", x, [0, 0, *before, 0, 0, *after])
    overhang = window._replace(pad=tuple((0, max(high - low, 0)) for low, high in window.pad))
    return g.op("AveragePool", x, count_include_pad=0, **get_window_attributes(overhang))


def apply_stochastic_pool(g: Graph, x: Value, mean: Callable[[Value], Value]) -> Value:
    """Compute test-time stochastic pooling: ``mean(x * x) / mean(x)``."""
    means = mean(x)
    return g.op("Where", means > 0, mean(x * x) / means, 0.0)


def apply_pooling(g: Graph, cfg: PoolingParameter, x: Value, train: bool) -> Value:
    window = get_pooling_window(cfg, x)
    prefix, window_attributes = (
        ("Global", {}) if cfg.global_pooling else ("", get_window_attributes(window))
    )
    if cfg.pool == "MAX":
        return g.op(f"{prefix}MaxPool", x, **window_attributes)
    if cfg.pool == "AVE":
        return (
            g.op("GlobalAveragePool", x) if cfg.global_pooling else apply_average_pool(g, x, window)
        )
    if train:
        raise ValueError(RANDOM_LAYER_MESSAGE)
    return apply_stochastic_pool(
        g, x, lambda values: g.op(f"{prefix}AveragePool", values, **window_attributes)
    )


@rule(pooling.pooling, pooling.stochastic_pooling, sharp=lambda node: len(node.tops) == 2)
def export_pooling(
    g: Graph, cfg: PoolingParameter, params: Weights, x: Value, *, train: bool, num_tops: int
) -> Values:
    if num_tops == 1:
        return (apply_pooling(g, cfg, x, train),)
    n, c, *size = x.shape
    if cfg.global_pooling:
        return apply_pooling(g, cfg, x, train), g.op(
            "ArgMax", x.reshape(n, c, -1, *[1] * (len(size) - 1)), axis=2
        )
    y, indices = g.ops("MaxPool", 2, x, **get_window_attributes(get_pooling_window(cfg, x)))
    # ONNX indexes the flattened blob, and Caffe one flattened channel.
    return y, indices % multiply_sizes(size)


def pool_into_bins(g: Graph, method: str, x: Value, bins: int) -> Value:
    """Pool one level of SPP for a dynamic size, where the kernel cannot be an attribute."""
    n, c, *size = x.shape
    kernel = [(length + (bins - 1)) // bins for length in size]
    total_padding = [k * bins - length for k, length in zip(kernel, size, strict=True)]
    pads = [
        0,
        0,
        *((padding + 1) // 2 for padding in total_padding),
        0,
        0,
        *(padding // 2 for padding in total_padding),
    ]
    padded = g.op("Pad", x, pads, -np.inf if method == "MAX" else 0.0)
    cells = padded.reshape(n, c, bins, kernel[0], bins, kernel[1])

    def reduce_cells(values: Value) -> Value:
        return g.reduce("Max" if method == "MAX" else "Mean", values, (3, 5), keepdims=False)

    return (
        apply_stochastic_pool(g, cells, reduce_cells)
        if method == "STOCHASTIC"
        else reduce_cells(cells)
    )


@rule(spp.spp)
def export_spp(g: Graph, cfg: spp.SPPParameter, params: Weights, x: Value, *, train: bool) -> Any:
    if train and cfg.pool == "STOCHASTIC":
        raise ValueError(RANDOM_LAYER_MESSAGE)
    if is_static(x.shape[2:]):
        levels = [
            apply_pooling(g, level, x, train)
            for level in spp.build_pyramid_levels(cfg, *x.shape[2:])
        ]
    else:
        levels = [pool_into_bins(g, cfg.pool, x, 2**i) for i in range(cfg.pyramid_height)]
    if len(levels) == 1:
        return levels[0]
    return g.op("Concat", *(g.op("Flatten", level) for level in levels), axis=1)
