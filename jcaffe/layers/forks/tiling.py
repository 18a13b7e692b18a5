"""Tiling, from VPGNet and the lane and vehicle detectors before it: depth to space."""

import jax

from jcaffe.layers.axes import get_item_axes
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config


@config("tiling_param")
class TilingParameter:
    tile_dim: int = 0


@layer("Tiling", config=TilingParameter, mixed_axes=get_item_axes)
def tiling(cfg: TilingParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """(N, C t², H, W) to (N, C, H t, W t) for the ``tile_dim`` t: each pixel becomes a tile.

    ``y[n, c, h t + i, w t + j] = x[n, c t² + i t + j, h, w]``.
    """
    (n, c, h, w), t = get_image_shape(x), cfg.tile_dim
    if t < 1:
        raise ValueError("tile_dim must be given, and positive")
    if c % t**2:
        raise ValueError(f"the square of tile_dim {t} must divide {c} channels")
    tiles = x.reshape(n, c // t**2, t, t, h, w).transpose(0, 1, 4, 2, 5, 3)
    return tiles.reshape(n, c // t**2, h * t, w * t)


@tiling.def_backward
def backward(
    cfg: TilingParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    (n, c, h, w), t = x.shape, cfg.tile_dim
    return {}, dy.reshape(n, c // t**2, h, t, w, t).transpose(0, 1, 3, 5, 2, 4).reshape(x.shape)
