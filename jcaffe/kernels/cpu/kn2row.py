"""Convolution with few output channels, as one matrix product and a sum of shifted slices.

A direct convolution leaves most SIMD lanes idle for such a layer. Here the kernel offsets become
output channels of a 1x1 convolution, and each offset's channels are then shifted and added.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.cpu.scheduling import materialize_array
from jcaffe.kernels.window import Window, pad_spatial_axes, sum_terms

MAX_OUTPUT_CHANNELS = 16
MAX_KERNEL_OFFSETS = 49
# The largest size of the matrix product's result, as a multiple of the input's.
MAX_GROWTH_FACTOR = 1.5


def supports_shapes(w: jax.Array, window: Window) -> bool:
    """Return whether `convolve` is faster than a direct convolution, for (O, C, *kernel)."""
    (o, c), offset_count = w.shape[:2], math.prod(window.kernel)
    return (
        max(window.stride) == 1
        and o <= MAX_OUTPUT_CHANNELS
        and 1 < offset_count <= MAX_KERNEL_OFFSETS
        and offset_count * o <= MAX_GROWTH_FACTOR * c
    )


def convolve(x: jax.Array, w: jax.Array, window: Window) -> jax.Array:
    """Convolve (N, *size, C) with (O, C, *kernel), at stride 1."""
    o, c = w.shape[:2]
    products = materialize_array(x.reshape(-1, c) @ jnp.moveaxis(w, 0, -1).reshape(c, -1))
    products = products.reshape(*x.shape[:-1], -1)

    def shift_products(index: int, offset: tuple[int, ...]) -> jax.Array:
        axes = zip(window.pad, offset, window.dilation, window.extent, strict=True)
        pad = tuple((low - q * d, high - (e - 1 - q * d)) for (low, high), q, d, e in axes)
        return pad_spatial_axes(products[..., index * o : (index + 1) * o], pad)

    return sum_terms(shift_products(*item) for item in enumerate(np.ndindex(window.kernel)))
