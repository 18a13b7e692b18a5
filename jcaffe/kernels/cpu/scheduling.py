"""Scheduling hints that control XLA's use of memory on a CPU.

A program's temporary buffers are mapped on every call, and a page fault costs several times more
than recomputing the page's values. So these hints set which arrays are materialised, and when.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jcaffe.kernels.dispatch import MIN_SPECIALIZED_FLOPS, dispatch_by_platform

Tree = TypeVar("Tree")  # An array, or a pytree of arrays.

# The target number of array elements per iteration of a chunked loop, which fits a shared cache.
CHUNK_ELEMENTS = 2**20


def materialize_array(x: Tree) -> Tree:
    """Return ``x``, written to memory once instead of recomputed in each loop that reads it."""
    return lax.optimization_barrier(x)


@jax.jit
def add_control_dependency(x: jax.typing.ArrayLike, dependency: jax.Array) -> jax.Array:
    """Return ``x``, which no loop can read before ``dependency`` is computed.

    XLA schedules every operation whose operands are ready, so it would prepare all layers' backward
    passes at once, and keep the results. The predicate is always false: LLVM folds it, XLA doesn't.
    """
    predicate = (
        (lax.stop_gradient(dependency)[(0,) * dependency.ndim] > jnp.inf)
        if dependency.size != 0
        else False
    )
    return jnp.where(predicate, 0, x)


def materialize_on_cpu(x: Tree) -> Tree:
    """Apply `materialize_array` on a CPU, and the identity on other platforms."""
    return dispatch_by_platform(MIN_SPECIALIZED_FLOPS, materialize_array, lambda x: x, x)


def delay_on_cpu(x: jax.Array, dependency: jax.Array) -> jax.Array:
    """Apply `add_control_dependency` on a CPU, and the identity on other platforms."""
    return dispatch_by_platform(
        MIN_SPECIALIZED_FLOPS, add_control_dependency, lambda x, _: x, x, dependency
    )


def choose_chunk_size(
    item_count: Any, item_size: int, min_elements: int = 0, allow_padding: bool = False
) -> Any:
    """Return the number of items per chunk, if each needs ``item_size`` temporary elements.

    A chunk has about `CHUNK_ELEMENTS` elements, or ``min_elements`` if that is more. The result is
    ``item_count`` where a loop would be slower. It divides ``item_count``, unless ``allow_padding``
    permits an incomplete last chunk.
    """
    target = max(CHUNK_ELEMENTS, min_elements)
    if jax.export.is_symbolic_dim(item_count) or item_count * item_size <= 2 * target:
        return item_count

    def compute_penalty(size: int) -> float:
        return (
            max(size * item_size / target, target / (size * item_size))
            + 20 * (-item_count % size) / item_count
        )

    return min(
        (n for n in range(1, item_count + 1) if allow_padding or item_count % n == 0),
        key=compute_penalty,
    )


def sum_over_chunks(function: Callable[..., jax.Array], *chunks: jax.Array) -> jax.Array:
    """Sum ``function`` over the leading axis of ``chunks``, one chunk at a time."""
    first_chunk = [chunk[0] for chunk in chunks]
    if len(chunks[0]) == 1:
        return function(*first_chunk)
    # `zeros_like` gives the carry the varying axes of a real result under `jax.shard_map`.
    zeros = jnp.zeros_like(function(*first_chunk))
    return lax.scan(
        lambda accumulator, chunk: (accumulator + function(*chunk), None), zeros, chunks
    )[0]


def map_over_chunks(
    function: Callable[..., jax.Array], chunks: jax.Array, dependency: jax.Array
) -> jax.Array:
    """Apply `lax.map`, allocating its result only after ``dependency`` is computed."""
    zeros = jnp.zeros_like(function(chunks[0]))
    buffer = jnp.broadcast_to(
        zeros + add_control_dependency(0, dependency).astype(zeros.dtype),
        (len(chunks), *zeros.shape),
    )

    def write_chunk(i: jax.Array, results: jax.Array) -> jax.Array:
        result = materialize_array(function(lax.dynamic_index_in_dim(chunks, i, keepdims=False)))
        return lax.dynamic_update_index_in_dim(results, result, i, 0)

    return lax.fori_loop(0, len(chunks), write_chunk, buffer)
