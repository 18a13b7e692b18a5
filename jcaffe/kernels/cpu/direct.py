"""XLA's convolution, in the one form that its fast CPU library accepts.

That form is two-dimensional, with weights as (H, W, C, O) and no groups.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jcaffe.kernels.cpu.scheduling import add_control_dependency, materialize_array
from jcaffe.kernels.window import Window, get_spatial_shape, pad_spatial_axes

# With fewer channels, the library's innermost loop is too short to be efficient.
MIN_EFFICIENT_CHANNELS = 16


def convolve(x: jax.Array, w: jax.Array, window: Window, preserve_ties: bool) -> jax.Array:
    """Convolve (N, H, W, C) with (O, C, kh, kw).

    With ``preserve_ties``, equal windows produce exactly equal outputs.
    """
    # For a single vector of outputs, the library's order of addition depends on the pixel.
    min_output_channels = 32 if preserve_ties else 16
    w, o = add_control_dependency(w, x).transpose(2, 3, 1, 0), w.shape[0]
    if max(x.shape[-1], o) > MIN_EFFICIENT_CHANNELS or window.stride[1] * window.dilation[1] > 1:
        return _convolve_hwio(x, w, window, min_output_channels)
    # With so few output channels, SIMD lanes would be idle, so compute adjacent pixels together.
    rows, columns = window.compute_output_size(get_spatial_shape(x))
    pixel_count = min(2 * MIN_EFFICIENT_CHANNELS // o, 4)
    shifted = (
        jnp.pad(w, ((0, 0), (j, pixel_count - 1 - j), (0, 0), (0, 0))) for j in range(pixel_count)
    )
    w = jnp.concatenate(list(shifted), axis=-1)
    merged_window = window._replace(kernel=w.shape[:2], stride=(window.stride[0], pixel_count))
    y = _convolve_hwio(
        x,
        w,
        merged_window.fit_padding(get_spatial_shape(x), (rows, -(-columns // pixel_count))),
        min_output_channels,
    )
    return y.reshape(x.shape[0], rows, -1, o)[:, :, :columns]


def _convolve_hwio(
    x: jax.Array, w: jax.Array, window: Window, min_output_channels: int
) -> jax.Array:
    stride, pad = window.stride, window.pad
    rows, columns = window.compute_output_size(get_spatial_shape(x))
    has_few_channels = x.shape[-1] < MIN_EFFICIENT_CHANNELS and window.dilation[1] == 1
    if has_few_channels and pad == ((0, 0), (0, 0)):
        # XLA transposes an image with few channels several times faster if it also pads it.
        pad = ((0, 1), (0, 0))
    if has_few_channels or rows > x.shape[1] or columns > x.shape[2] or min(map(min, pad)) < 0:
        x, pad = materialize_array(pad_spatial_axes(x, pad)), ((0, 0), (0, 0))
    if has_few_channels:
        # A row of a window is kw * C contiguous values, so read each image row as one channel.
        stride = (stride[0], stride[1] * x.shape[-1])
        x, w = x.reshape(*x.shape[:2], -1, 1), w.reshape(w.shape[0], -1, 1, w.shape[-1])
    output_channels = w.shape[-1]
    # Pad the output channels to a multiple of the SIMD width.
    padding = max(-output_channels % 16, min_output_channels - output_channels)
    w = jnp.pad(w, ((0, 0), (0, 0), (0, 0), (0, padding)))
    layout = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, w, stride, pad, None, window.dilation, layout)
    return y[:, :rows, :, :output_channels]
