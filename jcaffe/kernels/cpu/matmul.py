"""Matrix products with few rows, and weight gradients with many.

On a CPU, XLA repacks the right-hand operand on every call, so it should be the smaller one.
"""

import jax
import jax.numpy as jnp

from jcaffe.kernels.dispatch import estimate_element_count

MAX_ROW_COUNT = 64
ROW_CHUNK_SIZES = range(320, 127, -1)
MIN_CHUNKED_ROW_COUNT = 1024


def supports_shapes(rows: jax.Array, weight: jax.Array) -> bool:
    """Return whether ``rows`` has few enough rows for `multiply_transposed` to be faster."""
    return estimate_element_count(rows.shape[0]) <= min(MAX_ROW_COUNT, weight.shape[0])


def multiply_transposed(rows: jax.Array, weight: jax.Array) -> jax.Array:
    """Compute ``rows @ weight.T`` as ``(weight @ rows.T).T``."""
    # Without the barrier, XLA swaps the operands back.
    return jax.lax.optimization_barrier(weight @ rows.T).T


def choose_row_chunk_size(left: jax.Array, right: jax.Array) -> int | None:
    """Return the rows per chunk for `sum_outer_products`, or None if one product is faster."""
    (row_count, n), k = left.shape, right.shape[1]
    if any(map(jax.export.is_symbolic_dim, (row_count, n, k))) or row_count < MIN_CHUNKED_ROW_COUNT:
        return None
    # The chunks' products must be no larger than the operands.
    sizes = (size for size in ROW_CHUNK_SIZES if row_count % size == 0 and n * k <= size * (n + k))
    return next(sizes, None)


def sum_outer_products(left: jax.Array, right: jax.Array, chunk_size: int) -> jax.Array:
    """Compute ``left.T @ right`` as a sum over chunks of rows, each of which fits in the cache."""
    # Without this barrier, XLA computes each operand a second time, in the shape of the chunks.
    operands = jax.lax.optimization_barrier((left, right))
    chunks = (x.reshape(len(x) // chunk_size, chunk_size, x.shape[1]) for x in operands)
    dtype = jnp.result_type(left, right)
    accumulator_dtype = jnp.promote_types(dtype, jnp.float32)
    products = jnp.einsum("cmn,cmk->cnk", *chunks, preferred_element_type=accumulator_dtype)
    return jax.lax.optimization_barrier(products).sum(axis=0).astype(dtype)
