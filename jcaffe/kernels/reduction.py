"""Entry points for the per-channel sums of (N, ..., C), which dispatch by platform."""

import jax
import jax.numpy as jnp

from jcaffe.kernels.cpu import reduction as cpu
from jcaffe.kernels.dispatch import dispatch_by_platform

Pair = tuple[jax.Array, jax.Array]


def sum_pair(a: jax.Array, b: jax.Array) -> Pair:
    """Sum two arrays of one shape and dtype over every axis but the last."""
    if not cpu.supports_shape(a.shape):
        return _sum_separately(a, b)
    return dispatch_by_platform(a.size, cpu.sum_pair, _sum_separately, a, b)


def compute_moments(x: jax.Array) -> Pair:
    """Compute the mean and the biased variance over every axis but the last."""
    if not cpu.supports_shape(x.shape):
        return compute_masked_moments(x)
    return dispatch_by_platform(x.size, cpu.compute_moments, compute_masked_moments, x)


def compute_masked_moments(x: jax.Array, mask: jax.Array | None = None) -> Pair:
    """Compute `compute_moments` in two passes, over the elements where ``mask`` is True."""
    axes = range(x.ndim - 1)
    mean = x.mean(axes, where=mask)
    return mean, jnp.square(x - mean).mean(axes, where=mask)


def duplicate_operands(x: jax.Array, dy: jax.Array) -> tuple[Pair, Pair]:
    """Return ``(x, dy)`` twice: for a call of `sum_pair`, and for a loop that follows it.

    On a CPU, each of the two then recomputes a shared elementwise result instead of storing it.
    """
    if not cpu.supports_shape(x.shape):
        return _repeat_operands(x, dy)
    return dispatch_by_platform(x.size, cpu.duplicate_operands, _repeat_operands, x, dy)


def _sum_separately(a: jax.Array, b: jax.Array) -> Pair:
    return a.sum(range(a.ndim - 1)), b.sum(range(b.ndim - 1))


def _repeat_operands(x: jax.Array, dy: jax.Array) -> tuple[Pair, Pair]:
    return (x, dy), (x, dy)
