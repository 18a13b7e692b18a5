"""Interp, SpatialTransformer and both variants of Upsample: nearest-neighbour and unpooling."""

from typing import Any

import numpy as np

from jcaffe.layers.forks import interp, spatial_transformer, upsample
from jcaffe.onnx.graph import END, Graph, Value, Values, Weights, get_built_structs, multiply_sizes
from jcaffe.onnx.lookup import rule


def compute_interp_size(cfg: interp.InterpParameter, x: Values) -> list[Any]:
    """Return the top's height and width."""
    if cfg.use_blob_size:
        return list(x[1].shape[2:])
    factor_count = sum(factor is not None for factor in (cfg.shrink_factor, cfg.zoom_factor))
    if factor_count != 1 and cfg.height is not None and cfg.width is not None:
        return [cfg.height, cfg.width]
    if not factor_count:
        return list(x[1].shape[2:])
    spans = [length + (cfg.pad_beg + cfg.pad_end - 1) for length in x[0].shape[2:]]
    return [span // (cfg.shrink_factor or 1) * (cfg.zoom_factor or 1) + 1 for span in spans]


@rule(interp.interp)
def export_interp(g: Graph, cfg: interp.InterpParameter, params: Weights, x: Values) -> Value:
    y, size = x[0], compute_interp_size(cfg, x)
    if cfg.pad_beg or cfg.pad_end:
        y = g.op("Slice", y, [-cfg.pad_beg] * 2, [cfg.pad_end or END] * 2, [2, 3])
    attributes = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    return g.op("Resize", y, None, None, [*x[0].shape[:2], *size], **attributes)


@rule(upsample.nearest_upsample)
def export_nearest_upsample(
    g: Graph, cfg: upsample.UpsampleParameter, params: Weights, x: Value
) -> Value:
    scale = float(upsample.get_block_shape(cfg, x.built, 1)[-1])
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return g.op("Resize", x, None, [1.0, 1.0, scale, scale], mode="nearest", **attributes)


@rule(upsample.unpool)
def export_unpool(g: Graph, cfg: upsample.UpsampleParameter, params: Weights, x: Values) -> Value:
    """Each output pixel gathers the last value whose index refers to it, or 0 if none does."""
    (n, c, *input_size), size = (
        x[0].shape,
        list[Any](upsample.compute_unpooled_size(cfg, get_built_structs(x))),
    )
    if cfg.upsample_h is None:
        for i, trim in enumerate((cfg.pad_out_h, cfg.pad_out_w)):
            size[i] = input_size[i] * ((size[i] + trim) // x[0].built.shape[2 + i]) - trim
    count = multiply_sizes(input_size)
    values, indices = (bottom.reshape(*bottom.shape[:2], count) for bottom in x)
    if x[1].built.shape[1] > x[0].built.shape[1]:
        indices = g.op("Slice", indices, [0], [c], [1])
    source_indices = g.op("Expand", g.op("Range", 1, count + 1, 1), [n, c, count])
    zeros = g.op("Expand", 0, [n, c, multiply_sizes(size)])
    sources = g.op(
        "ScatterElements", zeros, indices.astype(np.int64), source_indices, axis=2, reduction="max"
    )
    y = g.op("GatherElements", g.op("Pad", values, [0, 0, 1, 0, 0, 0]), sources, axis=2)
    return y.reshape(n, c, *size)


@rule(spatial_transformer.spatial_transformer)
def export_spatial_transformer(
    g: Graph, cfg: spatial_transformer.SpatialTransformerParameter, params: Weights, x: Values
) -> Value:
    (n, _, *size), fixed = x[0].shape, spatial_transformer.get_fixed_entries(cfg)
    (height, width), input_entry_count = (
        spatial_transformer.get_output_size(cfg, size),
        fixed.count(None),
    )
    input_entries = (
        g.slice(x[1].reshape(n, 1, 1, input_entry_count), 3, i, i + 1)
        for i in range(input_entry_count)
    )
    theta = [next(input_entries) if entry is None else entry for entry in fixed]
    rows = (g.arange(height) * 2 / height - 1).reshape(height, 1, 1)
    columns = (g.arange(width) * 2 / width - 1).reshape(width, 1)
    # GridSample's origin is a pixel's edge, not its centre, and its order is (column, row).
    points = [
        rows * a + columns * b + c + g.full([n, 1, 1, 1], 1.0) / length
        for (a, b, c), length in ((theta[3:], size[1]), (theta[:3], size[0]))
    ]
    return g.op("GridSample", x[0], g.op("Concat", *points, axis=3))
