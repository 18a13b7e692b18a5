"""Entry points for max and sum pooling of (N, *size, C), which dispatch by platform.

`argmax`, `add_channels` and `route` each have one implementation, which runs on every platform.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.cpu import pooling as cpu
from jcaffe.kernels.cpu.pooling import route_gradient
from jcaffe.kernels.dispatch import dispatch_by_platform, estimate_element_count
from jcaffe.kernels.window import Sizes, Window, get_spatial_shape
from jcaffe.kernels.xla import pooling as xla
from jcaffe.kernels.xla.pooling import find_max_indices, sum_adjacent_channels

__all__ = [
    "compute_max_gradient",
    "compute_sum_gradient",
    "find_max_indices",
    "max_pool",
    "route_gradient",
    "sum_adjacent_channels",
    "sum_pool",
]


def max_pool(x: jax.Array, window: Window) -> jax.Array:
    """Compute the maximum of each window, ignoring NaN and the padding."""
    return _dispatch_kernel(cpu.max_pool, xla.max_pool, window, x)


def compute_max_gradient(x: jax.Array, dy: jax.Array, window: Window) -> jax.Array:
    """Propagate each window's ``dy`` to its first maximum in ``x``."""
    return _dispatch_kernel(cpu.compute_max_gradient, xla.compute_max_gradient, window, x, dy)


def sum_pool(x: jax.Array, window: Window) -> jax.Array:
    """Compute the sum of each window, accumulated in at least float32."""
    promoted = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    if _is_global(window, get_spatial_shape(x)):
        return promoted.sum(range(1, x.ndim - 1), keepdims=True).astype(x.dtype)
    return _dispatch_kernel(cpu.sum_pool, xla.sum_pool, window, promoted).astype(x.dtype)


def compute_sum_gradient(dy: jax.Array, window: Window, size: Sizes) -> jax.Array:
    """Propagate each window's ``dy`` to all its pixels, in an input of spatial shape ``size``."""
    if _is_global(window, size):
        return jnp.broadcast_to(dy, (dy.shape[0], *size, dy.shape[-1]))
    if not cpu.supports_window(window) and window.kernel == window.stride:
        # For windows that do not overlap, this is a broadcast, which is fast on every platform.
        return cpu.compute_sum_gradient(dy, window, size)

    def sum_transposed_windows(dy: jax.Array, window: Window) -> jax.Array:
        return sum_pool(*xla.transpose_sum_pool(dy, window, size))

    cpu_kernel = functools.partial(cpu.compute_sum_gradient, size=size)
    return _dispatch_kernel(cpu_kernel, sum_transposed_windows, window, dy)


def _is_global(window: Window, size: Sizes) -> bool:
    return window.kernel == size and not np.any(window.pad)


def _dispatch_kernel(
    cpu_kernel: Callable[..., jax.Array],
    default: Callable[..., jax.Array],
    window: Window,
    *arrays: jax.Array,
) -> jax.Array:
    cpu_kernel, default = (functools.partial(f, window=window) for f in (cpu_kernel, default))
    if not cpu.supports_window(window):
        return default(*arrays)
    return dispatch_by_platform(
        estimate_element_count(*arrays[0].shape, *window.kernel), cpu_kernel, default, *arrays
    )
