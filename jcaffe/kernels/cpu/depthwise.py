"""Convolution with one group for each channel, as multiply-adds of shifted slices."""

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.cpu.indexing import gather_slices, overlap_add
from jcaffe.kernels.cpu.scheduling import add_control_dependency, materialize_array
from jcaffe.kernels.window import (
    Sizes,
    Window,
    compute_grid_indices,
    extract_shifted_slices,
    get_spatial_shape,
    pad_spatial_axes,
    sum_terms,
)


def _transpose_to_offset_major(w: jax.Array) -> jax.Array:
    return materialize_array(w.reshape(w.shape[0], -1).T)


def convolve(x: jax.Array, w: jax.Array, window: Window) -> jax.Array:
    """Compute ``y = sum(shifted_x[q] * w[q])`` over the kernel offsets ``q``."""
    return sum_terms(
        shifted * weight
        for shifted, weight in zip(
            extract_shifted_slices(x, window), _transpose_to_offset_major(w), strict=True
        )
    )


def compute_input_gradient(dy: jax.Array, w: jax.Array, window: Window, size: Sizes) -> jax.Array:
    """Propagate ``dy * w[q]`` from each window to its pixel at kernel offset ``q``."""
    w = jnp.pad(
        _transpose_to_offset_major(w), ((0, 1), (0, 0))
    )  # Offset -1 indexes this row of zeros.
    return overlap_add(
        lambda offset, dy: dy * materialize_array(w[offset[..., 0]]), [dy], window, size
    )


def compute_weight_gradient(x: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    """Compute ``dw[q] = sum(shifted_x[q] * dy)``, for ``x`` of (N, H, W, C).

    One reduction per offset would read ``x`` and ``dy`` each time. Instead, one loop multiplies a
    band of rows for all the offsets while it is in the cache, and sums the band's rows.
    """
    height, width = get_spatial_shape(dy)
    band_count = max(2, -(-height // 8))
    band_height = -(-height // band_count)
    dy = pad_spatial_axes(dy, ((0, band_count * band_height - height), (0, 0)))
    # Rows are read whole, `stride_w` pixels per window, so that each slice is contiguous.
    stride_w = window.stride[1]
    (top, bottom), (left, right) = window.fit_padding(
        get_spatial_shape(x), get_spatial_shape(dy)
    ).pad
    x = materialize_array(
        pad_spatial_axes(
            add_control_dependency(x, dy), ((top, bottom), (left, right + stride_w - 1))
        )
    )
    n, c = x.shape[0], x.shape[-1]
    row_starts = compute_grid_indices(
        get_spatial_shape(x), (band_count * band_height, 1), window.stride
    ).reshape(band_count, band_height)
    offsets = compute_grid_indices(get_spatial_shape(x), window.kernel, window.dilation).ravel()

    def multiply_row(row: int) -> jax.Array:
        slices = gather_slices(
            x.reshape(n, -1, c), np.add.outer(row_starts[:, row], offsets), width * stride_w
        )
        return slices[:, :, :, ::stride_w] * dy[:, row::band_height, None]

    dw = materialize_array(sum_terms(map(multiply_row, range(band_height)))).sum((0, 1, 3))
    return dw.T.reshape(c, 1, *window.kernel)
