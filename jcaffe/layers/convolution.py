"""Convolution, Deconvolution and Im2col. The tuned implementations are in `jcaffe.kernels`.

The axes before ``axis`` are the batch, ``axis`` holds the channels, and the rest are spatial.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.fillers import fill
from jcaffe.kernels.convolution import compute_input_gradient, compute_weight_gradient, convolve
from jcaffe.kernels.window import (
    Sizes,
    Window,
    compute_grid_indices,
    get_spatial_shape,
    pad_spatial_axes,
    sum_terms,
)
from jcaffe.layers.axes import canonicalize_axis, get_trailing_axes
from jcaffe.layers.windows import ConvolutionParameter, check_kernel_fits, make_convolution_window
from jcaffe.registry import Blobs, WindowRule, layer


def get_window_rule(cfg: ConvolutionParameter, size: Sizes) -> WindowRule | None:
    """The ``def_window`` function of Convolution and Im2col, for channels on axis 1."""
    if canonicalize_axis(cfg.axis, len(size) + 2) != 1:
        return None
    return WindowRule(make_convolution_window(cfg, len(size)))


def get_transposed_window_rule(cfg: ConvolutionParameter, size: Sizes) -> WindowRule | None:
    """The ``def_window`` function of Deconvolution."""
    rule = get_window_rule(cfg, size)
    return rule._replace(kind="transposed") if rule else None


DECLARATIONS = {
    "config": ConvolutionParameter,
    "params": ("weight", "bias"),
    "pairwise": True,
    "channels_last": True,
    "mixed_axes": get_trailing_axes,
}


def get_layer_window(cfg: ConvolutionParameter, x: jax.Array) -> Window:
    """The layer's window, given its bottom."""
    return make_convolution_window(cfg, x.ndim - 1 - canonicalize_axis(cfg.axis, x.ndim))


def to_kernel_layout(cfg: ConvolutionParameter, x: jax.Array, channel_axis: int) -> jax.Array:
    """Convert a blob to the kernels' layout, (N, *spatial, C)."""
    if channel_axis == -1:
        return x
    axis = canonicalize_axis(cfg.axis, x.ndim)
    return jnp.moveaxis(x.reshape(math.prod(x.shape[:axis]), *x.shape[axis:]), 1, -1)


def from_kernel_layout(
    cfg: ConvolutionParameter, y: jax.Array, x: jax.Array, channel_axis: int
) -> jax.Array:
    """The inverse of `to_kernel_layout`, with the batch axes of ``x``."""
    if channel_axis == -1:
        return y
    y = jnp.moveaxis(y, -1, 1)
    return y.reshape(*x.shape[: canonicalize_axis(cfg.axis, x.ndim)], *y.shape[1:])


def _check_channels(expected: int, images: jax.Array) -> None:
    if images.shape[-1] != expected:
        raise ValueError(f"weight expects {expected} channels, but gets {images.shape[-1]}")


