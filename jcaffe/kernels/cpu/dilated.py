"""A dilated convolution of stride 1, as an undilated convolution of phase images.

A window reads only pixels whose coordinates are congruent modulo the dilation. Each such phase
becomes one image of a larger batch, to which Winograd's algorithm applies.
"""

import jax

from jcaffe.kernels.window import Sizes, Window, get_spatial_shape, pad_spatial_axes


def get_phase_window(window: Window) -> Window | None:
    """Return the window for the phase images, or None if ``window`` cannot be split by phase."""
    axes = list(zip(window.pad, window.dilation, strict=True))
    if len(axes) != 2 or max(window.dilation) == 1 or max(window.stride) > 1:
        return None
    if any(low % d or high % d for (low, high), d in axes):
        return None
    return window._replace(pad=tuple((a // d, b // d) for (a, b), d in axes), dilation=(1, 1))


def space_to_batch(x: jax.Array, dilation: Sizes) -> jax.Array:
    """Zero-pad (N, H, W, C) and move its phases to the batch: (N * dh * dw, H / dh, W / dw, C)."""
    x = pad_spatial_axes(
        x, tuple((0, -size % d) for size, d in zip(get_spatial_shape(x), dilation, strict=True))
    )
    (n, h, w, c), (dilation_h, dilation_w) = x.shape, dilation
    x = x.reshape(n, h // dilation_h, dilation_h, w // dilation_w, dilation_w, c).transpose(
        0, 2, 4, 1, 3, 5
    )
    return jax.lax.collapse(x, 0, 3)


def batch_to_space(y: jax.Array, dilation: Sizes, size: Sizes) -> jax.Array:
    """Invert `space_to_batch`, and crop the result to the spatial shape ``size``."""
    (_, h, w, c), (dilation_h, dilation_w) = y.shape, dilation
    y = y.reshape(-1, dilation_h, dilation_w, h, w, c).transpose(0, 3, 1, 4, 2, 5)
    return y.reshape(-1, h * dilation_h, w * dilation_w, c)[:, : size[0], : size[1]]
