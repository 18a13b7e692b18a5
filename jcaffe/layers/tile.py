"""Tile: repeats a blob along one axis."""

import jax
import jax.numpy as jnp

from jcaffe.layers.axes import get_configured_axis, get_physical_axis
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config, field


@config("tile_param", 138)
class TileParameter:
    axis: int = field(1, number=1)
    tiles: int = field(0, number=2)


@layer("Tile", config=TileParameter, mixed_axes=get_configured_axis)
def tile(cfg: TileParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1) -> jax.Array:
    """Repeats the whole of ``axis``, ``tiles`` times: ``a b`` becomes ``a b a b``."""
    if cfg.tiles < 1:
        raise ValueError("tiles must be given, and positive")
    axis = get_physical_axis(cfg.axis, x.ndim, channel_axis)
    return jnp.tile(x, [cfg.tiles if i == axis else 1 for i in range(x.ndim)])


@tile.def_backward
def backward(
    cfg: TileParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    axis = get_physical_axis(cfg.axis, x.ndim, channel_axis)
    return {}, promote_to_float32(dy).reshape(*x.shape[:axis], cfg.tiles, *x.shape[axis:]).sum(axis)
