"""LRN: local response normalisation, across channels or within each one."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from jcaffe.kernels import pooling
from jcaffe.kernels.cpu.scheduling import materialize_on_cpu
from jcaffe.kernels.window import Window
from jcaffe.layers.pooling import to_channels_last
from jcaffe.registry import Blobs, layer
from jcaffe.schema import Engine, UInt, config, field


@config("lrn_param", 118)
class LRNParameter:
    local_size: UInt = field(5, number=1)
    alpha: float = field(1.0, number=2)
    beta: float = field(0.75, number=3)
    norm_region: Literal["ACROSS_CHANNELS", "WITHIN_CHANNEL"] = field("ACROSS_CHANNELS", number=4)
    k: float = field(1.0, number=5)
    engine: Engine = field("DEFAULT", number=6)


def compute_local_mean(cfg: LRNParameter, x: jax.Array, channel_axis: int) -> jax.Array:
    """The mean of the neighbourhood centred on each value, with zeros outside the blob."""
    n, x = cfg.local_size, to_channels_last(x, channel_axis)
    if cfg.norm_region == "ACROSS_CHANNELS":
        mean = pooling.sum_adjacent_channels(x, n) / n
    else:
        mean = pooling.sum_pool(x, Window((n, n), (1, 1), ((n // 2, n // 2),) * 2, (1, 1))) / n**2
    return jnp.moveaxis(mean, -1, channel_axis)


def compute_scale(cfg: LRNParameter, x: jax.Array, channel_axis: int) -> jax.Array:
    """``k + alpha * local_mean(x ** 2)``. Within a channel, Caffe uses 1 for ``k``."""
    k = cfg.k if cfg.norm_region == "ACROSS_CHANNELS" else 1
    return k + cfg.alpha * compute_local_mean(cfg, x * x, channel_axis)


def compute_inverse_power(cfg: LRNParameter, s: jax.Array) -> jax.Array:
    """``s ** -beta``, by square roots for the usual 0.75: a general power is far slower."""
    if cfg.beta == 0.75:
        root = jax.lax.rsqrt(s)
        return root * jnp.sqrt(root)
    return s**-cfg.beta


@layer("LRN", config=LRNParameter, channels_last=True, preserves_positions=True)
def lrn(cfg: LRNParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1) -> jax.Array:
    """``y = x * (k + alpha * local_mean(x ** 2)) ** -beta``."""
    return x * compute_inverse_power(cfg, compute_scale(cfg, x, channel_axis))


@lrn.def_setup
def setup(cfg: LRNParameter, x: jax.Array, *, warn: Callable[[str], None]) -> None:
    if cfg.local_size % 2 == 0:
        raise ValueError(f"local_size must be odd, not {cfg.local_size}")
    if cfg.norm_region == "WITHIN_CHANNEL" and cfg.k != 1:
        warn("k has no effect with norm_region: WITHIN_CHANNEL")


@lrn.def_backward
def backward(
    cfg: LRNParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    # Within a channel, XLA would otherwise keep a shifted copy of the blob for each neighbour.
    materialize = materialize_on_cpu if cfg.norm_region == "WITHIN_CHANNEL" else jnp.asarray
    s = materialize(compute_scale(cfg, x, channel_axis))
    scale_term = x * compute_local_mean(cfg, materialize(dy * y / s), channel_axis)
    return {}, dy * compute_inverse_power(cfg, s) - 2 * cfg.alpha * cfg.beta * scale_term


@lrn.def_mixed_axes
def get_mixed_axes(cfg: LRNParameter, x: jax.Array) -> tuple[int, ...]:
    return (1,) if cfg.norm_region == "ACROSS_CHANNELS" else (1, 2, 3)
