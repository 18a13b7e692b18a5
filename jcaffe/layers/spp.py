"""SPP: a pyramid of poolings, whose top has one size for any image."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.kernels.window import get_spatial_shape
from jcaffe.layers.pooling import (
    compute_pooling_gradient,
    make_pooling_example,
    pool_images,
    to_channels_last,
)
from jcaffe.layers.windows import PoolingParameter, PoolMethod, make_pooling_window
from jcaffe.registry import Blobs, layer
from jcaffe.schema import Engine, UInt, config, field


@config("spp_param", 132)
class SPPParameter:
    pyramid_height: UInt = field(0, number=1)
    pool: PoolMethod = field("MAX", number=2)
    engine: Engine = field("DEFAULT", number=6)


def build_pyramid_levels(cfg: SPPParameter, height: int, width: int) -> list[PoolingParameter]:
    """The Pooling of each level, which has about ``2 ** level`` bins along each axis."""
    if cfg.pyramid_height < 1:
        raise ValueError("pyramid_height must be given, and positive")
    levels = []
    for level in range(cfg.pyramid_height):
        bins = 2**level
        h, w = -(-height // bins), -(-width // bins)
        pad_h, pad_w = (h * bins - height + 1) // 2, (w * bins - width + 1) // 2
        if pad_h >= h or pad_w >= w:
            raise ValueError(
                f"pyramid_height {cfg.pyramid_height} is too large: "
                f"{height}x{width} does not make {bins}x{bins} bins"
            )
        sizes: Any = {"kernel_h": h, "kernel_w": w, "stride_h": h, "stride_w": w}
        levels.append(PoolingParameter(pool=cfg.pool, pad_h=pad_h, pad_w=pad_w, **sizes))
    return levels


def _derive_level_key(cfg: SPPParameter, key: Any, train: bool, level: int) -> Any:
    return jax.random.fold_in(key, level) if train and cfg.pool == "STOCHASTIC" else None


@layer("SPP", config=SPPParameter, channels_last=True)
def spp(
    cfg: SPPParameter,
    params: Blobs,
    x: jax.Array,
    *,
    key: Any = None,
    train: bool = False,
    channel_axis: int = 1,
) -> jax.Array:
    """Pool into 1x1, 2x2, 4x4, ... bins, then flatten each level and concatenate: (N, total)."""
    if x.ndim != 4:
        raise ValueError(f"needs a blob with 4 axes, not {x.ndim}")
    x = to_channels_last(x, channel_axis)
    levels = [
        pool_images(level, x, _derive_level_key(cfg, key, train, i), train)
        for i, level in enumerate(build_pyramid_levels(cfg, *get_spatial_shape(x)))
    ]
    if len(levels) == 1:  # Caffe does not flatten a single level.
        return jnp.moveaxis(levels[0], -1, channel_axis)
    return jnp.concatenate([jax.lax.collapse(jnp.moveaxis(y, -1, 1), 1) for y in levels], axis=1)


@spp.def_backward
def spp_backward(
    cfg: SPPParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    key: Any = None,
    train: bool = False,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    x = to_channels_last(x, channel_axis)
    n, c, size = x.shape[0], x.shape[-1], get_spatial_shape(x)
    levels = build_pyramid_levels(cfg, *size)
    bins = [make_pooling_window(level, size).compute_output_size(size) for level in levels]
    split_points = list(itertools.accumulate(c * math.prod(bin_shape) for bin_shape in bins))[:-1]
    dx = jnp.zeros_like(x)
    for i, parts in enumerate(
        zip(jnp.split(y, split_points, 1), jnp.split(dy, split_points, 1), strict=True)
    ):
        top, dtop = (to_channels_last(part.reshape(n, c, *bins[i]), 1) for part in parts)
        dx += compute_pooling_gradient(
            levels[i], x, top, dtop, _derive_level_key(cfg, key, train, i), train
        )
    return {}, jnp.moveaxis(dx, -1, channel_axis)


spp.def_example(make_pooling_example)


@spp.def_mixed_axes
def get_mixed_axes(cfg: SPPParameter, x: jax.Array) -> range | None:
    return None if cfg.pool == "STOCHASTIC" else range(1, x.ndim)
