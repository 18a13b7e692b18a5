"""Axpy, from SENet."""

import jax

from jcaffe.layers.axes import get_item_axes
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, layer


def get_gate_shape(x: Arrays, channel_axis: int) -> tuple[int, ...]:
    """The shape in which ``a`` broadcasts over the positions of ``x``."""
    a, values, added = x
    if values.ndim < 2 or values.shape != added.shape:
        raise ValueError("the second and third bottoms must have the same shape, (N, C, ...)")
    kept = (0, channel_axis % values.ndim)
    shape = tuple(size if axis in kept else 1 for axis, size in enumerate(values.shape))
    if a.shape not in (shape, (values.shape[0], values.shape[channel_axis])):
        raise ValueError("the first bottom must hold one factor for each item and channel")
    return shape


@layer("Axpy", bottoms=3, mixed_axes=get_item_axes)
def axpy(cfg: None, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """``a * x + y`` for the bottoms ``a``, ``x`` and ``y``, with ``a`` (N, C) or (N, C, 1, 1)."""
    return x[0].reshape(get_gate_shape(x, channel_axis)) * x[1] + x[2]


@axpy.def_backward
def backward(
    cfg: None, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array, *, channel_axis: int = 1
) -> tuple[Blobs, Arrays]:
    positions = [axis for axis in range(1, dy.ndim) if axis != channel_axis % dy.ndim]
    da = promote_to_float32(dy * x[1]).sum(positions).reshape(x[0].shape)
    return {}, (da, x[0].reshape(get_gate_shape(x, channel_axis)) * dy, dy)
