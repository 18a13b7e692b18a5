"""Separable resizing: along each axis, an output pixel is a weighted sum of input pixels."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.layers.forks.images import get_spatial_axes
from jcaffe.layers.precision import promote_to_float32

MAX_UNROLLED_TAPS = (
    8  # Up to this many taps are added term by term: faster to run, slower to compile.
)
MAX_EXTENT = 2**20  # Of height and width, whose positions NumPy enumerates when the net is built.


class Taps(NamedTuple):
    """Result ``i`` is ``sum(weights[:, i] * x[pixels[:, i]])``, where ``x`` has ``size`` pixels."""

    size: int
    pixels: np.ndarray
    weights: np.ndarray


def validate_extents(*extents: int) -> None:
    """Reject an out-of-range height or width before an array of that size is allocated."""
    for extent in extents:
        if not 0 < extent <= MAX_EXTENT:
            raise ValueError(
                f"each height and width must be from 1 to {MAX_EXTENT:,}, not {extent:,}"
            )


def evaluate_linear_kernel(distance: np.ndarray) -> np.ndarray:
    """The kernel of linear interpolation."""
    return np.maximum(1 - distance, 0)


def evaluate_cubic_kernel(distance: np.ndarray) -> np.ndarray:
    """The kernel of Catmull-Rom interpolation, with a radius of two pixels."""
    near = (1 - distance) * (1 + distance - 1.5 * distance**2)
    return np.where(
        distance < 1, near, (1 - distance) * evaluate_linear_kernel(distance - 1) ** 2 / 2
    )


def compute_taps(
    positions: np.ndarray,
    size: int,
    kernel: Callable[[np.ndarray], np.ndarray] = evaluate_linear_kernel,
    scale: float = 1,
) -> Taps:
    """Return ``kernel`` at each position: scaled, truncated at the edges, and normalised."""
    radius = math.ceil(2 * scale)
    pixels = np.floor(positions).astype(np.int32) + np.arange(-radius, radius + 1)[:, None]
    weights = (
        kernel(abs(pixels - positions.astype(float)) / scale) * (pixels >= 0) * (pixels < size)
    )
    total, used = weights.sum(axis=0), weights.any(axis=1)
    used[radius] |= not used.any()
    weights = weights[used] / np.where(total == 0, 1, total)
    return Taps(size, pixels[used].clip(0, size - 1), weights)


def apply_taps(x: jax.Array, axis_taps: Sequence[Taps], channel_axis: int) -> jax.Array:
    """Apply the taps for the height and for the width to ``x``, in at least float32."""
    y = promote_to_float32(x)
    for axis, (_, pixels, weights) in zip(get_spatial_axes(channel_axis), axis_taps, strict=True):
        if len(pixels) > MAX_UNROLLED_TAPS:
            gathered = jnp.moveaxis(y.take(pixels, axis, mode="clip"), (axis, axis + 1), (-2, -1))
            y = jnp.einsum("...kp,kp->...p", gathered, weights.astype(y.dtype), precision="highest")
            y = jnp.moveaxis(y, -1, axis)
        else:
            tap_weights = np.expand_dims(weights, tuple(range(2, 5 - axis))).astype(y.dtype)
            terms = zip(pixels, tap_weights, strict=True)
            y = jnp.asarray(
                sum(y.take(indices, axis, mode="clip") * weight for indices, weight in terms)
            )
    return y


def apply_taps_transposed(dy: jax.Array, axis_taps: Sequence[Taps], channel_axis: int) -> jax.Array:
    """The transpose of `apply_taps`: scatters each output to its input pixels."""
    dx = promote_to_float32(dy)
    for axis, (size, pixels, weights) in zip(
        get_spatial_axes(channel_axis), axis_taps, strict=True
    ):
        parts = jnp.moveaxis(dx, axis, 0) * weights[..., None, None, None].astype(dx.dtype)
        dx = jnp.zeros((size, *parts.shape[2:]), dx.dtype).at[pixels].add(parts)
        dx = jnp.moveaxis(dx, 0, axis)
    return dx
