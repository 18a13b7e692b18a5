"""Selects a CPU convolution algorithm from the shapes. See `jcaffe.kernels.convolution`."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.kernels.cpu import (
    depthwise,
    dilated,
    direct,
    grouped,
    im2col,
    kn2row,
    subpixel,
    winograd,
)
from jcaffe.kernels.cpu.scheduling import add_control_dependency, materialize_array
from jcaffe.kernels.cpu.zero_windows import clear_zero_windows
from jcaffe.kernels.dispatch import estimate_element_count
from jcaffe.kernels.window import Sizes, Window, get_spatial_shape
from jcaffe.kernels.xla import convolution as xla

# The maximum number of shifted slices in an unrolled sum.
MAX_UNROLLED_TERMS = 64


def _call_promoted(kernel: Callable[..., jax.Array], a: jax.Array, b: jax.Array, *args: Any) -> Any:
    """Call ``kernel`` in at least float32, which term-by-term accumulation needs."""
    dtype = jnp.promote_types(a.dtype, jnp.float32)
    return kernel(a.astype(dtype), b.astype(dtype), *args).astype(a.dtype)


def _choose_winograd_tile(x: jax.Array, output_channels: int, window: Window) -> Sizes | None:
    output_size = window.compute_output_size(get_spatial_shape(x))
    return winograd.choose_tile(
        window, output_size, estimate_element_count(x.shape[0]), x.shape[-1], output_channels
    )


def _choose_phase_window(x: jax.Array, output_channels: int, window: Window) -> Window | None:
    """Return the window for `dilated`'s phase images, or None if Winograd is slower on them."""
    if phase_window := dilated.get_phase_window(window):
        phase_images = jax.eval_shape(
            functools.partial(dilated.space_to_batch, dilation=window.dilation), x
        )
        return (
            phase_window
            if _choose_winograd_tile(phase_images, output_channels, phase_window)
            else None
        )
    return None


def _convolve_ungrouped(
    x: jax.Array,
    w: jax.Array,
    window: Window,
    is_batched: bool,
    allow_winograd: bool,
    merge_factor: int,
    support: jax.Array | None = None,
) -> jax.Array:
    if allow_winograd and (phase_window := _choose_phase_window(x, w.shape[0], window)):
        y = _convolve_ungrouped(
            materialize_array(dilated.space_to_batch(x, window.dilation)),
            w,
            phase_window,
            is_batched,
            True,
            merge_factor,
        )
        return dilated.batch_to_space(
            materialize_array(y), window.dilation, window.compute_output_size(get_spatial_shape(x))
        )
    if allow_winograd and (tile := _choose_winograd_tile(x, w.shape[0], window)):
        y = _call_promoted(winograd.convolve, x, w, window, tile)
        return clear_zero_windows(y, x, window, merge_factor, support)
    # The order of addition in a narrow matrix product can depend on the pixel, as Winograd's does.
    if allow_winograd and kn2row.supports_shapes(w, window):
        return _call_promoted(kn2row.convolve, x, w, window)
    # XLA's convolution is slow if there are far more weights than output pixels.
    has_few_pixels = estimate_element_count(
        x.shape[0], *window.compute_output_size(get_spatial_shape(x))
    ) < min(w.shape[0], 256)
    if is_batched or has_few_pixels or math.prod(window.kernel) == 1 or x.ndim == 3:
        return im2col.convolve(x, w, window)
    if x.ndim == 4:
        return direct.convolve(x, w, window, preserve_ties=not allow_winograd)
    return xla.convolve(x, w, window, 1)


def _map_groups(
    function: Callable[..., jax.Array],
    fallback: Callable[..., jax.Array],
    x: jax.Array,
    w: jax.Array,
    groups: int,
    allow_winograd: bool,
) -> jax.Array:
    """Apply ``function(kernel, x, w)`` to each group, where ``kernel`` convolves one group.

    ``fallback(x, w, groups=groups)`` is the same operation as one call of XLA's convolution.
    """
    merge_factor = grouped.choose_merge_factor(groups, w.shape[1] * groups, w.shape[0])
    merged_group_count = groups // merge_factor
    # Up to 3x3, a mask of all-zero windows for each narrow group costs more than Winograd saves.
    allow_winograd &= merge_factor == 1 or math.prod(w.shape[2:]) > 9
    kernel = functools.partial(
        _convolve_ungrouped,
        is_batched=merged_group_count > grouped.MAX_UNROLLED_GROUPS,
        allow_winograd=allow_winograd,
        merge_factor=merge_factor,
    )
    arrays = x, grouped.build_block_diagonal(w, groups, merge_factor)
    y = grouped.map_over_groups(
        functools.partial(function, kernel), merged_group_count, arrays, (-1, 0, -1)
    )
    if merge_factor == 1:
        return y
    return grouped.recompute_if_not_finite(
        y, merged_group_count, lambda: fallback(x, w, groups=groups)
    )


