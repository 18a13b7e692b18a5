"""Entry points for convolution and its gradients, which dispatch by platform.

``x`` is (N, *size, C), ``y`` is (N, *output, O) and ``w`` is (O, C / groups, *kernel).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.kernels.cpu import convolution as cpu
from jcaffe.kernels.dispatch import dispatch_by_platform, estimate_element_count
from jcaffe.kernels.window import Sizes, Window, get_spatial_shape
from jcaffe.kernels.xla import convolution as xla


def convolve(
    x: jax.Array, w: jax.Array, window: Window, groups: int = 1, *, allow_winograd: bool = True
) -> jax.Array:
    """``y[n, p, o] = sum(x[n, p * stride + q * dilation - low, c] * w[o, c, q])`` over c and q."""
    flops = estimate_element_count(
        x.shape[0], *window.compute_output_size(get_spatial_shape(x)), *w.shape
    )
    cpu_kernel = functools.partial(cpu.convolve, allow_winograd=allow_winograd)
    return _dispatch_kernel(flops, cpu_kernel, xla.convolve, x, w, window=window, groups=groups)


def compute_input_gradient(
    dy: jax.Array,
    w: jax.Array,
    window: Window,
    groups: int,
    size: Sizes,
    *,
    allow_winograd: bool = True,
) -> jax.Array:
    """Apply the transpose of `convolve` in ``x``, whose spatial shape is ``size``, to ``dy``."""
    flops = estimate_element_count(*dy.shape[:-1], *w.shape)
    settings = {"window": window, "groups": groups, "size": tuple(size)}
    cpu_kernel = functools.partial(cpu.compute_input_gradient, allow_winograd=allow_winograd)
    return _dispatch_kernel(flops, cpu_kernel, xla.compute_input_gradient, dy, w, **settings)


def compute_weight_gradient(
    x: jax.Array, dy: jax.Array, window: Window, groups: int = 1, *, allow_winograd: bool = True
) -> jax.Array:
    """Apply the transpose of `convolve` in ``w`` to ``dy``."""
    flops = estimate_element_count(*dy.shape, x.shape[-1] // groups, *window.kernel)
    cpu_kernel = functools.partial(cpu.compute_weight_gradient, allow_winograd=allow_winograd)
    default = _dispatch_xla_weight_gradient
    return _dispatch_kernel(flops, cpu_kernel, default, x, dy, window=window, groups=groups)


def _dispatch_xla_weight_gradient(
    x: jax.Array, dy: jax.Array, window: Window, groups: int
) -> jax.Array:
    """Call XLA's operator: once per group on a CPU, and once in total on other platforms."""
    default = functools.partial(xla.compute_weight_gradient, window=window, groups=groups)
    if groups == 1:
        return default(x, dy)
    per_group = functools.partial(cpu.compute_xla_weight_gradient, window=window, groups=groups)
    return jax.lax.platform_dependent(x, dy, cpu=per_group, default=default)


def _dispatch_kernel(
    flops: int,
    cpu_kernel: Callable[..., jax.Array],
    default: Callable[..., jax.Array],
    a: jax.Array,
    b: jax.Array,
    **settings: Any,
) -> jax.Array:
    dtype = jnp.result_type(a, b)
    if a.ndim == 2 or flops == 0:
        cpu_kernel = default
    cpu_kernel, default = (functools.partial(f, **settings) for f in (cpu_kernel, default))
    return dispatch_by_platform(flops, cpu_kernel, default, a.astype(dtype), b.astype(dtype))
