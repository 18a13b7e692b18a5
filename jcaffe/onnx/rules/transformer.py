"""MultiHeadAttention, MatMul, GELU, and LayerNorm, RMSNorm and GroupNorm."""

import math

import numpy as np

from jcaffe.layers import attention, gelu, group_norm, layer_norm, matmul
from jcaffe.layers.standardization import Grouping
from jcaffe.onnx.graph import Graph, Value, Values, Weights, get_built_structs
from jcaffe.onnx.lookup import rule


@rule(gelu.gelu)
def export_gelu(g: Graph, cfg: gelu.GELUParameter, params: Weights, x: Value) -> Value:
    if cfg.approximate:
        odd_part = g.op("Tanh", (x + x**3 * gelu.CUBIC_COEFFICIENT) * gelu.TANH_SCALE)
    else:
        odd_part = g.op("Erf", x / math.sqrt(2))
    return x * (odd_part + 1) * 0.5


@rule(matmul.matmul)
def export_matmul(g: Graph, cfg: matmul.MatMulParameter, params: Weights, x: Values) -> Value:
    operands = (
        bottom.transpose(*range(bottom.ndim - 2), bottom.ndim - 1, bottom.ndim - 2)
        if is_transposed
        else bottom
        for bottom, is_transposed in zip(x, (cfg.transpose_a, cfg.transpose_b), strict=True)
    )
    return g.op("MatMul", *operands)


def normalize_groups(g: Graph, grouping: Grouping, eps: float, params: Weights, x: Value) -> Value:
    """Normalize ``x``, which has the axes of ``grouping.shape``."""
    if grouping.is_centered:
        x = x - g.reduce("Mean", x, grouping.statistic_axes)
    y = x / g.op("Sqrt", g.reduce("Mean", x * x, grouping.statistic_axes) + eps)
    blobs = {name: grouping.broadcast_parameter(blob) for name, blob in params.items()}
    return y * blobs.get("scale", 1) + blobs.get("bias", 0)


@rule(layer_norm.layer_norm, layer_norm.per_item_layer_norm, layer_norm.rms_norm)
def export_layer_norm(g: Graph, cfg: layer_norm.Config, params: Weights, x: Value) -> Value:
    grouping = layer_norm.get_grouping(cfg, x.built)
    first, last = grouping.statistic_axes[0], grouping.statistic_axes[-1]
    if grouping.is_centered and last == x.ndim - 1 and "scale" in params:
        blobs = params["scale"], params.get("bias")
        return g.op("LayerNormalization", x, *blobs, axis=first, epsilon=cfg.eps)
    return normalize_groups(g, grouping, cfg.eps, params, x)


@rule(group_norm.group_norm)
def export_group_norm(
    g: Graph, cfg: group_norm.GroupNormParameter, params: Weights, x: Value
) -> Value:
    # Opset 18's GroupNormalization is deprecated, and has one scale for each group.
    grouping = group_norm.get_grouping(cfg, x.built)
    axis = grouping.parameter_axes[0]
    grouped = x.reshape(*x.shape[:axis], *grouping.shape[axis : axis + 2], *x.shape[axis + 1 :])
    return normalize_groups(g, grouping, cfg.eps, params, grouped).reshape(*x.shape)


@rule(attention.multi_head_attention)
def export_multi_head_attention(
    g: Graph, cfg: attention.MultiHeadAttentionParameter, params: Weights, x: Values
) -> Value:
    def apply_projection(name: str, source: Value) -> Value:
        return g.op("MatMul", source, params[f"{name}_weight"].T) + params.get(f"{name}_bias", 0)

    sources = [x[i] for i in attention.get_source_indices(cfg, get_built_structs(x))]
    width = len(params["query_weight"])
    head_dim = width // cfg.num_heads
    query, key, value = (
        g.op("Reshape", apply_projection(name, source), [0, 0, cfg.num_heads, head_dim])
        for name, source in zip(attention.PROJECTIONS, sources, strict=True)
    )
    scores = g.op("MatMul", query.transpose(0, 2, 1, 3), key.transpose(0, 2, 3, 1)) * head_dim**-0.5
    allowed = None
    if cfg.has_mask:
        new_axes = list(attention.get_mask_axes(x[-1].ndim))
        allowed = (g.op("Unsqueeze", x[-1], new_axes) if new_axes else x[-1]) > 0.5
    if cfg.causal:
        rows, columns = (g.arange(source.shape[1]) for source in sources[:2])
        triangle = g.op("Unsqueeze", rows, [1]) >= columns
        allowed = triangle if allowed is None else allowed & triangle
    if allowed is not None:
        scores = g.op("Where", allowed, scores, float(np.finfo(np.float32).min))
    probabilities = g.op("Softmax", scores, axis=-1)
    if cfg.has_mask:  # The softmax of a fully masked row is uniform.
        probabilities = probabilities * allowed
    heads = g.op("MatMul", probabilities, value.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
    return apply_projection("output", g.op("Reshape", heads, [0, 0, width]))