# Jitted so that layers of one shape are traced once.
@functools.partial(jax.jit, static_argnames=("window", "groups", "allow_winograd"), inline=True)
def convolve(
    x: jax.Array, w: jax.Array, window: Window, groups: int, allow_winograd: bool
) -> jax.Array:
    if groups == x.shape[-1] == w.shape[0] and math.prod(window.kernel) <= MAX_UNROLLED_TERMS:
        return _call_promoted(depthwise.convolve, x, w, window)
    group_function = functools.partial(operator.call, window=window)
    fallback = functools.partial(xla.convolve, window=window)
    return _map_groups(group_function, fallback, x, w, groups, allow_winograd)


@functools.partial(
    jax.jit, static_argnames=("window", "groups", "size", "allow_winograd"), inline=True
)
def compute_input_gradient(
    dy: jax.Array, w: jax.Array, window: Window, groups: int, size: Sizes, allow_winograd: bool
) -> jax.Array:
    if max(window.stride) == 1:
        if (
            allow_winograd
            and groups == 1
            and (tile := _choose_winograd_tile(dy, w.shape[1], window.transpose()))
        ):
            dx = _call_promoted(winograd.convolve, dy, w, window.transpose(), tile, True)
            return clear_zero_windows(dx, dy, window.transpose())
        return convolve(dy, xla.flip_weights(w, groups), window.transpose(), groups, allow_winograd)
    term_count = math.prod(-(-e // s) for e, s in zip(window.extent, window.stride, strict=True))
    if groups == w.shape[0] and w.shape[1] == 1 and term_count <= MAX_UNROLLED_TERMS:
        return _call_promoted(depthwise.compute_input_gradient, dy, w, window, size)
    group_function = functools.partial(subpixel.compute_input_gradient, window=window, size=size)
    fallback = functools.partial(xla.compute_input_gradient, window=window, size=size)
    return _map_groups(group_function, fallback, dy, w, groups, allow_winograd)


@functools.partial(jax.jit, static_argnames=("window", "groups", "allow_winograd"), inline=True)
def compute_weight_gradient(
    x: jax.Array, dy: jax.Array, window: Window, groups: int, allow_winograd: bool
) -> jax.Array:
    if groups == x.shape[-1] == dy.shape[-1] and x.ndim == 4:
        return _call_promoted(depthwise.compute_weight_gradient, x, dy, window)

    group_function = functools.partial(
        _compute_ungrouped_weight_gradient, window=window, allow_winograd=allow_winograd
    )
    merge_factor = grouped.choose_merge_factor(groups, x.shape[-1], dy.shape[-1])
    return grouped.extract_diagonal_blocks(
        grouped.map_over_groups(group_function, groups // merge_factor, (x, dy), (-1, -1, 0)),
        groups,
        merge_factor,
    )


def _compute_ungrouped_weight_gradient(
    x: jax.Array, dy: jax.Array, window: Window, allow_winograd: bool
) -> jax.Array:
    if allow_winograd and (phase_window := _choose_phase_window(x, dy.shape[-1], window)):
        x, dy = (
            materialize_array(dilated.space_to_batch(a, window.dilation))
            for a in (add_control_dependency(x, dy), dy)
        )
        return _compute_ungrouped_weight_gradient(x, dy, phase_window, True)
    is_unit_stride = max(window.stride) == 1
    if (
        allow_winograd
        and is_unit_stride
        and (tile := _choose_winograd_tile(dy, x.shape[-1], window.transpose()))
    ):
        return _call_promoted(winograd.compute_weight_gradient, x, dy, window, tile)
    if math.prod(window.kernel) == 1:
        return im2col.compute_pointwise_weight_gradient(x, dy, window)
    if x.ndim == 4 and x.shape[-1] <= im2col.FEW_CHANNEL_THRESHOLD:
        return _call_promoted(im2col.compute_few_channel_weight_gradient, x, dy, window)
    return _call_promoted(im2col.compute_weight_gradient, x, dy, window)


def compute_xla_weight_gradient(
    x: jax.Array, dy: jax.Array, window: Window, groups: int
) -> jax.Array:
    """Call XLA's weight gradient once per group, so that NaN does not spread between groups.

    On a CPU, XLA's grouped operator multiplies the other groups by 0.
    """
    kernel = functools.partial(xla.compute_weight_gradient, window=window, groups=1)
    return grouped.map_over_groups(kernel, groups, (x, dy), (-1, -1, 0))
