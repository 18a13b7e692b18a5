"""Interp, from DeepLab and PSPNet: bilinear resizing with the corners aligned."""

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.layers.axes import get_item_axes
from jcaffe.layers.forks.images import get_image_shape, get_spatial_axes
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import config


@config("interp_param")
class InterpParameter:
    height: int | None = None
    width: int | None = None
    zoom_factor: int | None = None
    shrink_factor: int | None = None
    pad_beg: int = 0
    pad_end: int = 0
    use_blob_size: bool = False


def compute_sizes(cfg: InterpParameter, x: Arrays, channel_axis: int = 1) -> list[tuple[int, int]]:
    """Return (input size, output size) for the height and for the width."""
    if cfg.pad_beg > 0 or cfg.pad_end > 0:
        raise ValueError("pad_beg and pad_end can only crop: they must be 0 or negative")
    input_sizes = [
        size + cfg.pad_beg + cfg.pad_end for size in get_image_shape(x[0], channel_axis)[2:]
    ]
    factors = [factor for factor in (cfg.shrink_factor, cfg.zoom_factor) if factor is not None]
    if min(factors, default=1) < 1:
        raise ValueError("zoom_factor and shrink_factor must be positive")
    if cfg.use_blob_size:
        if len(x) != 2:
            raise ValueError("use_blob_size needs a second bottom, whose size it takes")
        output_sizes = list(get_image_shape(x[1], channel_axis)[2:])
    elif len(factors) != 1 and cfg.height is not None and cfg.width is not None:
        output_sizes = [cfg.height, cfg.width]
    elif factors:
        output_sizes = [
            (n - 1) // (cfg.shrink_factor or 1) * (cfg.zoom_factor or 1) + 1 for n in input_sizes
        ]
    elif len(x) == 2:
        output_sizes = list(get_image_shape(x[1], channel_axis)[2:])
    else:
        raise ValueError("set zoom_factor, shrink_factor, height and width, or a second bottom")
    if min(*input_sizes, *output_sizes) < 1:
        raise ValueError(
            f"sizes must be positive: {tuple(input_sizes)} becomes {tuple(output_sizes)}"
        )
    return list(zip(input_sizes, output_sizes, strict=True))


def compute_neighbours(
    input_size: int, output_size: int, start: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return each output's preceding and following input index, and the weight of the latter."""
    position = jnp.arange(output_size, dtype=jnp.float32) * np.float32(
        (input_size - 1) / max(output_size - 1, 1)
    )
    before = jnp.minimum(jnp.floor(position), input_size - 1)
    first = before.astype(jnp.int32)
    return start + first, start + jnp.minimum(first + 1, input_size - 1), position - before


@layer("Interp", config=InterpParameter, bottoms=(1, 2), labels=(1,), mixed_axes=get_item_axes)
def interp(cfg: InterpParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """Resizes height and width bilinearly, with the corner pixels aligned.

    A dimension of ``n`` becomes ``(n - 1) // shrink_factor * zoom_factor + 1``. With no factor, the
    size is ``height`` and ``width``, or else that of a second bottom. ``use_blob_size`` selects the
    second bottom's size, and overrides the other fields.
    """
    y = promote_to_float32(x[0])
    for axis, size in zip(
        get_spatial_axes(channel_axis), compute_sizes(cfg, x, channel_axis), strict=True
    ):
        first, second, weight = compute_neighbours(*size, -cfg.pad_beg)
        weight = weight.astype(y.dtype).reshape(-1, *[1] * (3 - axis))
        a, b = (y.take(pixels, axis, mode="clip") for pixels in (first, second))
        y = (1 - weight) * a + weight * b
    return y.astype(x[0].dtype)


@interp.def_backward
def backward(
    cfg: InterpParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    dx = promote_to_float32(dy)
    for axis, size in zip(
        get_spatial_axes(channel_axis), compute_sizes(cfg, x, channel_axis), strict=True
    ):
        first, second, weight = compute_neighbours(*size, -cfg.pad_beg)
        pixels, weight = jnp.arange(x[0].shape[axis])[:, None], weight.astype(dx.dtype)
        weights = (pixels == first) * (1 - weight) + (pixels == second) * weight
        dx = jnp.moveaxis(jnp.tensordot(dx, weights, (axis, 1)), -1, axis)
    return {}, (dx, None)[: len(x)]