def _init_blobs(cfg: ConvolutionParameter, key: jax.Array, x: jax.Array, transposed: bool) -> Blobs:
    c, o = x.shape[canonicalize_axis(cfg.axis, x.ndim)], cfg.num_output
    if o < 1:
        raise ValueError("num_output must be given, and positive")
    if c < 1:
        raise ValueError("needs at least one channel")
    if cfg.group < 1 or c % cfg.group or o % cfg.group:
        raise ValueError(f"group {cfg.group} must divide both {c} channels and num_output {o}")
    rows, columns = (c, o) if transposed else (o, c)
    shape = (rows, columns // cfg.group, *get_layer_window(cfg, x).kernel)
    weight_key, bias_key = jax.random.split(key)
    blobs = {
        "weight": fill(
            cfg.weight_filler, weight_key, shape, x.dtype, transposed=transposed, group=cfg.group
        )
    }
    if cfg.bias_term:
        blobs["bias"] = fill(cfg.bias_filler, bias_key, (o,), x.dtype)
    return blobs


def _compute_bias_gradient(dy: jax.Array) -> jax.Array:
    return dy.sum(range(dy.ndim - 1))


@layer("Convolution", **DECLARATIONS, window=get_window_rule)
def convolution(
    cfg: ConvolutionParameter,
    params: Blobs,
    x: jax.Array,
    *,
    channel_axis: int = 1,
    direct_forward: bool = False,
) -> jax.Array:
    """``y[o, p] = sum(weight[o, c, q] * x[c, p * stride + q * dilation - pad]) + bias[o]``.

    ``weight`` is (O, C / group, *kernel), and the sum is over ``q`` and the ``c`` in o's group.
    """
    images, window, weight = (
        to_kernel_layout(cfg, x, channel_axis),
        get_layer_window(cfg, x),
        params["weight"],
    )
    _check_channels(weight.shape[1] * cfg.group, images)
    check_kernel_fits(window, get_spatial_shape(images))
    y = convolve(images, weight, window, cfg.group, allow_winograd=not direct_forward)
    return from_kernel_layout(cfg, y + params["bias"] if cfg.bias_term else y, x, channel_axis)


@convolution.def_init
def convolution_init(cfg: ConvolutionParameter, key: jax.Array, x: jax.Array) -> Blobs:
    return _init_blobs(cfg, key, x, transposed=False)


@convolution.def_backward
def convolution_backward(
    cfg: ConvolutionParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
    direct_backward: bool = False,
) -> tuple[Blobs, jax.Array]:
    images, dy = to_kernel_layout(cfg, x, channel_axis), to_kernel_layout(cfg, dy, channel_axis)
    window, options = get_layer_window(cfg, x), {"allow_winograd": not direct_backward}
    dweight = compute_weight_gradient(images, dy, window, cfg.group, **options)
    dx = compute_input_gradient(
        dy, params["weight"], window, cfg.group, get_spatial_shape(images), **options
    )
    return {"weight": dweight, "bias": _compute_bias_gradient(dy)}, from_kernel_layout(
        cfg, dx, x, channel_axis
    )


@layer("Deconvolution", **DECLARATIONS, window=get_transposed_window_rule)
def deconvolution(
    cfg: ConvolutionParameter,
    params: Blobs,
    x: jax.Array,
    *,
    channel_axis: int = 1,
    direct_forward: bool = False,
) -> jax.Array:
    """``y[o, p * stride + q * dilation - pad] += weight[c, o, q] * x[c, p]``, plus ``bias[o]``.

    This is Convolution with forward and backward exchanged. ``weight`` is (C, O / group, *kernel).
    """
    images, window, weight = (
        to_kernel_layout(cfg, x, channel_axis),
        get_layer_window(cfg, x),
        params["weight"],
    )
    _check_channels(weight.shape[0], images)
    size = window.compute_input_size(get_spatial_shape(images))
    if min(size, default=1) < 1:
        raise ValueError(f"pad is too large: it leaves an output of {size}")
    y = compute_input_gradient(
        images, weight, window, cfg.group, size, allow_winograd=not direct_forward
    )
    return from_kernel_layout(cfg, y + params["bias"] if cfg.bias_term else y, x, channel_axis)


@deconvolution.def_init
def deconvolution_init(cfg: ConvolutionParameter, key: jax.Array, x: jax.Array) -> Blobs:
    return _init_blobs(cfg, key, x, transposed=True)


@deconvolution.def_backward
def deconvolution_backward(
    cfg: ConvolutionParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
    direct_backward: bool = False,
) -> tuple[Blobs, jax.Array]:
    images, dy = to_kernel_layout(cfg, x, channel_axis), to_kernel_layout(cfg, dy, channel_axis)
    window, options = get_layer_window(cfg, x), {"allow_winograd": not direct_backward}
    dweight = compute_weight_gradient(dy, images, window, cfg.group, **options)
    dx = convolve(dy, params["weight"], window, cfg.group, **options)
    return {"weight": dweight, "bias": _compute_bias_gradient(dy)}, from_kernel_layout(
        cfg, dx, x, channel_axis
    )


@convolution.def_allows_channels_last
@deconvolution.def_allows_channels_last
def _has_two_spatial_axes(cfg: ConvolutionParameter, x: jax.Array) -> bool:
    return canonicalize_axis(cfg.axis, x.ndim) == 1


def _compute_gather_indices(cfg: ConvolutionParameter, x: jax.Array) -> tuple[int, np.ndarray]:
    """The channel axis, and the flat input index of each (offset, *output).

    The padding has the out-of-range index ``prod(size)``.
    """
    axis, window = canonicalize_axis(cfg.axis, x.ndim), get_layer_window(cfg, x)
    size = x.shape[axis + 1 :]
    if not size:
        raise ValueError(f"axis {cfg.axis} leaves no spatial axis")
    check_kernel_fits(window, size)
    pixel_count = math.prod(size)
    pixels = np.pad(np.arange(pixel_count).reshape(size), window.pad, constant_values=pixel_count)
    offsets = compute_grid_indices(pixels.shape, window.kernel, window.dilation).ravel()
    corners = compute_grid_indices(pixels.shape, window.compute_output_size(size), window.stride)
    return axis, pixels.ravel()[np.add.outer(offsets, corners)]


@layer("Im2col", config=ConvolutionParameter, mixed_axes=get_trailing_axes, window=get_window_rule)
def im2col(cfg: ConvolutionParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y[c * K + q, p] = x[c, p * stride + q * dilation - pad]``, for the K kernel offsets."""
    axis, indices = _compute_gather_indices(cfg, x)
    planes = jax.lax.collapse(x, axis + 1)
    y = jnp.take(planes, indices, axis=-1, mode="fill", fill_value=0)
    return jax.lax.collapse(y, axis, axis + 2)


@im2col.def_backward
def im2col_backward(
    cfg: ConvolutionParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    axis, indices = _compute_gather_indices(cfg, x)
    window = get_layer_window(cfg, x)
    if max(window.stride) == 1 and len(indices) < 50:  # Faster than a scatter for few offsets.
        planes = dy.reshape(-1, *indices.shape, 1)
        shifts = np.indices(window.kernel).reshape(len(window.kernel), -1).T * window.dilation
        lows = shifts - [low for low, _ in window.pad]
        highs = np.subtract(x.shape[axis + 1 :], indices.shape[1:]) - lows
        pads = np.stack([lows, highs], axis=-1).tolist()
        return {}, sum_terms(
            pad_spatial_axes(planes[:, q], pad) for q, pad in enumerate(pads)
        ).reshape(x.shape)
    dx = jnp.zeros_like(jax.lax.collapse(x, axis + 1))
    dx = dx.at[..., indices].add(dy.reshape(*dx.shape[:-1], *indices.shape), mode="drop")
    return {}, dx.reshape(x.shape)
