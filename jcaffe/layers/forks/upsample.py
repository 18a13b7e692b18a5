"""The two layers named Upsample: YOLO's has one bottom, and SegNet's has a mask as well."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jcaffe.layers.axes import get_item_axes
from jcaffe.layers.forks.images import get_image_shape, get_spatial_axes
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, Indices, layer
from jcaffe.schema import LayerParameter, UInt, config


@config("upsample_param")
class UpsampleParameter:
    scale: int | None = None  # YOLO's default is 1, and SegNet's 2. The rest are SegNet's.
    scale_h: UInt | None = None
    scale_w: UInt | None = None
    pad_out_h: bool = False
    pad_out_w: bool = False
    upsample_h: UInt | None = None
    upsample_w: UInt | None = None


def has_mask(spec: LayerParameter) -> bool:
    return len(spec.bottom) > 1


def has_no_mask(spec: LayerParameter) -> bool:
    return not has_mask(spec)


def get_block_shape(cfg: UpsampleParameter, x: jax.Array, channel_axis: int) -> tuple[int, ...]:
    """The shape of the top, with its height and its width each split into (size, scale)."""
    if dataclasses.replace(cfg, scale=None) != UpsampleParameter():
        raise ValueError("with one bottom, scale is the only field: the others need SegNet's mask")
    (n, c, h, w), s = get_image_shape(x, channel_axis), 1 if cfg.scale is None else cfg.scale
    if s < 1:
        raise ValueError(f"scale must be positive, not {s}")
    return (n, c, h, s, w, s) if channel_axis == 1 else (n, h, s, w, s, c)


@layer("Upsample", config=UpsampleParameter, when=has_no_mask, mixed_axes=get_item_axes)
def nearest_upsample(
    cfg: UpsampleParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """Repeats each pixel ``scale`` times along the height and the width."""
    row, shape = get_spatial_axes(channel_axis)[0], get_block_shape(cfg, x, channel_axis)
    y = jnp.broadcast_to(jnp.expand_dims(x, (row + 1, row + 3)), shape)
    return jax.lax.collapse(jax.lax.collapse(y, row, row + 2), row + 1, row + 3)


@nearest_upsample.def_backward
def nearest_upsample_backward(
    cfg: UpsampleParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    row = get_spatial_axes(channel_axis)[0]
    return {}, promote_to_float32(dy).reshape(get_block_shape(cfg, x, channel_axis)).sum(
        (row + 1, row + 3)
    )


def compute_unpooled_size(
    cfg: UpsampleParameter, x: Arrays, channel_axis: int = 1
) -> tuple[int, int]:
    """The height and width of SegNet's top."""
    h, w = get_image_shape(x[0], channel_axis)[2:]
    if (cfg.upsample_h is None) != (cfg.upsample_w is None):
        raise ValueError("upsample_h and upsample_w must be given together")
    if cfg.upsample_h is not None and cfg.upsample_w is not None:
        size = cfg.upsample_h, cfg.upsample_w
    else:
        if (cfg.scale_h, cfg.scale_w) == (None, None):
            scale_h = scale_w = 2 if cfg.scale is None else cfg.scale
        elif cfg.scale is None and cfg.scale_h is not None and cfg.scale_w is not None:
            scale_h, scale_w = cfg.scale_h, cfg.scale_w
        else:
            raise ValueError("give either scale, or both scale_h and scale_w")
        if (cfg.pad_out_h and scale_h != 2) or (cfg.pad_out_w and scale_w != 2):
            raise ValueError("pad_out_h and pad_out_w need a scale of 2")
        size = h * scale_h - cfg.pad_out_h, w * scale_w - cfg.pad_out_w
    if min(size) < 1:
        raise ValueError(f"scale, upsample_h and upsample_w must be positive, but yield {size}")
    return size


def flatten_planes(x: jax.Array, channel_axis: int) -> jax.Array:
    """(N, C, H * W), from either layout."""
    return jax.lax.collapse(jnp.moveaxis(x, channel_axis, 1), 2)


def flatten_mask(x: Arrays, channel_axis: int) -> jax.Array:
    """A plane of the mask for each of the first bottom's. Unpooling's mask may have more."""
    return flatten_planes(x[1], channel_axis)[:, : x[0].shape[channel_axis]]


@layer("Upsample", config=UpsampleParameter, bottoms=2, labels=(1,), when=has_mask)
def unpool(cfg: UpsampleParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """Inverts max pooling: writes each value at the index in the mask, Pooling's second top.

    The rest of the top is 0. If overlapping windows have the same index, the later value is kept.
    """
    size = compute_unpooled_size(cfg, x, channel_axis)
    values, mask = flatten_planes(x[0], channel_axis), flatten_mask(x, channel_axis)
    indices, _, is_invalid = get_mask_range(cfg, x, channel_axis=channel_axis).decode_values(mask)
    n, c, source = jnp.indices(values.shape, jnp.int32, sparse=True)
    sources = jnp.full((*values.shape[:2], math.prod(size)), -1, jnp.int32)
    sources = sources.at[n, c, indices].max(source)
    y = jnp.where(sources < 0, 0, jnp.take_along_axis(values, sources, 2, mode="clip"))
    y = jnp.where(is_invalid.any(axis=2, keepdims=True), jnp.nan, y)
    return jnp.moveaxis(y.reshape(*y.shape[:2], *size), 1, channel_axis)


@unpool.def_setup
def check_mask(cfg: UpsampleParameter, x: Arrays) -> None:
    if x[0].shape != x[1].shape:
        raise ValueError("the mask must have the shape of the first bottom")


@unpool.def_indices
def get_mask_range(cfg: UpsampleParameter, x: Arrays, *, channel_axis: int = 1) -> Indices:
    return Indices(
        1, math.prod(compute_unpooled_size(cfg, x, channel_axis)), what="index", of="pixels"
    )


@unpool.def_backward
def unpool_backward(
    cfg: UpsampleParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, tuple[jax.Array, None]]:
    # As in SegNet, a value that a later one overwrote still gets the gradient at its index.
    indices = flatten_mask(x, channel_axis).astype(jnp.int32)
    dx = jnp.take_along_axis(flatten_planes(dy, channel_axis), indices, 2)
    return {}, (
        jnp.moveaxis(dx.reshape(get_image_shape(x[0], channel_axis)), 1, channel_axis),
        None,
    )


@unpool.def_example
def create_example(cfg: UpsampleParameter, key: jax.Array, x: Arrays) -> Arrays:
    n, c, h, w = x[1].shape
    order = jax.random.uniform(key, (n, c, math.prod(compute_unpooled_size(cfg, x)))).argsort()
    return x[0], order[..., : h * w].reshape(x[1].shape).astype(promote_to_float32(x[1]).dtype)
