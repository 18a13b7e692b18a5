"""Two per-channel sums of (N, ..., C) in one pass over memory.

XLA passes a plain sum to a library, which reads the operand once for each sum and cannot evaluate a
`jnp.where`. A reduction with two results becomes one of XLA's own loops instead, fused with the
operations that produce its operands. That loop is fast only for a few terms, so it adds a few
segments of each image, and the library sums the much smaller results.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Pair = tuple[jax.Array, jax.Array]

# A smaller array stays in the cache between two passes.
MIN_ELEMENTS = 2**18
# In order of preference. More segments overload the prefetcher, and fewer leave a large result.
SEGMENT_COUNTS = (8, 7, 9, 10, 6, 5, 11, 13, 4)
# The approximate minimum number of pixels from which `compute_moments` estimates the mean.
SAMPLE_COUNT = 32


def _choose_segment_count(shape: tuple[int, ...]) -> int | None:
    return next((count for count in SEGMENT_COUNTS if math.prod(shape[1:-1]) % count == 0), None)


def supports_shape(shape: tuple[int, ...]) -> bool:
    """Return whether an array is large enough, and its images divide into equal segments."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        return False
    return math.prod(shape) >= MIN_ELEMENTS and _choose_segment_count(shape) is not None


@jax.custom_jvp
def sum_pair(a: jax.Array, b: jax.Array) -> Pair:
    """Sum ``a`` and ``b`` over every axis but the last."""
    shape, zero = (len(a), _choose_segment_count(a.shape), -1, a.shape[-1]), np.zeros((), a.dtype)
    # With explicit sharding, one reshape cannot both merge and split axes.
    segments = tuple(lax.collapse(x, 1, -1).reshape(shape) for x in (a, b))
    a, b = lax.reduce(segments, (zero, zero), _add_pairs, (1,))
    # Without the barrier, XLA moves the loops that read the sums into the library, which is slower.
    return lax.optimization_barrier((a.sum((0, 1)), b.sum((0, 1))))


@sum_pair.defjvp
def _sum_pair_jvp(primals: Pair, tangents: Pair) -> tuple[Pair, Pair]:
    da, db = (tangent.sum(range(tangent.ndim - 1)) for tangent in tangents)
    return sum_pair(*primals), (da, db)


def _add_pairs(first: Pair, second: Pair) -> Pair:
    return first[0] + second[0], first[1] + second[1]


@jax.jit(inline=True)
def compute_moments(x: jax.Array) -> Pair:
    """Compute the mean and the biased variance over every axis but the last.

    ``mean(x**2) - mean(x)**2`` cancels if the mean is large, so ``x`` is first centred on the mean
    of a sample of its pixels.
    """
    pixels, pixel_count = lax.collapse(x, 1, -1), math.prod(x.shape[:-1])
    # The stride is odd, so that the sample is rarely in one column.
    stride = min(pixel_count // SAMPLE_COUNT, pixels.shape[1]) | 1
    sample = lax.slice_in_dim(pixels, stride // 2, None, stride, axis=1)
    estimate = lax.stop_gradient(sample.mean((0, 1)))
    centered = x - estimate
    offset, mean_square = (total / pixel_count for total in sum_pair(centered, centered * centered))
    variance = mean_square - offset * offset
    return estimate + offset, jnp.where(variance < 0, 0, variance)


def duplicate_operands(x: jax.Array, dy: jax.Array) -> tuple[Pair, Pair]:
    """Return ``(x, dy)`` twice, in such a way that XLA cannot merge the operations on the two."""
    first = lax.optimization_barrier((x, dy))
    return first, lax.optimization_barrier(first)
