"""Concat and Slice, each of which is the other's backward."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.layers.axes import get_physical_axis
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config, field


@config("concat_param", 104)
class ConcatParameter:
    axis: int | None = field(None, number=2, proto_default=1)
    concat_dim: UInt | None = field(None, number=1, proto_default=1)


@config("slice_param", 126)
class SliceParameter:
    axis: int | None = field(None, number=3, proto_default=1)
    slice_point: tuple[UInt, ...] = field((), number=2)
    slice_dim: UInt | None = field(None, number=1, proto_default=1)


def resolve_axis(cfg: ConcatParameter | SliceParameter, ndim: int, channel_axis: int = 1) -> int:
    """The axis to concatenate or split along. Legacy files set ``concat_dim`` or ``slice_dim``."""
    legacy_name = "concat_dim" if isinstance(cfg, ConcatParameter) else "slice_dim"
    legacy_axis = getattr(cfg, legacy_name)
    if legacy_axis is None:
        return get_physical_axis(1 if cfg.axis is None else cfg.axis, ndim, channel_axis)
    if cfg.axis is not None:
        raise ValueError(f"specify either axis or {legacy_name}, not both")
    return get_physical_axis(legacy_axis, ndim, channel_axis, legacy_name)


def split_by_sizes(x: jax.Array, sizes: Sequence[int], axis: int) -> Arrays:
    """Split ``x`` along ``axis`` into consecutive slices of ``sizes``."""
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(jax.lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in edges)


@layer("Concat", config=ConcatParameter, bottoms=(1, None))
def concat(cfg: ConcatParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """Concatenates the bottoms along ``axis``. Their other axes must be equal."""
    axis = resolve_axis(cfg, x[0].ndim, channel_axis)
    other_dims = [(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in x]
    for i, part in enumerate(x):
        if other_dims[i] != other_dims[0]:
            raise ValueError(
                f"the bottoms may differ only on axis {axis}, but bottom 0 is {x[0].shape} "
                f"and bottom {i} is {part.shape}"
            )
    return jnp.concatenate(x, axis)


@concat.def_backward
def concat_backward(
    cfg: ConcatParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, Arrays]:
    axis = resolve_axis(cfg, y.ndim, channel_axis)
    return {}, split_by_sizes(dy, [part.shape[axis] for part in x], axis)


@layer("Slice", config=SliceParameter, tops=(1, None))
def slice_layer(
    cfg: SliceParameter, params: Blobs, x: jax.Array, *, num_tops: int, channel_axis: int = 1
) -> Arrays:
    """Splits the bottom along ``axis`` at each ``slice_point``, or else into equal parts."""
    axis = resolve_axis(cfg, x.ndim, channel_axis)
    size, points = x.shape[axis], cfg.slice_point
    if not points:
        if size % num_tops != 0:
            raise ValueError(
                f"axis {axis} of {x.shape} does not divide into {num_tops} tops: "
                "specify slice_point"
            )
        return split_by_sizes(x, [size // num_tops] * num_tops, axis)
    if len(points) != num_tops - 1:
        raise ValueError(
            f"slice_point is given {len(points)} times, but {num_tops} tops need {num_tops - 1}"
        )
    sizes = [stop - start for start, stop in itertools.pairwise((0, *points, size))]
    if min(sizes[:-1]) < 1 or sizes[-1] < 0:
        raise ValueError(
            f"slice_point must increase from above 0 to at most {size}, the size of axis {axis}, "
            f"but is {list(points)}"
        )
    return split_by_sizes(x, sizes, axis)


@slice_layer.def_backward
def slice_backward(
    cfg: SliceParameter,
    params: Blobs,
    x: jax.Array,
    y: Arrays,
    dy: Arrays,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    return {}, jnp.concatenate(dy, resolve_axis(cfg, x.ndim, channel_axis))


@concat.def_mixed_axes
def get_concat_axes(cfg: ConcatParameter, x: Arrays) -> tuple[int]:
    return (resolve_axis(cfg, x[0].ndim),)


@slice_layer.def_mixed_axes
def get_slice_axes(cfg: SliceParameter, x: jax.Array) -> tuple[int]:
    return (resolve_axis(cfg, x.ndim),)


@concat.def_numpy_forward
def concatenate_in_numpy(cfg: ConcatParameter, params: Blobs, x: Arrays) -> np.ndarray:
    return np.concatenate(x, resolve_axis(cfg, x[0].ndim))
