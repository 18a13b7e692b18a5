"""Entry point for the matrix product of the fully connected layers."""

import functools

import jax

from jcaffe.kernels.cpu import matmul as cpu
from jcaffe.kernels.dispatch import dispatch_by_platform, estimate_element_count


def multiply_transposed(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """Compute ``rows @ weight.T``, for ``rows`` of (M, K) and ``weight`` of (N, K)."""
    if not cpu.supports_shapes(rows, weight):
        return _multiply_transposed(rows, weight)
    flops = estimate_element_count(rows.shape[0], weight.size)
    return dispatch_by_platform(flops, cpu.multiply_transposed, _multiply_transposed, rows, weight)


def sum_outer_products(left: jax.Array, right: jax.Array) -> jax.Array:
    """Compute ``left.T @ right``, for (M, N) and (M, K): the gradient of a weight."""
    if (chunk_size := cpu.choose_row_chunk_size(left, right)) is None:
        return _sum_outer_products(left, right)
    tuned = functools.partial(cpu.sum_outer_products, chunk_size=chunk_size)
    flops = left.size * right.shape[1]
    return dispatch_by_platform(flops, tuned, _sum_outer_products, left, right)


def _sum_outer_products(left: jax.Array, right: jax.Array) -> jax.Array:
    return left.T @ right


def _multiply_transposed(rows: jax.Array, weight: jax.Array) -> jax.Array:
    return rows @ weight.T
