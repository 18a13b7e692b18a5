"""MyMaxout, or Maxout: the maximum over each group of neighbouring channels."""

import jax

from jcaffe.layers.axes import get_channel_axes
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config


@config("my_maxout_param")
class MyMaxoutParameter:
    num_output: int


def group_channels(cfg: MyMaxoutParameter, x: jax.Array) -> jax.Array:
    """(N, C, ...) as (N, num_output, C / num_output, ...)."""
    if x.ndim < 2:
        raise ValueError("the bottom needs a channel axis after the batch")
    n, c, *rest = x.shape
    if cfg.num_output < 1 or c % cfg.num_output:
        raise ValueError(f"num_output {cfg.num_output} must be positive and divide {c} channels")
    return x.reshape(n, cfg.num_output, c // cfg.num_output, *rest)


@layer("MyMaxout", "Maxout", config=MyMaxoutParameter, pairwise=True, mixed_axes=get_channel_axes)
def maxout(cfg: MyMaxoutParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y[:, i] = max(x[:, i * g : (i + 1) * g])``, with ``g = C / num_output``.

    The first maximum of a group receives the gradient.
    """
    return group_channels(cfg, x).max(axis=2)


@maxout.def_backward
def backward(
    cfg: MyMaxoutParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    g = group_channels(cfg, x)
    argmax_mask = jax.nn.one_hot(g.argmax(axis=2), g.shape[2], axis=2, dtype=dy.dtype)
    return {}, (argmax_mask * dy[:, :, None]).reshape(x.shape)
