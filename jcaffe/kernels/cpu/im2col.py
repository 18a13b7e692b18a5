"""Convolution as the product of the weights with a patch matrix, which has one row per window.

For a 1x1 kernel the rows are the pixels themselves, and nothing is copied.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.cpu.indexing import gather_slices
from jcaffe.kernels.cpu.scheduling import (
    CHUNK_ELEMENTS,
    add_control_dependency,
    choose_chunk_size,
    materialize_array,
    sum_over_chunks,
)
from jcaffe.kernels.dispatch import estimate_element_count
from jcaffe.kernels.window import (
    Window,
    compute_grid_indices,
    extract_shifted_slices,
    gather_in_bounds,
    get_spatial_shape,
    pad_spatial_axes,
)

# The approximate number of output pixels that one matrix product contracts over.
BAND_PIXEL_COUNT = 1100

# `contract_leading_axes` splits an image into products of at least this many rows.
MIN_PRODUCT_ROW_COUNT = 192

# Up to this many input channels, `compute_few_channel_weight_gradient` is faster.
FEW_CHANNEL_THRESHOLD = 4


def extract_patches(x: jax.Array, window: Window) -> jax.Array:
    """Return each window's values as (N, *output, prod(kernel) * C), with C varying fastest."""
    if math.prod(window.kernel) == 1:
        return extract_shifted_slices(x, window)[0]
    output = window.compute_output_size(get_spatial_shape(x))
    x = materialize_array(pad_spatial_axes(x, window.pad))
    n, *size, c = x.shape
    origins = compute_grid_indices(tuple(size), output, window.stride)
    offsets = compute_grid_indices(tuple(size), window.kernel, window.dilation)
    # Adjacent pixels are gathered as one slice.
    slice_width = window.kernel[-1] if window.dilation[-1] == 1 else 1
    starts = np.add.outer(origins.ravel(), offsets.ravel()[::slice_width]) * c
    return gather_slices(x.reshape(n, -1), starts, slice_width * c).reshape(n, *output, -1)


def convolve(x: jax.Array, w: jax.Array, window: Window) -> jax.Array:
    """Multiply the patch matrix of ``x`` by ``w``."""
    x = extract_patches(x, window)
    w = jnp.moveaxis(w, 1, -1).reshape(w.shape[0], -1).T
    return (x.reshape(-1, x.shape[-1]) @ w).reshape(*x.shape[:-1], -1)


