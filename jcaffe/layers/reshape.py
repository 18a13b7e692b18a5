"""Reshape and Flatten: the same values in the same order, in another shape."""

import math
from typing import Any

import jax

from jcaffe.layers.axes import canonicalize_axis, get_trailing_axes
from jcaffe.registry import Blobs, layer
from jcaffe.schema import BlobShape, config, field


@config("reshape_param", 133)
class ReshapeParameter:
    shape: BlobShape | None = field(None, number=1)
    axis: int = field(0, number=2)
    num_axes: int = field(-1, number=3)


def get_replaced_axes(cfg: ReshapeParameter, ndim: int) -> tuple[int, int]:
    """The first axis that ``shape`` replaces, and the one after the last."""
    start = cfg.axis if cfg.axis >= 0 else ndim + cfg.axis + 1
    if not 0 <= start <= ndim:
        raise ValueError(f"axis {cfg.axis} is out of range for a blob with {ndim} axes")
    if not -1 <= cfg.num_axes <= ndim - start:
        raise ValueError(f"num_axes must be from -1 to {ndim - start}, not {cfg.num_axes}")
    return start, ndim if cfg.num_axes == -1 else start + cfg.num_axes


@layer("Reshape", config=ReshapeParameter, reshapes=True)
def reshape(cfg: ReshapeParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """Replaces ``num_axes`` axes, from ``axis`` on, with ``shape``.

    A ``dim`` of 0 copies the bottom's size at that index, and one ``dim`` of -1 is inferred.
    ``num_axes: -1`` replaces all remaining axes, and ``axis: -1`` inserts after the last axis.
    """
    start, stop = get_replaced_axes(cfg, x.ndim)
    dims = cfg.shape.dim if cfg.shape else ()
    if dims.count(-1) > 1 or min(dims, default=0) < -1:
        raise ValueError(f"shape may have one dim of -1 and no other below 0, but is {list(dims)}")
    if 0 in dims[x.ndim - start :]:
        raise ValueError(f"shape {list(dims)} has a 0 where the bottom {x.shape} has no axis")
    new_dims = [x.shape[start + i] if dim == 0 else dim for i, dim in enumerate(dims)]
    shape = [*x.shape[:start], *new_dims, *x.shape[stop:]]
    if -1 in dims and (known_size := -math.prod(shape)) != 0 and x.size % known_size == 0:
        shape[start + dims.index(-1)] = x.size // known_size
    if -1 in shape or math.prod(shape) != x.size:
        raise ValueError(f"shape {tuple(shape)} cannot hold the {x.size} values of {x.shape}")
    return x.reshape(shape)


@config("flatten_param", 135)
class FlattenParameter:
    axis: int = field(1, number=1)
    end_axis: int = field(-1, number=2)


@layer("Flatten", config=FlattenParameter, mixed_axes=get_trailing_axes, reshapes=True)
def flatten(cfg: FlattenParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """Merges the axes from ``axis`` to ``end_axis``, both included, into one."""
    start = canonicalize_axis(cfg.axis, x.ndim)
    stop = canonicalize_axis(cfg.end_axis, x.ndim, "end_axis") + 1
    if stop < start:
        raise ValueError(f"end_axis {cfg.end_axis} lies before axis {cfg.axis} in {x.shape}")
    return x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])


@reshape.def_backward
@flatten.def_backward
def backward(
    cfg: Any, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, dy.reshape(x.shape)


@reshape.def_mixed_axes
def get_mixed_axes(cfg: ReshapeParameter, x: jax.Array) -> range:
    start, stop = get_replaced_axes(cfg, x.ndim)
    keeps_batch = start == 0 < stop and cfg.shape and cfg.shape.dim[:1] in ((0,), (-1,))
    return range(min(1, x.ndim) if keeps_batch or start else 0, x.ndim)


reshape.def_numpy_forward(reshape.forward)
flatten.def_numpy_forward(flatten.forward)
