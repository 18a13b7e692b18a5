"""Gaussian filtering over many dimensions on the permutohedral lattice (Adams et al., 2010).

Points of d features are lifted to the plane where d + 1 coordinates sum to 0, which the lattice
tiles with simplices. A filter splats each point's value on the d + 1 corners of its simplex, blurs
along each of the lattice's d + 1 directions, and slices: it reads back from the same corners.

Only the vertices that some point touches exist. Their number depends on the data, so the tables
are allocated for the maximum, and `_call_with_bucket_size` limits the work to a prefix.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.window import sum_terms

Words = tuple[jax.Array, ...]


class Lattice(NamedTuple):
    """For P points. A vertex is an index below ``vertices``; a missing one is out of range."""

    corners: jax.Array  # (d + 1, P): the vertices around each point.
    weights: jax.Array  # (d + 1, P): the point's barycentric coordinates.
    neighbours: jax.Array  # (d + 1, 2, capacity): the next and previous vertex by direction.
    vertices: jax.Array  # The vertex count.


def lift_features(features: list[Any]) -> list[Any]:
    """d features as d + 1 coordinates, scaled so that the blur has standard deviation near 1."""
    d = len(features)
    scale = float(np.float32(np.sqrt(2 / 3) * (d + 1)))  # Rounded here, as in the fork.
    suffix_sum: Any = 0
    lifted = []
    for i in range(d, 0, -1):
        scaled = features[i - 1] * (scale / (i * (i + 1)) ** 0.5)
        lifted.append(suffix_sum - i * scaled)
        suffix_sum = suffix_sum + scaled
    return [suffix_sum, *reversed(lifted)]


def get_directions(d: int) -> np.ndarray:
    """Row j is the step from a vertex to the next in direction j."""
    return (d + 1) * np.eye(d + 1, dtype=np.int32) - 1


def _find_simplices(lifted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For points (d + 1, P): their corners' coordinates, (axis, corner, P), and weights."""
    n = len(lifted)
    steps = jnp.arange(n, dtype=jnp.int32)[:, None]
    cell = jnp.round(lifted * (1 / n))
    remainder = lifted - n * cell
    # The order of the remainders selects the simplex. Rounding may move a point off the plane;
    # rotating that order by the excess returns the first corner to it.
    ahead = jnp.where(
        steps[:, None] < steps, remainder[:, None] >= remainder, remainder[:, None] > remainder
    )
    rotated = ahead.sum(axis=0, dtype=jnp.int32) + cell.sum(axis=0).astype(jnp.int32)
    rank, first = rotated % n, n * (cell.astype(jnp.int32) - rotated // n)
    corners = first[:, None] + steps - n * (rank[:, None] + steps >= n)
    sorted_remainders = (
        jnp.where(rank[:, None] == n - 1 - steps, (lifted - first)[:, None], 0).sum(axis=0) / n
    )
    return corners, jnp.diff(sorted_remainders, axis=0, prepend=sorted_remainders[-1:] - 1)


def _pack_coordinates(coordinates: Any) -> Words:
    """Pack two coordinates per word, omitting the redundant last one. Packing is linear."""
    kept = coordinates[:-1]
    pairs = (kept[i : i + 2] for i in range(0, len(kept), 2))
    return tuple(pair[0] * 2**16 + pair[1] if len(pair) == 2 else pair[0] for pair in pairs)


def _search_keys(table: Words, count: jax.Array, queries: Words) -> tuple[jax.Array, jax.Array]:
    """Binary-search the first ``count`` keys of ``table``; return indices and a found mask."""
    bits = (len(table[0]) - 1).bit_length()

    def gather_pairs(positions: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        return [(a.take(positions, mode="clip"), b) for a, b in zip(table, queries, strict=True)]

    def bisect_step(iteration: jax.Array, positions: jax.Array) -> jax.Array:
        candidate = positions + (1 << (bits - 1 - iteration)).astype(jnp.int32)
        is_not_greater: Any = True
        for entry, word in reversed(gather_pairs(candidate)):
            is_not_greater = (entry < word) | ((entry == word) & is_not_greater)
        return jnp.where(is_not_greater & (candidate < count), candidate, positions)

    positions = jax.lax.fori_loop(0, bits, bisect_step, jnp.zeros_like(queries[0]))
    return positions, functools.reduce(
        jnp.logical_and, (a == b for a, b in gather_pairs(positions))
    )


def _call_with_bucket_size(function: Callable[[int], Any], count: jax.Array, capacity: int) -> Any:
    """Call ``function(size)`` with the smallest bucket size that holds ``count`` vertices."""
    sizes = [capacity, *(size for size in (capacity // 4, capacity // 16) if size >= 2**10)]
    choice = (count <= jnp.array(sizes)).sum() - 1
    return jax.lax.switch(choice, [functools.partial(function, size) for size in sizes])


@jax.jit
def build_lattice(features: list[jax.Array]) -> Lattice:
    """Build the lattice for ``features``, each (P,), in units of the standard deviation."""
    d, point_count = len(features), len(features[0])
    # The fork processes points in groups of four. The padding of its last group adds vertices.
    padded = [jnp.pad(feature, (0, -point_count % 4)) for feature in features]
    coordinates, weights = _find_simplices(jnp.stack(lift_features(padded)))
    keys = _pack_coordinates(coordinates.reshape(d + 1, -1))
    capacity = len(keys[0])
    all_indices = jnp.arange(capacity, dtype=jnp.int32)
    *ordered, source = jax.lax.sort((*keys, all_indices), num_keys=len(keys), is_stable=False)
    differs = functools.reduce(jnp.logical_or, (word[1:] != word[:-1] for word in ordered))
    vertex = jnp.cumsum(jnp.pad(differs, (1, 0)), dtype=jnp.int32)
    table, count = [jnp.zeros_like(word).at[vertex].set(word) for word in ordered], vertex[-1] + 1
    corners = jnp.zeros_like(vertex).at[source].set(vertex).reshape(d + 1, -1)

    def link_neighbours(size: int) -> jax.Array:
        vertex_keys, indices = tuple(word[:size] for word in table), all_indices[:size]
        steps = _pack_coordinates(get_directions(d)[..., None])
        positions, found = _search_keys(vertex_keys, count, tuple(map(jnp.add, vertex_keys, steps)))
        ahead = jnp.where(found & (indices < count), positions, capacity)
        behind = jax.vmap(
            lambda targets: (
                jnp.full(size, capacity, jnp.int32).at[targets].set(indices, mode="drop")
            )
        )
        pairs = jnp.stack([ahead, behind(ahead)], axis=1)
        return jnp.pad(pairs, ((0, 0), (0, 0), (0, capacity - size)))

    return Lattice(
        corners[:, :point_count],
        weights[:, :point_count],
        _call_with_bucket_size(link_neighbours, count, capacity),
        count,
    )


@functools.partial(jax.jit, static_argnames="transposed")
def apply_filter(lattice: Lattice, values: jax.Array, *, transposed: bool = False) -> jax.Array:
    """For values (P, C): about ``sum(exp(-|f[p] - f[q]|² / 2) * values[q])``, times a constant.

    With vertices missing, the order of the directions matters. The transpose reverses it.
    """
    weights = lattice.weights[..., None]

    def splat_corner(
        grid: jax.Array, corner: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, None]:
        return grid.at[corner[0]].add(corner[1] * values, mode="promise_in_bounds"), None

    def blur_direction(grid: jax.Array, neighbours: jax.Array) -> tuple[jax.Array, None]:
        ahead, behind = (grid.take(neighbour, axis=0, fill_value=0) for neighbour in neighbours)
        return grid + (ahead + behind) / 2, None

    def filter_values(size: int) -> jax.Array:
        grid = jnp.zeros((size, values.shape[1]), values.dtype)
        grid, _ = jax.lax.scan(splat_corner, grid, (lattice.corners, weights))
        grid, _ = jax.lax.scan(
            blur_direction, grid, lattice.neighbours[..., :size], reverse=transposed
        )
        corners = zip(lattice.corners, weights, strict=True)
        return sum_terms(w * grid.take(c, axis=0, mode="clip") for c, w in corners)

    return _call_with_bucket_size(filter_values, lattice.vertices, lattice.neighbours.shape[-1])