def contract_leading_axes(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compute ``a.T @ b``, contracting every axis but the last, for many rows and few columns."""
    if a.shape[-1] > b.shape[-1]:  # XLA copies the left operand to transpose it.
        return contract_leading_axes(b, a).T
    # Products of few rows fit in the cache, and run in parallel.
    pixel_count = estimate_element_count(*get_spatial_shape(a))
    min_row_count = 4 * a.shape[-1] * b.shape[-1] // (a.shape[-1] + b.shape[-1])
    max_split = max(pixel_count // max(2 * min_row_count, MIN_PRODUCT_ROW_COUNT), 1)
    split = max(n for n in range(1, max_split + 1) if math.prod(get_spatial_shape(a)) % n == 0)
    product_count = a.shape[0] * split if pixel_count > min_row_count else 1
    a, b = a.reshape(product_count, -1, a.shape[-1]), b.reshape(product_count, -1, b.shape[-1])
    return materialize_array(jnp.einsum("npa,npb->nab", a, b)).sum(0)


def compute_pointwise_weight_gradient(x: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    """Compute ``dy.T @ patches`` for a 1x1 kernel."""
    dw = contract_leading_axes(
        dy, extract_patches(add_control_dependency(x, dy) if max(window.stride) > 1 else x, window)
    )
    return dw.reshape(*dw.shape, *window.kernel)


def compute_weight_gradient(x: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    """Compute ``dy.T @ patches`` in chunks of images, so that the patches fit in the cache.

    Along an axis of stride 1, shifting ``dy`` backward is equivalent to shifting ``x`` forward.
    With one axis each, a 3x3 kernel needs three copies of both, instead of nine of ``x``.
    """
    c, o, axes = x.shape[-1], dy.shape[-1], range(len(window.kernel))
    # With this axis, the operand with more channels is copied in the longer contiguous slices.
    axis = axes[0] if c >= o else axes[-1]
    dy_shifts, x_shifts = window.kernel[axis], math.prod(window.kernel) // window.kernel[axis]
    if window.stride[axis] > 1 or dy_shifts * o + x_shifts * c >= dy_shifts * x_shifts * c:
        axis, dy_shifts, x_shifts = -1, 1, dy_shifts * x_shifts
    item_size = estimate_element_count(*get_spatial_shape(dy)) * (dy_shifts * o + x_shifts * c)
    band_count = min(
        -(-item_size // CHUNK_ELEMENTS), get_spatial_shape(dy)[0] // (8 * window.extent[0]) + 1
    )
    x, dy, window = _split_into_bands(add_control_dependency(x, dy), dy, window, band_count)
    dy_window, x_window = (
        window.transpose().restrict_to_axes({axis}),
        window.restrict_to_axes(set(axes) - {axis}),
    )

    def contract_chunk(x: jax.Array, dy: jax.Array) -> jax.Array:
        return contract_leading_axes(extract_patches(dy, dy_window), extract_patches(x, x_window))

    items_per_chunk = choose_chunk_size(
        x.shape[0], item_size // band_count, 4 * dy_shifts * x_shifts * c * o
    )
    dw = sum_over_chunks(
        contract_chunk, *(a.reshape(-1, items_per_chunk, *a.shape[1:]) for a in (x, dy))
    )
    dw = dw.reshape(dy_shifts, o, *x_window.kernel, c)[::-1]
    dw = dw[0] if axis < 0 else dw.swapaxes(0, 2 + axis)[0]
    return jnp.moveaxis(dw, -1, 1)


def _split_into_bands(
    x: jax.Array, dy: jax.Array, window: Window, band_count: int
) -> tuple[jax.Array, jax.Array, Window]:
    """Split each image into ``band_count`` batch items, which overlap in ``x``."""
    if band_count == 1:
        return x, dy, window
    band_height, *other_sizes = (
        -(-get_spatial_shape(dy)[0] // band_count),
        *get_spatial_shape(dy)[1:],
    )
    dy = pad_spatial_axes(
        dy,
        ((0, band_count * band_height - get_spatial_shape(dy)[0]), *((0, 0),) * len(other_sizes)),
    )
    x = pad_spatial_axes(
        x, window.fit_padding(get_spatial_shape(x), get_spatial_shape(dy)).restrict_to_axes({0}).pad
    )
    window = window._replace(pad=((0, 0), *window.pad[1:]))
    x = gather_slices(
        x,
        np.arange(band_count) * band_height * window.stride[0],
        window.compute_input_size((band_height, *other_sizes))[0],
    )
    return jax.lax.collapse(x, 0, 2), dy.reshape(-1, band_height, *dy.shape[2:]), window


def compute_few_channel_weight_gradient(x: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    """Compute ``dw`` for (N, H, W, C) with few channels, where a patch's slices would be short.

    The patch matrix is transposed, so that each slice is a whole output row. It is far larger than
    ``x``, so it is built and consumed in chunks of row bands.
    """
    (height, width), (stride_h, stride_w), o = get_spatial_shape(dy), window.stride, dy.shape[-1]
    (top, bottom), (left, right) = window.fit_padding(
        get_spatial_shape(x), get_spatial_shape(dy)
    ).pad
    extra_padding = stride_w + -(x.shape[2] + left + right) % stride_w
    x = materialize_array(
        pad_spatial_axes(
            add_control_dependency(x, dy), ((top, bottom), (left, right + extra_padding))
        )
    )
    n, h, w, c = x.shape
    # Pixels that are `stride_w` apart become adjacent: (N, H, phase, C, W / stride_w).
    flat = jnp.moveaxis(x.reshape(n, h, -1, stride_w, c), 2, -1).ravel()
    channel, i, j = np.indices((c, *window.kernel), np.int32).reshape(3, -1)
    block, phase = np.divmod(j * window.dilation[1], stride_w)
    offsets = i * window.dilation[0] * w * c + (phase * c + channel) * (w // stride_w) + block
    band_height = max(d for d in range(1, max(1, BAND_PIXEL_COUNT // width) + 1) if height % d == 0)
    starts = np.add.outer(offsets, np.arange(band_height, dtype=np.int32) * stride_h * w * c)

    def contract_chunk(band_indices: jax.Array, dy: jax.Array) -> jax.Array:
        image, band = jnp.divmod(band_indices, height // band_height)
        origin = (image * h + band * band_height * stride_h) * w * c
        columns = gather_in_bounds(flat, origin[:, None, None] + starts, width)
        return materialize_array(columns.reshape(band_indices.size, len(offsets), -1) @ dy).sum(0)

    band_count = n * (height // band_height)
    bands_per_chunk = choose_chunk_size(band_count, len(offsets) * band_height * width)
    index_chunks = jnp.arange(band_count, dtype=np.int32).reshape(-1, bands_per_chunk)
    dw = sum_over_chunks(
        contract_chunk, index_chunks, dy.reshape(-1, bands_per_chunk, band_height * width, o)
    )
    return dw.T.reshape(o, c, *window.kernel)
