"""MVN: normalises the mean and variance of each item."""

import jax
import jax.numpy as jnp

from jcaffe.layers.axes import get_item_axes
from jcaffe.layers.precision import promote_to_float32, safe_sqrt
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config, field


@config("mvn_param", 120)
class MVNParameter:
    normalize_variance: bool = field(True, number=1)
    across_channels: bool = field(False, number=2)
    eps: float = field(1e-9, number=3)


def compute_group_mean(cfg: MVNParameter, x: jax.Array, channel_axis: int) -> jax.Array:
    """The mean over each group of values that is normalised together."""
    spatial = (2, 3) if channel_axis == 1 else (1, 2)
    return x.mean((1, 2, 3) if cfg.across_channels else spatial, keepdims=True)


def center_groups(
    cfg: MVNParameter, x: jax.Array, channel_axis: int
) -> tuple[jax.Array, jax.Array]:
    """``x`` minus its mean, with four axes, and its standard deviation."""
    if x.ndim > 4:
        raise ValueError(f"the bottom may have at most 4 axes, not {x.ndim}")
    x = promote_to_float32(x).reshape(x.shape + (1,) * (4 - x.ndim))
    centred = x - compute_group_mean(cfg, x, channel_axis)
    return centred, safe_sqrt(compute_group_mean(cfg, centred**2, channel_axis))


@layer("MVN", config=MVNParameter, mixed_axes=get_item_axes, preserves_positions=True)
def mvn(cfg: MVNParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1) -> jax.Array:
    """``y = (x - mean) / (std + eps)``, or ``x - mean`` without ``normalize_variance``.

    The statistics are taken over H and W, and over C too with ``across_channels``. The top is
    always (N, C, H, W), so by default an (N, C) bottom yields zeros.
    """
    centred, std = center_groups(cfg, x, channel_axis)
    return (centred / (std + cfg.eps) if cfg.normalize_variance else centred).astype(x.dtype)


@mvn.def_backward
def backward(
    cfg: MVNParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    dx = promote_to_float32(dy) - compute_group_mean(cfg, promote_to_float32(dy), channel_axis)
    if cfg.normalize_variance:
        centred, std = center_groups(cfg, x, channel_axis)
        # Where std is 0, the numerator is 0 too.
        std_term = compute_group_mean(cfg, dy * centred, channel_axis) / jnp.where(std > 0, std, 1)
        dx = (dx - centred * (std_term / (std + cfg.eps))) / (std + cfg.eps)
    return {}, dx.reshape(x.shape)
