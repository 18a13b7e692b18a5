"""Convolution and its two gradients, each as one call of XLA's convolution.

On a GPU or TPU these run on cuDNN or the matrix units.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jcaffe.kernels.window import Sizes, Window, get_spatial_shape


def _get_dimension_specs(x: jax.Array) -> tuple[Sizes, Sizes, Sizes]:
    """Return XLA's dimension specs for (N, *spatial, C), (C, *spatial, N) and (O, C, *kernel)."""
    last = x.ndim - 1
    return (0, last, *range(1, last)), (last, 0, *range(1, last)), tuple(range(x.ndim))


def convolve(x: jax.Array, w: jax.Array, window: Window, groups: int) -> jax.Array:
    """``y[n, p, o] = sum(x[n, p * stride + q * dilation - low, c] * w[o, c, q])`` over c and q."""
    data_spec, _, weight_spec = _get_dimension_specs(x)
    return lax.conv_general_dilated(
        x,
        w,
        window.stride,
        window.pad,
        rhs_dilation=window.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(data_spec, weight_spec, data_spec),
        feature_group_count=groups,
    )


def flip_weights(w: jax.Array, groups: int = 1) -> jax.Array:
    """Reverse the kernel of ``w``, and swap its input and output channels within each group."""
    if groups == math.prod(w.shape[2:]) == 1:  # XLA folds this form into a matrix product.
        return w.reshape(w.shape[:2]).T.reshape(w.shape[1], w.shape[0], *w.shape[2:])
    w = jnp.flip(w, tuple(range(2, w.ndim)))
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2)
    return w.reshape(-1, *w.shape[2:])


def compute_input_gradient(
    dy: jax.Array, w: jax.Array, window: Window, groups: int, size: Sizes
) -> jax.Array:
    """Dilate ``dy`` by the stride, and convolve it with the flipped weights."""
    data_spec, _, weight_spec = _get_dimension_specs(dy)
    transposed = window.fit_padding(size, get_spatial_shape(dy)).transpose()
    if groups == 1:  # XLA calls cuDNN's data gradient only if the operand is the reversal itself.
        w, weight_spec = jnp.flip(w, weight_spec[2:]), (1, 0, *weight_spec[2:])
    return lax.conv_general_dilated(
        dy,
        w if groups == 1 else flip_weights(w, groups),
        transposed.stride,
        transposed.pad,
        lhs_dilation=window.stride,
        rhs_dilation=window.dilation,
        dimension_numbers=lax.ConvDimensionNumbers(data_spec, weight_spec, data_spec),
        feature_group_count=groups,
    )


def compute_weight_gradient(x: jax.Array, dy: jax.Array, window: Window, groups: int) -> jax.Array:
    """Convolve ``x`` with ``dy`` as the kernel, contracting over the batch axis."""
    _, transposed_spec, weight_spec = _get_dimension_specs(x)
    return lax.conv_general_dilated(
        x,
        dy,
        window.dilation,
        window.fit_padding(get_spatial_shape(x), get_spatial_shape(dy)).pad,
        rhs_dilation=window.stride,
        dimension_numbers=lax.ConvDimensionNumbers(
            transposed_spec, transposed_spec, (1, 0, *weight_spec[2:])
        ),
        batch_group_count=groups,
    )
