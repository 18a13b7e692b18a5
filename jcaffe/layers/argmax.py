"""ArgMax: the indices of the largest values. It has no gradient."""

import math

import jax
import jax.numpy as jnp

from jcaffe.layers.axes import get_configured_axis, get_physical_axis
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, layer
from jcaffe.schema import UInt, config, field


@config("argmax_param", 103)
class ArgMaxParameter:
    out_max_val: bool = field(False, number=1)
    top_k: UInt = field(1, number=2)
    axis: int | None = field(None, number=3)


def find_top_k(x: jax.Array, k: int, axis: int) -> tuple[jax.Array, jax.Array]:
    """The indices, as floats, and the values of the ``k`` largest along ``axis``."""
    size = x.shape[axis]
    if not 1 <= k <= size:
        raise ValueError(f"top_k must be from 1 to the {size} values to choose from, not {k}")
    x = promote_to_float32(x)
    if k == 1:  # Two max reductions are several times faster than one argmax.
        values, positions = (
            x.max(axis, keepdims=True),
            jax.lax.broadcasted_iota(x.dtype, x.shape, axis),
        )
        return jnp.where((x == values) | jnp.isnan(x), positions, 0).max(
            axis, keepdims=True
        ), values
    # top_k prefers the lower index in a tie, so the axis is reversed. It ranks -0 below 0.
    rows = jnp.flip(jnp.moveaxis(jnp.where(x == 0, 0, x), axis, -1), -1)
    values, reversed_indices = (jnp.moveaxis(result, -1, axis) for result in jax.lax.top_k(rows, k))
    return (size - 1 - reversed_indices).astype(x.dtype), values


@layer("ArgMax", config=ArgMaxParameter, differentiable=False, mixed_axes=get_configured_axis)
def argmax(
    cfg: ArgMaxParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """The indices of the ``top_k`` largest values, largest first. A tie goes to the higher index.

    With ``axis``, that axis has size ``top_k``, and ``out_max_val`` returns the values instead.
    Without it, each item is flattened and the top is (N, 1, top_k), with further axes of 1
    up to the bottom's rank; ``out_max_val`` makes it (N, 2, top_k): indices, then values.
    """
    if cfg.axis is not None:
        indices, values = find_top_k(
            x, cfg.top_k, get_physical_axis(cfg.axis, x.ndim, channel_axis)
        )
        return values if cfg.out_max_val else indices
    if x.ndim == 0:
        raise ValueError("the bottom needs a batch axis, but is a scalar")
    indices, values = find_top_k(
        x.reshape(x.shape[0], 1, math.prod(x.shape[1:])), cfg.top_k, axis=2
    )
    y = jnp.concatenate([indices, values], axis=1) if cfg.out_max_val else indices
    return y.reshape(y.shape + (1,) * (x.ndim - 3))


@argmax.def_allows_channels_last
def allows_channels_last(cfg: ArgMaxParameter, x: jax.Array) -> bool:
    return cfg.axis is not None
