"""The three operations whose JAX and NumPy APIs differ, for code that accepts both array types.

With them, a detection layer is one function. On JAX arrays it compiles, with fixed shapes. On NumPy
arrays it compiles nothing, whatever the size of the image.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def get_namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is JAX's, and otherwise `numpy`."""
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def find_top_scores(scores: Any, count: int, threshold: float = -np.inf) -> tuple[Any, ...]:
    """The ``count`` highest scores along the last axis, and their indices. Ties keep their order.

    A score that is not above ``threshold`` becomes minus infinity, with an arbitrary index. NumPy's
    result omits the columns that hold nothing else, down to one column.
    """
    count = min(count, scores.shape[-1])
    if isinstance(scores, jax.Array):  # `top_k` orders -0.0 after 0.0.
        scores = jnp.where(scores > threshold, jnp.where(scores == 0, 0, scores), -jnp.inf)
        return tuple(jax.lax.top_k(scores, count))
    rows = np.ascontiguousarray(scores).reshape(-1, scores.shape[-1])
    row_indices = [_find_top_indices(row, count, threshold) for row in rows]
    width = max(1, *map(len, row_indices))
    values = np.full((len(rows), width), -np.inf, scores.dtype)
    indices = np.zeros((len(rows), width), np.int32)
    for i, selected in enumerate(row_indices):
        values[i, : len(selected)], indices[i, : len(selected)] = rows[i, selected], selected
    return values.reshape(*scores.shape[:-1], width), indices.reshape(*scores.shape[:-1], width)


def _find_top_indices(scores: np.ndarray, count: int, threshold: float) -> np.ndarray:
    indices = (scores > threshold).nonzero()[0]
    if scores.dtype == np.float32:
        # NumPy vectorizes only its unstable sort, so each key is a score's rank, then its index.
        bits = (0 - scores[indices]).view(np.int32)  # Both zeros become 0.0.
        keys = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).astype(np.int64) << 32 | indices
        keys = np.partition(keys, count)[:count] if count < len(keys) else keys
        return np.sort(keys) & 0xFFFFFFFF
    return indices[(-scores[indices]).argsort(stable=True)[:count]]


def run_while(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`jax.lax.while_loop` over a tuple of arrays."""
    if get_namespace(*state) is jnp:
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def map_items(function: Callable[..., tuple[Any, ...]], *arrays: Any) -> tuple[Any, ...]:
    """`jax.vmap` over the first axis, of a function that returns a tuple of arrays."""
    if get_namespace(*arrays) is jnp:
        return jax.vmap(function)(*arrays)
    return tuple(map(np.stack, zip(*map(function, *arrays), strict=True)))
