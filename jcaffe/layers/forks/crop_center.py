"""CropCenter, from waifu2x."""

import jax
import jax.numpy as jnp

from jcaffe.layers.axes import get_item_axes, get_physical_axis
from jcaffe.registry import Blobs, layer
from jcaffe.schema import UInt, config


@config("crop_center_param")
class CropCenterParameter:
    crop_size: tuple[UInt, ...] = ()


def get_margins(cfg: CropCenterParameter, x: jax.Array, channel_axis: int) -> list[int]:
    """``crop_size`` in the order in which the axes are stored."""
    if len(cfg.crop_size) != x.ndim:
        raise ValueError(f"crop_size is given {len(cfg.crop_size)} times, for {x.ndim} axes")
    stored = [0] * x.ndim
    for axis, margin in enumerate(cfg.crop_size):
        i = get_physical_axis(axis, x.ndim, channel_axis)
        if margin and 2 * margin >= x.shape[i]:
            raise ValueError(f"crop_size {margin} leaves axis {axis} empty")
        stored[i] = margin
    return stored


@layer("CropCenter", config=CropCenterParameter, mixed_axes=get_item_axes)
def crop_center(
    cfg: CropCenterParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """Removes ``crop_size[i]`` elements from both ends of each axis ``i``."""
    return x[tuple(slice(margin, -margin or None) for margin in get_margins(cfg, x, channel_axis))]


@crop_center.def_backward
def backward(
    cfg: CropCenterParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    return {}, jnp.pad(dy, [(margin, margin) for margin in get_margins(cfg, x, channel_axis)])
