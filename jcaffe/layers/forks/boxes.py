"""Decoding and overlap of boxes, in JAX or NumPy. A box is (xmin, ymin, xmax, ymax)."""

from typing import Any

import numpy as np

from jcaffe.layers.forks.array_ops import get_namespace

# The R-CNN family uses inclusive xmax and ymax. Adding this makes them exclusive.
INCLUSIVE_CORNER_OFFSET = np.array([0, 0, 1, 1], np.float32)


def apply_box_offsets(boxes: Any, offsets: Any) -> Any:
    """Apply (..., 4) ``offsets``: shifts as fractions of the box size, then log scale factors."""
    xp, sizes = get_namespace(boxes, offsets), boxes[..., 2:] - boxes[..., :2]
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2 + offsets[..., :2] * sizes
    half_sizes = xp.exp(offsets[..., 2:]) * sizes / 2
    return xp.concatenate([centres - half_sizes, centres + half_sizes], axis=-1)


def compute_cell_coordinates(rows: int, columns: int) -> np.ndarray:
    """(H, W, 1, 4): each cell's (column, row, column, row), to add to its anchor boxes."""
    return np.stack([*np.meshgrid(np.arange(columns), np.arange(rows))] * 2, axis=-1)[:, :, None]


def compute_overlaps(first: Any, second: Any) -> Any:
    """Intersection over union of (A, 4) boxes with (B, 4) boxes, as (A, B)."""
    xp, a, b = get_namespace(first, second), first.T[:, :, None], second.T.copy()[:, None]
    width = xp.minimum(a[2], b[2]) - xp.maximum(a[0], b[0])
    height = xp.minimum(a[3], b[3]) - xp.maximum(a[1], b[1])
    intersection = xp.maximum(width, 0) * height  # Positive only if both factors are.
    union = (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    return xp.where(intersection > 0, intersection / union, 0)
