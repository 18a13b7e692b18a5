"""ChannelNorm, from FlowNet 2: the L2 norm of each pixel's vector of channels."""

import jax
import jax.numpy as jnp

from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32, safe_sqrt
from jcaffe.registry import Blobs, layer


@layer("ChannelNorm")
def channel_norm(cfg: None, params: Blobs, x: jax.Array, *, channel_axis: int = 1) -> jax.Array:
    """``y = sqrt(sum(x²))`` over the channels: (N, C, H, W) becomes (N, 1, H, W)."""
    get_image_shape(x)
    return safe_sqrt(jnp.square(promote_to_float32(x)).sum(channel_axis, keepdims=True)).astype(
        x.dtype
    )


@channel_norm.def_backward
def backward(
    cfg: None, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, dy * x / jnp.where(y == 0, 1, y)
