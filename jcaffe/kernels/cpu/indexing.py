"""Gathers of contiguous slices, and the scatter-free transpose of a sliding window."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jcaffe.kernels.window import (
    Sizes,
    Window,
    extract_padded_slices,
    extract_shifted_slices,
    gather_in_bounds,
    pad_spatial_axes,
    sum_terms,
)


def gather_slices(x: jax.Array, start: np.ndarray, length: int) -> jax.Array:
    """Gather ``y[n, ..., :] = x[n, start[...] : start[...] + length]``, for (N, L, *rest)."""
    image = lax.broadcasted_iota(np.int32, (x.shape[0], *start.shape), 0)
    return gather_in_bounds(
        lax.collapse(x, 0, 2), image * x.shape[1] + start.astype(np.int32), length
    )


def overlap_add(
    compute_term: Callable[..., jax.Array], values: Sequence[jax.Array], window: Window, size: Sizes
) -> jax.Array:
    """Propagate a term from every window to each of its pixels, and sum the terms of each pixel.

    This is the transpose of `extract_shifted_slices`, without a scatter. The padded coordinate
    ``b * stride + r`` is at offset ``u * stride + r`` of window ``b - u``, for
    ``ceil(kernel / stride)`` values of ``u``. Each ``u`` is one shifted copy of ``values``.

    ``values`` are (N, *output, C), and zero-padded. ``compute_term(offset, *values)`` receives them
    shifted, with row-major kernel offsets that broadcast against them, or -1 outside the kernel.
    """
    shift_counts = [-(-e // s) for e, s in zip(window.extent, window.stride, strict=True)]
    block_window = Window(
        tuple(shift_counts), (1,) * len(size), ((0, 0),) * len(size), (1,) * len(size)
    )
    offsets = np.full(np.multiply(shift_counts, window.stride), -1)
    kernel_slices = tuple(
        slice(0, e, d) for e, d in zip(window.extent, window.dilation, strict=True)
    )
    offsets[kernel_slices] = np.arange(np.prod(window.kernel)).reshape(window.kernel)
    offsets = offsets.reshape([*itertools.chain(*zip(shift_counts, window.stride, strict=True))])

    phase_axes = tuple(range(2, 2 * len(size) + 1, 2))
    extract_slices = (
        extract_shifted_slices if max(window.stride) == 1 else extract_padded_slices
    )  # XLA will not broadcast a gather
    shifted = zip(
        *(extract_slices(value, block_window.transpose())[::-1] for value in values), strict=True
    )
    terms = []
    for shift, parts in zip(np.ndindex(*shift_counts), shifted, strict=True):
        offset = offsets[tuple(itertools.chain(*((u, slice(None)) for u in shift)))]
        if offset.max() >= 0:
            offset = np.expand_dims(offset, (0, *(axis - 1 for axis in phase_axes), -1))
            terms.append(
                compute_term(offset, *(jnp.expand_dims(part, phase_axes) for part in parts))
            )
    return interleave_phases(sum_terms(terms), window, size)


def interleave_phases(x: jax.Array, window: Window, size: Sizes) -> jax.Array:
    """Merge (N, blocks, phases, blocks, phases, ..., C) into (N, *size, C), without the padding."""
    merged_size = [b * r for b, r in zip(x.shape[1:-1:2], x.shape[2:-1:2], strict=True)]
    axes = zip(window.pad, size, merged_size, strict=True)
    crop = tuple((-low, low + n - merged) for (low, _), n, merged in axes)
    return pad_spatial_axes(x.reshape(x.shape[0], *merged_size, x.shape[-1]), crop)
