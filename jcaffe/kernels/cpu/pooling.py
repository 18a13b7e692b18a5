"""Pooling of (N, *size, C) as one fused loop over shifted slices, with scatter-free gradients."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.cpu.indexing import overlap_add
from jcaffe.kernels.cpu.scheduling import materialize_array
from jcaffe.kernels.window import (
    Sizes,
    Window,
    extract_shifted_slices,
    get_spatial_shape,
    sum_terms,
)
from jcaffe.kernels.xla.pooling import get_dtype_minimum

# A window with more kernel offsets is pooled in stages, one for each axis.
MAX_SINGLE_STAGE_OFFSETS = 16
# A window with a longer side is left to XLA's `reduce_window`.
MAX_KERNEL_SIZE = 64


def supports_window(window: Window) -> bool:
    """Return whether ``window`` is small enough to unroll."""
    return max(window.kernel) <= MAX_KERNEL_SIZE


def _split_into_stages(window: Window) -> list[Window]:
    """Split a large window by axis. The last axis is first, which preserves the order of ties."""
    if math.prod(window.kernel) <= MAX_SINGLE_STAGE_OFFSETS:
        return [window]
    return [window.restrict_to_axes({axis}) for axis in reversed(range(len(window.kernel)))]


def _run_stages(pool: Callable[..., jax.Array], x: jax.Array, window: Window) -> list[jax.Array]:
    """Return ``x``, followed by the result of ``pool`` for each stage."""
    *stages, last_stage = _split_into_stages(window)
    values = [x]
    for stage in stages:
        values.append(materialize_array(pool(values[-1], stage)))
    return [*values, pool(values[-1], last_stage)]


def _compute_maximum(x: jax.Array, window: Window) -> jax.Array:
    y: Any = get_dtype_minimum(x)
    for shifted in extract_shifted_slices(x, window, y):
        y = jnp.where(shifted > y, shifted, y)
    return y


def _find_max_offset(x: jax.Array, window: Window) -> jax.Array:
    """Return the kernel offset of each window's first maximum, or -2 if it is all NaN or -inf."""
    y: Any = get_dtype_minimum(x)
    offset: Any = np.int8(-2)
    # Without the barrier, XLA materialises the slices to share them with `max_pool`.
    for index, shifted in enumerate(extract_shifted_slices(materialize_array(x), window, y)):
        y, offset = jnp.where(shifted > y, shifted, y), jnp.where(shifted > y, index, offset)
    return offset


def max_pool(x: jax.Array, window: Window) -> jax.Array:
    """Compute the maximum of each window, ignoring NaN and the padding."""
    return _run_stages(_compute_maximum, x, window)[-1]


def route_gradient(selected: jax.Array, dy: jax.Array, window: Window, size: Sizes) -> jax.Array:
    """Propagate each window's ``dy`` to its pixel at the row-major kernel offset ``selected``."""

    def mask_gradient(offset: np.ndarray, selected: jax.Array, dy: jax.Array) -> jax.Array:
        return jnp.where(selected == offset.astype(selected.dtype), dy, 0)

    return overlap_add(mask_gradient, [selected, dy], window, size)


def compute_max_gradient(x: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    """Propagate each window's ``dy`` to its first maximum in ``x``."""
    inputs = _run_stages(_compute_maximum, x, window)[:-1]
    for x, stage in reversed(list(zip(inputs, _split_into_stages(window), strict=True))):
        dy = route_gradient(
            materialize_array(_find_max_offset(x, stage)), dy, stage, get_spatial_shape(x)
        )
    return dy


def sum_pool(x: jax.Array, window: Window) -> jax.Array:
    """Compute the sum of each window."""
    return _run_stages(lambda x, stage: sum_terms(extract_shifted_slices(x, stage)), x, window)[-1]


def compute_sum_gradient(dy: jax.Array, window: Window, size: Sizes) -> jax.Array:
    """Propagate each window's ``dy`` to all its pixels, in an input of spatial shape ``size``."""
    stages = _split_into_stages(window)
    sizes = itertools.accumulate(stages[:-1], lambda n, s: s.compute_output_size(n), initial=size)
    for stage, n in reversed(list(zip(stages, sizes, strict=True))):
        dy = overlap_add(lambda offset, dy: jnp.where(offset >= 0, dy, 0), [dy], stage, n)
    return dy
