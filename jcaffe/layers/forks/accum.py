"""Accum, from FlowNet: Interp to one size, then Concat."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.layers.forks import interp
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config


@config("accum_param")
class AccumParameter:
    top_height: UInt = 0
    top_width: UInt = 0
    size_divisible_by: UInt = 0
    have_reference: bool = False


def create_interp_config(
    cfg: AccumParameter, sizes: Sequence[Sequence[Any]], maximum: Callable[..., Any] = max
) -> interp.InterpParameter:
    """Return the Interp config for bottoms with the heights and widths in ``sizes``."""
    if cfg.have_reference:
        return interp.InterpParameter(height=sizes[-1][0], width=sizes[-1][1])
    h, w = (maximum(0, *extents) for extents in zip(*sizes, strict=True))
    requested: list[Any] = [cfg.top_height, cfg.top_width]
    if step := cfg.size_divisible_by:
        requested = [(extent + (step - 1)) // step * step for extent in (h, w)]
    is_larger = (h < requested[0]) & (w < requested[1])
    return interp.InterpParameter(
        height=h + (requested[0] - h) * is_larger, width=w + (requested[1] - w) * is_larger
    )


def prepare_bottoms(cfg: AccumParameter, x: Arrays, channel_axis: int) -> tuple[Any, Arrays]:
    """Return the Interp config, and the bottoms to resize."""
    shapes, count = (
        [get_image_shape(bottom, channel_axis) for bottom in x],
        len(x) - cfg.have_reference,
    )
    if not count:
        raise ValueError("have_reference needs at least 2 bottoms")
    if any(shape[0] != shapes[0][0] for shape in shapes[:count]):
        raise ValueError("the bottoms must have the same batch size")
    return create_interp_config(cfg, [shape[2:] for shape in shapes]), x[:count]


@layer("Accum", config=AccumParameter, bottoms=(1, None))
def accum(cfg: AccumParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """Resizes each bottom as Interp does, and concatenates them along the channels.

    With ``have_reference``, the last bottom only sets the size. Otherwise the size is the maximum
    height and width. It increases to the next multiples of ``size_divisible_by``, or to
    ``top_height`` and ``top_width``, but only if both dimensions increase.
    """
    interp_cfg, bottoms = prepare_bottoms(cfg, x, channel_axis)
    resized = [
        interp.interp(interp_cfg, {}, (bottom,), channel_axis=channel_axis) for bottom in bottoms
    ]
    return jnp.concatenate(resized, channel_axis)


@accum.def_backward
def backward(
    cfg: AccumParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    interp_cfg, bottoms = prepare_bottoms(cfg, x, channel_axis)
    ends = np.cumsum([bottom.shape[channel_axis] for bottom in bottoms])
    dx = [
        interp.backward(interp_cfg, {}, (bottom,), y, dy_slice, channel_axis=channel_axis)[1][0]
        for bottom, dy_slice in zip(bottoms, jnp.split(dy, ends[:-1], channel_axis), strict=True)
    ]
    return {}, (*dx, None)[: len(x)]
