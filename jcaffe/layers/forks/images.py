"""Shape helpers for the layers that take (N, C, H, W) blobs."""

import jax
import numpy as np


def get_image_shape(x: jax.Array | np.ndarray, channel_axis: int = 1) -> tuple[int, int, int, int]:
    """Return (N, C, H, W) for ``x`` in either layout."""
    if x.ndim != 4:
        raise ValueError(f"needs a bottom with 4 axes, (N, C, H, W), not {x.ndim}")
    n, a, b, c = x.shape
    return (n, a, b, c) if channel_axis == 1 else (n, c, a, b)


def get_spatial_axes(channel_axis: int) -> tuple[int, int]:
    """Return the axes of height and width."""
    return (2, 3) if channel_axis == 1 else (1, 2)


def reshape_per_channel(blob: jax.Array, x: jax.Array, channel_axis: int) -> jax.Array:
    """One value, or one for each channel, shaped to broadcast against ``x``."""
    return blob.reshape(-1, *[1] * (x.ndim - 1 - channel_axis % x.ndim))


def get_non_channel_axes(x: jax.Array, channel_axis: int) -> tuple[int, ...]:
    """Every axis but the channels."""
    return tuple(axis for axis in range(x.ndim) if axis != channel_axis % x.ndim)
