"""The geometry of a sliding window, and the slices of an input at its kernel offsets."""

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]


class Window(NamedTuple):
    """Output ``p`` reads input ``p * stride + q * dilation - low`` at each kernel offset ``q``.

    Every field has one entry for each spatial axis. ``pad`` holds (low, high) pairs.
    """

    kernel: Sizes
    stride: Sizes
    pad: Padding
    dilation: Sizes

    @property
    def extent(self) -> Sizes:
        """The number of input pixels that one window spans along each axis."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def compute_output_size(self, size: Sequence[int]) -> Sizes:
        """Return the number of windows along each axis, for an input of spatial shape ``size``."""
        axes = zip(size, self.pad, self.extent, self.stride, strict=True)
        return tuple((n + low + high - e) // s + 1 for n, (low, high), e, s in axes)

    def compute_input_size(self, size: Sequence[int]) -> Sizes:
        """Return the smallest input shape whose output has the spatial shape ``size``."""
        axes = zip(size, self.pad, self.extent, self.stride, strict=True)
        return tuple(s * (n - 1) + e - low - high for n, (low, high), e, s in axes)

    def fit_padding(self, size: Sequence[int], output: Sequence[int]) -> "Window":
        """Set the high padding so that an input of ``size`` ends with ``output``'s last window."""
        axes = zip(self.pad, self.compute_input_size(output), size, strict=True)
        return self._replace(
            pad=tuple((low, high + required - n) for (low, high), required, n in axes)
        )

    def restrict_to_axes(self, axes: Collection[int]) -> "Window":
        """Return a window that equals this one along ``axes``, and is the identity elsewhere."""
        fields: Any = zip(self, (1, 1, (0, 0), 1), strict=True)
        return Window(
            *(
                tuple(v if a in axes else identity for a, v in enumerate(values))
                for values, identity in fields
            )
        )

    def transpose(self) -> "Window":
        """Return the window that maps this one's output, dilated by the stride, to its input."""
        axes = zip(self.extent, self.pad, strict=True)
        pad = tuple((e - 1 - low, e - 1 - high) for e, (low, high) in axes)
        return self._replace(stride=(1,) * len(pad), pad=pad)


def get_spatial_shape(x: jax.Array) -> Sizes:
    """Return the shape of channels-last ``x`` without the batch and channel axes."""
    return x.shape[1:-1]


def sum_terms(terms: Iterable[jax.Array]) -> jax.Array:
    """Sum ``terms`` with elementwise additions, which XLA fuses into one loop."""
    return functools.reduce(operator.add, terms)


def pad_spatial_axes(x: jax.Array, pad: Padding, value: Any = 0) -> jax.Array:
    """Pad the spatial axes of ``x`` with ``value``, or crop them where ``pad`` is negative."""
    if not any(low or high for low, high in pad):
        return x
    config = [(0, 0, 0), *((low, high, 0) for low, high in pad), (0, 0, 0)]
    return lax.pad(x, np.array(value, x.dtype), config)


def extract_shifted_slices(x: jax.Array, window: Window, value: Any = 0) -> list[jax.Array]:
    """Return, for each row-major kernel offset, every window's pixel there as (N, *output, C).

    The padding is ``value``. If the channels fill a SIMD vector, a gather with clamped indices and
    a mask is faster than a padded copy.
    """
    if x.shape[-1] < 16 or np.max(window.pad, initial=0) <= 0:
        return extract_padded_slices(x, window, value)
    size, output = get_spatial_shape(x), window.compute_output_size(get_spatial_shape(x))
    pixels, grid = x.reshape(-1, x.shape[-1]), (x.shape[0], *output)

    def gather_offset(offset: Sizes) -> jax.Array:
        index = lax.broadcasted_iota(np.int32, grid, 0)
        is_inside: Any = True
        for axis, (q, n, (low, _)) in enumerate(zip(offset, size, window.pad, strict=True)):
            coordinate = lax.broadcasted_iota(np.int32, grid, axis + 1) * window.stride[axis]
            coordinate += q * window.dilation[axis] - low
            clamped = lax.clamp(np.int32(0), coordinate, np.int32(n - 1))
            index, is_inside = index * n + clamped, is_inside & (coordinate == clamped)
        return jnp.where(
            is_inside[..., None], gather_in_bounds(pixels, index), np.array(value, x.dtype)
        )

    return [gather_offset(offset) for offset in np.ndindex(window.kernel)]


def extract_padded_slices(x: jax.Array, window: Window, value: Any = 0) -> list[jax.Array]:
    """Compute `extract_shifted_slices` as strided slices of a padded copy of ``x``."""
    output = window.compute_output_size(get_spatial_shape(x))
    x = pad_spatial_axes(x, window.pad, value)

    def slice_offset(offset: Sizes) -> jax.Array:
        start = [q * d for q, d in zip(offset, window.dilation, strict=True)]
        stop = [a + s * (n - 1) + 1 for a, s, n in zip(start, window.stride, output, strict=True)]
        return lax.slice(
            x, [0, *start, 0], [x.shape[0], *stop, x.shape[-1]], [1, *window.stride, 1]
        )

    return [slice_offset(offset) for offset in np.ndindex(window.kernel)]


def gather_in_bounds(x: jax.Array, start: jax.Array, length: int | None = None) -> jax.Array:
    """Gather ``x[start]``, or ``x[start : start + length]``. Every index must be in range."""
    collapsed_dims = (0,) if length is None else ()
    offset_dims = tuple(range(start.ndim, start.ndim + x.ndim - len(collapsed_dims)))
    dimension_numbers = lax.GatherDimensionNumbers(offset_dims, collapsed_dims, (0,))
    slice_sizes = (length or 1, *x.shape[1:])
    return lax.gather(x, start[..., None], dimension_numbers, slice_sizes, mode="promise_in_bounds")


def compute_grid_indices(size: Sizes, counts: Sizes, steps: Sequence[int]) -> np.ndarray:
    """Return the row-major indices, in an image of ``size``, of ``counts`` pixels at ``steps``."""
    grid = np.ix_(*(np.arange(n) * step for n, step in zip(counts, steps, strict=True)))
    return np.asarray(np.ravel_multi_index(grid, size))
