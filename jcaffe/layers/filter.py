"""Filter: selects rows. The row count depends on the data, so its tops are padded."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.registry import Arrays, Blobs, Padding, layer


def compute_selection_mask(x: Arrays, row_mask: jax.Array | None = None) -> jax.Array:
    """Whether each row is kept."""
    is_selected = x[-1].reshape(len(x[-1])) != 0
    return is_selected if row_mask is None else is_selected & row_mask


def take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    """The rows of ``x`` at ``indices``, and zeros for an index that is out of range."""
    return x.at[indices].get(mode="fill", fill_value=0) if len(x) else x


@layer("Filter", bottoms=(2, None), tops=(1, None), labels=(-1,))
def filter_rows(
    cfg: None, params: Blobs, x: Arrays, *, row_mask: jax.Array | None = None
) -> Arrays:
    """Each top is the rows of its bottom for which the last bottom, (N, 1, ...), is not zero."""
    infer_shapes(cfg, x, num_tops=len(x) - 1)
    is_kept = compute_selection_mask(x, row_mask)
    indices = jnp.flatnonzero(is_kept, size=len(is_kept), fill_value=len(is_kept))
    return tuple(take_rows(bottom, indices) for bottom in x[:-1])


@filter_rows.def_padding
def find_padding(cfg: None, x: Arrays, y: Arrays) -> Padding:
    return Padding(compute_selection_mask(x).sum())


@filter_rows.def_shapes
def infer_shapes(cfg: None, x: Arrays, *, num_tops: int) -> list[tuple[int, ...]]:
    *bottoms, selector = x
    if num_tops != len(bottoms):
        raise ValueError(
            f"takes a top for each bottom but the last: {len(bottoms)}, not {num_tops}"
        )
    if not selector.ndim or math.prod(selector.shape[1:]) != 1:
        raise ValueError("the last bottom selects rows, and must hold one value for each")
    if any(bottom.shape[:1] != selector.shape[:1] for bottom in bottoms):
        raise ValueError("every bottom must have the same number of rows")
    return [bottom.shape for bottom in bottoms]


@filter_rows.def_example
def make_example(cfg: None, key: jax.Array, x: Arrays) -> Arrays:
    is_kept = x[-1] >= jnp.median(x[-1])
    return (*x[:-1], is_kept)


@filter_rows.def_backward
def backward(
    cfg: None, params: Blobs, x: Arrays, y: Arrays, dy: Arrays, *, row_mask: jax.Array | None = None
) -> tuple[Blobs, Any]:
    is_kept = compute_selection_mask(x, row_mask)
    indices = jnp.where(is_kept, jnp.cumsum(is_kept) - 1, len(is_kept))
    return {}, (*(take_rows(rows, indices) for rows in dy), None)
