"""Reduction, maxout and ArgMax."""

import numpy as np

from jcaffe.layers import argmax, maxout, reduction
from jcaffe.layers.axes import canonicalize_axis
from jcaffe.onnx.graph import Graph, Value, Values, Weights, multiply_sizes
from jcaffe.onnx.lookup import rule

REDUCE_OPERATORS = {"SUM": "Sum", "ASUM": "L1", "SUMSQ": "SumSquare", "MEAN": "Mean"}


@rule(reduction.reduction)
def export_reduction(
    g: Graph, cfg: reduction.ReductionParameter, params: Weights, x: Value
) -> Value:
    axes, _ = reduction.get_axes_and_divisor(cfg, x.built)
    return g.reduce(REDUCE_OPERATORS[cfg.operation], x, axes, keepdims=False) * cfg.coeff


@rule(maxout.maxout)
def export_maxout(g: Graph, cfg: maxout.MyMaxoutParameter, params: Weights, x: Value) -> Value:
    n, c, *rest = x.shape
    groups = x.reshape(n, cfg.num_output, c // cfg.num_output, *rest)
    return g.reduce("Max", groups, [2], keepdims=False)


def compute_top_k(g: Graph, x: Value, k: int, axis: int, size: int | Value) -> Values:
    """Return top-k indices and values. Caffe breaks ties by the higher index, TopK by the lower."""
    if k == 1:
        indices, values = (
            g.op("ArgMax", x, axis=axis, select_last_index=1),
            g.reduce("Max", x, [axis]),
        )
    else:
        values, from_end = g.ops("TopK", 2, g.flip(x, axis), [k], axis=axis)
        indices = (size - 1) - from_end
    return indices.astype(np.float32), values


@rule(argmax.argmax, sharp=True)
def export_argmax(g: Graph, cfg: argmax.ArgMaxParameter, params: Weights, x: Value) -> Value:
    if cfg.axis is not None:
        axis = canonicalize_axis(cfg.axis, x.ndim)
        return compute_top_k(g, x, cfg.top_k, axis, x.shape[axis])[cfg.out_max_val]
    size = multiply_sizes(x.shape[1:])
    indices_and_values = compute_top_k(g, x.reshape(x.shape[0], 1, size), cfg.top_k, 2, size)
    y = g.op("Concat", *indices_and_values, axis=1) if cfg.out_max_val else indices_and_values[0]
    return g.op("Unsqueeze", y, list(range(3, x.ndim))) if x.ndim > 3 else y
