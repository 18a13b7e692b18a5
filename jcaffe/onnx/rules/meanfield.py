"""MultiStageMeanfield. The Unique operator indexes the lattice vertices of the whole batch."""

from collections.abc import Callable

import numpy as np

from jcaffe.layers.forks import lattice, meanfield
from jcaffe.onnx.graph import Graph, Value, Values, Weights
from jcaffe.onnx.lookup import rule


def _index_unique_keys(g: Graph, keys: Value) -> tuple[Value, Value]:
    """For keys of 6 small integers, return each unique key's first row and each row's key index."""
    high = g.reduce("Sum", g.slice(keys, 1, 0, 4) * 2 ** (16 * np.arange(4)), [1], keepdims=False)
    low = g.reduce("Sum", g.slice(keys, 1, 4) * 2 ** (16 * np.arange(2)), [1], keepdims=False)
    high = g.ops("Unique", 3, high, sorted=0)[2]
    _, first_rows, key_indices = g.ops("Unique", 3, high * 2**32 + low, sorted=0)
    return first_rows, key_indices


def _find_simplices(g: Graph, lifted: list[Value]) -> tuple[Value, Value]:
    """Return the corners (N, P, corner, axis) and weights of the simplices around the points.

    ``lifted`` holds one (N, P, 1) tensor per coordinate.
    """
    n, points = len(lifted), g.op("Concat", *lifted, axis=2)
    steps = np.arange(n)
    cell = g.op("Round", points * (1 / n))
    order = g.ops("TopK", 2, points - cell * n, [n], axis=2)[1]
    rank = g.ops("TopK", 2, order, [n], axis=2, largest=0)[1]
    shifted_rank = rank + g.reduce("Sum", cell, [2]).astype(np.int64)
    rank = shifted_rank % n
    first = cell.astype(np.int64) * n + rank - shifted_rank
    wrapped = g.op("Unsqueeze", rank, [2]) + steps[:, None] >= n
    corners = g.op("Unsqueeze", first, [2]) + steps[:, None] - wrapped.astype(np.int64) * n
    sorted_residuals = g.op("ScatterElements", points, n - 1 - rank, (points - first) / n, axis=2)
    return corners, sorted_residuals - g.op(
        "Gather", sorted_residuals, np.roll(steps, 1), axis=2
    ) + (steps == 0) * 1.0


def _build_gaussian_filter(
    g: Graph, features: list[Value], scores: Value
) -> Callable[[Value], Value]:
    """Return a Gaussian filter of (N * P, C) probabilities over ``features``, each (N, P, 1)."""
    (items, channels, h, w), d = scores.shape, len(features)
    pixels = h * w
    # Pad the point count to a multiple of four, as `lattice.build_lattice` does.
    padded = [g.op("Pad", feature, [0, (pixels * 3) % 4], None, [1]) for feature in features]
    coordinates, weights = _find_simplices(g, lattice.lift_features(padded))
    # A key is the batch index, then d coordinates, then zeros.
    item = g.arange(items).astype(np.int64).reshape(-1, 1, 1, 1) * np.eye(6, dtype=int)[0]
    keys = g.op("Pad", g.slice(coordinates, 3, 0, d), [1, 5 - d], None, [3]) + item
    first_rows, corners = _index_unique_keys(g, keys.reshape(-1, 6))
    corners = g.slice(corners.reshape(items, -1, d + 1), 1, 0, pixels).reshape(-1, d + 1, 1)
    weights = g.slice(weights, 1, 0, pixels).reshape(-1, d + 1, 1)

    vertices, count = g.op("Gather", keys.reshape(-1, 6), first_rows), g.op("Size", first_rows)
    steps = np.pad(lattice.get_directions(d)[:, None, :d], ((0, 0), (0, 0), (1, 5 - d)))
    neighbour_keys = vertices + np.concatenate([0 * steps[:1], steps, -steps])
    # Keys are indexed in order of first occurrence, so the vertices keep their indices, all below
    # `count`.
    neighbours = g.op(
        "Min", _index_unique_keys(g, neighbour_keys.reshape(-1, 6))[1], count
    ).reshape(2 * d + 3, -1)
    neighbours = g.op("Pad", neighbours, [0, 0, 0, 1], count)  # Row `count` of a grid stays 0.
    neighbour_pairs = [
        [g.op("Gather", neighbours, 1 + j + k) for k in (0, d + 1)] for j in range(d + 1)
    ]
    weighted_corners = [
        [g.op("Gather", part, j, axis=1) for part in (corners, weights)] for j in range(d + 1)
    ]

    def apply_filter(q: Value) -> Value:
        grid = g.full([count + 1, channels], 0)
        for corner, weight in weighted_corners:
            indices = g.op("Expand", corner, [1, channels])
            grid = g.op("ScatterElements", grid, indices, weight * q, reduction="add")
        for successor, predecessor in neighbour_pairs:
            grid = (
                grid + (g.op("Gather", grid, successor) + g.op("Gather", grid, predecessor)) * 0.5
            )
        blurred = g.op(
            "Sum", *(weight * g.op("GatherND", grid, corner) for corner, weight in weighted_corners)
        )
        return blurred / g.reduce("Sum", blurred, [1])

    return apply_filter


@rule(meanfield.meanfield, sharp=True)
def export_meanfield(g: Graph, cfg: meanfield.Config, params: Weights, x: Values) -> Value:
    n, c, h, w = x[0].shape
    unary, y = (scores.transpose(0, 2, 3, 1).reshape(-1, c) for scores in x[:2])
    positions = [
        g.op("Expand", coordinate, [n, h, w]).reshape(n, h * w, 1)
        for coordinate in (g.arange(w), g.arange(h).reshape(-1, 1))
    ]
    colours = [g.slice(x[2], 1, i, i + 1).reshape(n, h * w, 1) / cfg.theta_beta for i in range(3)]
    filters = {
        "spatial": _build_gaussian_filter(
            g, [position / cfg.theta_gamma for position in positions], x[0]
        ),
        "bilateral": _build_gaussian_filter(
            g, [position / cfg.theta_alpha for position in positions] + colours, x[0]
        ),
    }
    mixing_matrices = {
        name: (params["compatibility"][0, 0] @ params[name][0, 0]).T for name in filters
    }
    for _ in range(cfg.num_iterations):
        q = g.op("Softmax", y, axis=1)
        y = unary - g.op(
            "Sum", *(g.op("MatMul", f(q), mixing_matrices[name]) for name, f in filters.items())
        )
    return y.reshape(n, h, w, c).transpose(0, 3, 1, 2)
