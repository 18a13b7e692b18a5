"""InnerProduct and Embed, and the layers that multiply or add along some axes."""

from typing import Any

import numpy as np

from jcaffe.layers import embed, inner_product, parameter, prelu, scale
from jcaffe.layers.axes import canonicalize_axis
from jcaffe.layers.forks import axpy
from jcaffe.onnx.graph import Graph, Value, Values, Weights, get_built_structs
from jcaffe.onnx.lookup import rule


@rule(inner_product.inner_product)
def export_inner_product(
    g: Graph, cfg: inner_product.InnerProductParameter, params: Weights, x: Value
) -> Value:
    axis = canonicalize_axis(cfg.axis, x.ndim)
    rows = x if (axis, x.ndim) == (1, 2) else g.op("Flatten", x, axis=axis)
    y = g.op("Gemm", rows, params["weight"], params.get("bias"), transB=int(not cfg.transpose))
    return y if axis == 1 else y.reshape(*x.shape[:axis], cfg.num_output)


@rule(embed.embed)
def export_embed(g: Graph, cfg: embed.EmbedParameter, params: Weights, x: Value) -> Value:
    return g.op("Gather", params["weight"], x.astype(np.int64)) + params.get("bias", 0)


@rule(parameter.parameter)
def export_parameter(g: Graph, cfg: Any, params: Weights, x: Values) -> np.ndarray:
    return params["value"]


def expand_for_broadcast(g: Graph, operand: Value | np.ndarray, axes: range, ndim: int) -> Any:
    """Append size-1 axes to an operand that spans ``axes``, so that it broadcasts to ``ndim``."""
    new_axes = list(range(len(axes), ndim - axes.start)) if axes else []
    if not new_axes:
        return operand
    if isinstance(operand, Value):
        return g.op("Unsqueeze", operand, new_axes)
    return np.expand_dims(operand, new_axes)


@rule(scale.scale)
def export_scale(g: Graph, cfg: scale.ScaleParameter, params: Weights, x: Values) -> Value:
    axes, ndim = scale.get_operand_axes(cfg, get_built_structs(x)), x[0].ndim
    y = x[0] * expand_for_broadcast(g, x[1] if len(x) == 2 else params["scale"], axes, ndim)
    return y + expand_for_broadcast(g, params["bias"], axes, ndim) if cfg.bias_term else y


@rule(scale.bias)
def export_bias(g: Graph, cfg: scale.BiasParameter, params: Weights, x: Values) -> Value:
    term = x[1] if len(x) == 2 else params["bias"]
    return x[0] + expand_for_broadcast(
        g, term, scale.get_operand_axes(cfg, get_built_structs(x)), x[0].ndim
    )


@rule(prelu.prelu)
def export_prelu(g: Graph, cfg: prelu.PReLUParameter, params: Weights, x: Value) -> Value:
    return g.op("PRelu", x, expand_for_broadcast(g, params["slope"].ravel(), range(1, 2), x.ndim))


@rule(axpy.axpy)
def export_axpy(g: Graph, cfg: None, params: Weights, x: Values) -> Value:
    a, values, addend = x
    return values * expand_for_broadcast(g, a, range(a.ndim), values.ndim) + addend
