"""Reverse, from the text readers' two-way LSTMs, and Flip, from the face nets' mirroring."""

import jax
import jax.numpy as jnp

from jcaffe.layers.axes import canonicalize_axis
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config


@config("reverse_param")
class ReverseParameter:
    axis: int = 0


@config("flip_param")
class FlipParameter:
    flip_width: bool = True
    flip_height: bool = False


@layer("Reverse", config=ReverseParameter)
def reverse(cfg: ReverseParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """Reverses the order along ``axis``."""
    return jnp.flip(x, canonicalize_axis(cfg.axis, x.ndim))


@reverse.def_backward
def reverse_backward(
    cfg: ReverseParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, reverse(cfg, params, dy)


@layer("Flip", config=FlipParameter)
def flip(cfg: FlipParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """Mirrors each image from left to right, from top to bottom, or both."""
    get_image_shape(x)
    return jnp.flip(x, (2,) * cfg.flip_height + (3,) * cfg.flip_width)


@flip.def_backward
def flip_backward(
    cfg: FlipParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, flip(cfg, params, dy)
