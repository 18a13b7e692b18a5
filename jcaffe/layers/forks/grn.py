"""GRN, from Intel's re-identification nets: Normalize at each position, with no scale."""

import jax
import jax.numpy as jnp

from jcaffe.layers.axes import get_channel_axes
from jcaffe.layers.forks import normalize
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config


@config("grn_param")
class GRNParameter:
    bias: float = 1e-7
    dummy_backward: bool = False


def create_normalize_arguments(
    cfg: GRNParameter, x: jax.Array
) -> tuple[normalize.NormalizeParameter, Blobs]:
    if x.ndim < 2:
        raise ValueError("needs a bottom with at least 2 axes")
    if not cfg.bias >= 0:
        raise ValueError(f"bias must not be negative, but is {cfg.bias}")
    settings = normalize.NormalizeParameter(across_spatial=False, eps=cfg.bias)
    return settings, {"scale": jnp.ones((), x.dtype)}


@layer("GRN", config=GRNParameter, mixed_axes=get_channel_axes)
def grn(cfg: GRNParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1) -> jax.Array:
    """``y = x / sqrt(sum(x²) + bias)``, summed over each position's channels.

    With ``dummy_backward``, the gradient passes through unchanged.
    """
    return normalize.normalize(*create_normalize_arguments(cfg, x), x, channel_axis=channel_axis)


@grn.def_backward
def backward(
    cfg: GRNParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    if cfg.dummy_backward:
        return {}, dy
    return {}, normalize.backward(
        *create_normalize_arguments(cfg, x), x, y, dy, channel_axis=channel_axis
    )[1]
