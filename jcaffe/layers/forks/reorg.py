"""Reorg, from YOLOv2."""

import jax

from jcaffe.layers.axes import get_item_axes
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.registry import Blobs, layer
from jcaffe.schema import UInt, config


@config("reorg_param")
class ReorgParameter:
    stride: UInt = 0
    reverse: bool = False


def rearrange_blocks(x: jax.Array, shape: tuple[int, ...], s: int, reverse: bool) -> jax.Array:
    """Darknet's order of the values, or its inverse, for a bottom of the given ``shape``."""
    n, c, h, w = shape
    if reverse:
        return x.reshape(n, s, s, c // s**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    return x.reshape(n, c // s**2, h, s, w, s).transpose(0, 3, 5, 1, 2, 4)


@layer("Reorg", config=ReorgParameter, mixed_axes=get_item_axes)
def reorg(cfg: ReorgParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """(N, C, H, W) to (N, C s², H / s, W / s) for the stride s, or the inverse with ``reverse``.

    This is not the usual space-to-depth. Darknet views the bottom as (N, C / s², H s, W s) before
    it gathers each block's pixels, and trained weights depend on that order.
    """
    (n, c, h, w), s = get_image_shape(x), cfg.stride
    if s < 1:
        raise ValueError("stride must be given, and positive")
    if c % s**2:
        raise ValueError(f"the square of stride {s} must divide {c} channels")
    if not cfg.reverse and (h % s or w % s):
        raise ValueError(f"stride {s} must divide the height {h} and the width {w}")
    shape = (n, c // s**2, h * s, w * s) if cfg.reverse else (n, c * s**2, h // s, w // s)
    return rearrange_blocks(x, x.shape, s, cfg.reverse).reshape(shape)


@reorg.def_backward
def backward(
    cfg: ReorgParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, rearrange_blocks(dy, x.shape, cfg.stride, not cfg.reverse).reshape(x.shape)
