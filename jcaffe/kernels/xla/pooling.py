"""Pooling of (N, *size, C) with XLA's ``reduce_window`` and elementwise operators."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jcaffe.kernels.window import Sizes, Window, get_spatial_shape, sum_terms


def get_dtype_minimum(x: jax.Array) -> np.ndarray:
    """Return the lowest finite value of ``x.dtype``."""
    return np.array(jnp.finfo(x.dtype).min, x.dtype)


def _replace_nan_with_minimum(x: jax.Array) -> jax.Array:
    """Replace NaN and -inf with the lowest finite value, so that a maximum ignores them."""
    return jnp.where(x > get_dtype_minimum(x), x, get_dtype_minimum(x))


def _reduce_window(x: Any, initial: Any, reducer: Callable[..., Any], window: Window) -> Any:
    kernel, stride = (1, *window.kernel, 1), (1, *window.stride, 1)
    return lax.reduce_window(x, initial, reducer, kernel, stride, ((0, 0), *window.pad, (0, 0)))


def max_pool(x: jax.Array, window: Window) -> jax.Array:
    """Compute the maximum of each window, ignoring NaN and the padding."""
    return _reduce_window(_replace_nan_with_minimum(x), -np.inf, lax.max, window)


def find_max_indices(x: jax.Array, window: Window) -> jax.Array:
    """Return the row-major spatial index of each window's first maximum, or -1 if it has none."""
    indices = np.arange(math.prod(get_spatial_shape(x)), dtype=np.int32).reshape(
        1, *get_spatial_shape(x), 1
    )

    def select_first_maximum(a: Any, b: Any) -> Any:
        selects_a = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(selects_a, a[0], b[0]), lax.select(selects_a, a[1], b[1])

    pairs = _replace_nan_with_minimum(lax.stop_gradient(x)), jnp.broadcast_to(indices, x.shape)
    initial = get_dtype_minimum(x), np.int32(-1)
    return _reduce_window(pairs, initial, select_first_maximum, window)[1]


def compute_max_gradient(x: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    """Propagate each window's ``dy`` to its first maximum in ``x``."""
    # JAX exposes XLA's select-and-scatter only as the gradient of a windowed maximum.
    _, pullback = jax.vjp(
        lambda x: _reduce_window(x, -np.inf, lax.max, window), _replace_nan_with_minimum(x)
    )
    return pullback(dy)[0]


def sum_pool(x: jax.Array, window: Window) -> jax.Array:
    """Compute the sum of each window."""
    return _reduce_window(x, 0.0, lax.add, window)


def transpose_sum_pool(dy: jax.Array, window: Window, size: Sizes) -> tuple[jax.Array, Window]:
    """Return the array and the window whose `sum_pool` is the gradient of an input of ``size``."""
    transposed = window.fit_padding(size, get_spatial_shape(dy)).transpose()
    padding = [(*pad, s - 1) for pad, s in zip(transposed.pad, window.stride, strict=True)]
    dilated_dy = lax.pad(dy, np.zeros((), dy.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
    return dilated_dy, transposed._replace(pad=((0, 0),) * len(size))


def sum_adjacent_channels(x: jax.Array, width: int) -> jax.Array:
    """Sum the ``width`` channels centred on each channel, with zero padding."""
    c = x.shape[-1]
    radius = min(width // 2, c - 1)
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(radius, radius)])
    return sum_terms(x[..., start : start + c] for start in range(2 * radius + 1))
