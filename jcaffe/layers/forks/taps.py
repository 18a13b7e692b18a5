"""Interpolation along one axis. A tap is a pixel's index with its weight."""

import jax
import jax.numpy as jnp

Taps = list[tuple[jax.Array, jax.Array]]


def _create_taps(points: jax.Array, size: int, shifts: range, weights: list[jax.Array]) -> Taps:
    indices = ((jnp.floor(points) + shift).clip(0, size - 1).astype(jnp.int32) for shift in shifts)
    return list(zip(indices, weights, strict=True))


def compute_linear_taps(points: jax.Array, size: int) -> Taps:
    """The two pixels around each point. Beyond an edge, the edge's pixel is repeated."""
    t = points - jnp.floor(points)
    return _create_taps(points, size, range(2), [1 - t, t])


def compute_cubic_taps(points: jax.Array, size: int) -> Taps:
    """The four pixels around each point, weighted by Keys's kernel with ``a = -1``."""
    t = points - jnp.floor(points)
    s = 1 - t
    weights = [-t * s * s, s * (1 + t * s), t * (1 + t * s), -s * t * t]
    return _create_taps(points, size, range(-1, 3), weights)


def mask_taps(mask: jax.Array, taps: Taps) -> Taps:
    """Return ``taps`` with weights of 0 where ``mask`` is false."""
    return [(index, jnp.where(mask, weight, 0)) for index, weight in taps]
