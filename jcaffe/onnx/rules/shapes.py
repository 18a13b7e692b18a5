"""Data movement layers: reshaping, transposition, concatenation, slicing and tiling."""

import itertools
from typing import Any

import numpy as np

from jcaffe.layers import concat, crop, embed, reshape, split, tile
from jcaffe.layers import filter as filter_layer
from jcaffe.layers.axes import canonicalize_axis
from jcaffe.layers.forks import crop_center, permute, reorg, reverse, shuffle_channel
from jcaffe.onnx.graph import Graph, Value, Values, Weights, get_built_structs, multiply_sizes
from jcaffe.onnx.lookup import rule


@rule(reshape.reshape)
def export_reshape(g: Graph, cfg: reshape.ReshapeParameter, params: Weights, x: Value) -> Value:
    start, stop = reshape.get_replaced_axes(cfg, x.ndim)
    dims = [dim or x.shape[start + i] for i, dim in enumerate(cfg.shape.dim if cfg.shape else ())]
    return x.reshape(*x.shape[:start], *dims, *x.shape[stop:])


@rule(reshape.flatten)
def export_flatten(g: Graph, cfg: reshape.FlattenParameter, params: Weights, x: Value) -> Value:
    start, last = (canonicalize_axis(axis, x.ndim) for axis in (cfg.axis, cfg.end_axis))
    if (start, last) == (1, x.ndim - 1):
        return g.op("Flatten", x, axis=1)
    return x.reshape(
        *x.shape[:start], multiply_sizes(x.shape[start : last + 1]), *x.shape[last + 1 :]
    )


@rule(split.split, split.silence)
def export_split(g: Graph, cfg: None, params: Weights, x: Any, *, num_tops: int) -> Values:
    return (x,) * num_tops


@rule(concat.concat)
def export_concat(g: Graph, cfg: concat.ConcatParameter, params: Weights, x: Values) -> Value:
    return g.op("Concat", *x, axis=concat.resolve_axis(cfg, x[0].ndim))


@rule(concat.slice_layer)
def export_slice(
    g: Graph, cfg: concat.SliceParameter, params: Weights, x: Value, *, num_tops: int
) -> Any:
    axis = concat.resolve_axis(cfg, x.ndim)
    sizes = [x.shape[axis] // num_tops] * num_tops
    if cfg.slice_point:
        sizes = [b - a for a, b in itertools.pairwise((0, *cfg.slice_point, x.shape[axis]))]
    return g.ops("Split", num_tops, x, sizes, axis=axis)


@rule(tile.tile)
def export_tile(g: Graph, cfg: tile.TileParameter, params: Weights, x: Value) -> Value:
    axis = canonicalize_axis(cfg.axis, x.ndim)
    return g.op("Tile", x, [cfg.tiles if i == axis else 1 for i in range(x.ndim)])


@rule(crop.crop)
def export_crop(g: Graph, cfg: crop.CropParameter, params: Weights, x: Values) -> Value:
    axes = list(range(canonicalize_axis(cfg.axis, x[0].ndim), x[0].ndim))
    starts = [before for before, _ in crop.compute_margins(cfg, get_built_structs(x))][axes[0] :]
    stops = [x[1].shape[axis] + start for axis, start in zip(axes, starts, strict=True)]
    return g.op("Slice", x[0], starts, stops, axes)


@rule(crop_center.crop_center)
def export_crop_center(
    g: Graph, cfg: crop_center.CropCenterParameter, params: Weights, x: Value
) -> Value:
    axes = [axis for axis, size in enumerate(cfg.crop_size) if size]
    starts = [cfg.crop_size[axis] for axis in axes]
    return g.op("Slice", x, starts, [-start for start in starts], axes) if axes else x


@rule(embed.batch_reindex)
def export_batch_reindex(g: Graph, cfg: None, params: Weights, x: Values) -> Value:
    return g.op("Gather", x[0], x[1].astype(np.int64))


@rule(filter_layer.filter_rows, sharp=True, varies=0)
def export_filter(g: Graph, cfg: None, params: Weights, x: Values) -> Values:
    indices = g.op("NonZero", x[-1].reshape(-1)).reshape(-1)
    return tuple(g.op("Gather", bottom, indices) for bottom in x[:-1])


@rule(permute.permute)
def export_permute(g: Graph, cfg: permute.PermuteParameter, params: Weights, x: Value) -> Value:
    return x.transpose(*permute.complete_order(cfg, x.ndim))


@rule(permute.transpose)
def export_transpose(g: Graph, cfg: permute.TransposeParameter, params: Weights, x: Value) -> Value:
    return x.transpose(*cfg.dim)


@rule(reverse.reverse)
def export_reverse(g: Graph, cfg: reverse.ReverseParameter, params: Weights, x: Value) -> Value:
    return g.flip(x, canonicalize_axis(cfg.axis, x.ndim))


@rule(reverse.flip)
def export_flip(g: Graph, cfg: reverse.FlipParameter, params: Weights, x: Value) -> Value:
    return g.flip(x, *(2,) * cfg.flip_height, *(3,) * cfg.flip_width)


@rule(shuffle_channel.shuffle_channel)
def export_shuffle_channel(
    g: Graph, cfg: shuffle_channel.ShuffleChannelParameter, params: Weights, x: Value
) -> Value:
    n, c, *rest = x.shape
    groups = x.reshape(n, cfg.group, c // cfg.group, *rest)
    return groups.transpose(0, 2, 1, *range(3, x.ndim + 1)).reshape(*x.shape)


@rule(reorg.reorg)
def export_reorg(g: Graph, cfg: reorg.ReorgParameter, params: Weights, x: Any) -> Value:
    (n, c, h, w), s = x.shape, cfg.stride
    shape = (n, c // s**2, h * s, w * s) if cfg.reverse else (n, c * s**2, h // s, w // s)
    rearranged: Any = reorg.rearrange_blocks(x, x.shape, s, cfg.reverse)
    return rearranged.reshape(*shape)
