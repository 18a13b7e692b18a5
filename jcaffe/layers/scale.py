"""Scale and Bias: multiply by, or add, an operand that spans some of a blob's axes.

The operand is learned, or it is the second bottom.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.fillers import fill
from jcaffe.layers.axes import canonicalize_axis, get_physical_axis
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import FillerParameter, config, field


@config("scale_param", 142)
class ScaleParameter:
    axis: int = field(1, number=1)
    num_axes: int = field(1, number=2)
    filler: FillerParameter | None = field(None, number=3)
    bias_term: bool = field(False, number=4)
    bias_filler: FillerParameter | None = field(None, number=5)


@config("bias_param", 141)
class BiasParameter:
    axis: int = field(1, number=1)
    num_axes: int = field(1, number=2)
    filler: FillerParameter | None = field(None, number=3)


def get_operand_axes(cfg: ScaleParameter | BiasParameter, xs: Arrays) -> range:
    """The axes of the first bottom that the operand spans, in Caffe's layout."""
    rank, axis_count = xs[0].ndim, xs[1].ndim if len(xs) == 2 else cfg.num_axes
    if axis_count < -1:
        raise ValueError(f"num_axes must be -1 or more, not {axis_count}")
    if axis_count == 0:
        return range(0)
    first = canonicalize_axis(cfg.axis, rank)
    if first + axis_count > rank:
        raise ValueError(
            f"{axis_count} axes from axis {cfg.axis} do not fit a blob with {rank} axes"
        )
    return range(first, rank if axis_count == -1 else first + axis_count)


def get_broadcast_axes(cfg: Any, xs: Arrays, operand: jax.Array, channel_axis: int) -> list[int]:
    """The axes of the first bottom that ``operand`` is repeated along."""
    x = xs[0]
    axes = sorted(
        get_physical_axis(axis, x.ndim, channel_axis) for axis in get_operand_axes(cfg, xs)
    )
    if (expected_shape := tuple(x.shape[axis] for axis in axes)) != operand.shape:
        raise ValueError(
            f"from axis {cfg.axis}, the shape must be {expected_shape}, not {operand.shape}"
        )
    return [axis for axis in range(x.ndim) if axis not in axes]


def _get_operand_shape(cfg: Any, xs: Arrays) -> tuple[int, ...]:
    return tuple(xs[0].shape[axis] for axis in get_operand_axes(cfg, xs))


@layer("Scale", config=ScaleParameter, bottoms=(1, 2), params=("scale", "bias"))
def scale(cfg: ScaleParameter, params: Blobs, xs: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """``y = x * scale + bias``, where ``scale`` has the shape of ``x`` from ``axis`` on."""
    factor = xs[1] if len(xs) == 2 else params["scale"]
    broadcast_axes = get_broadcast_axes(cfg, xs, factor, channel_axis)
    y = xs[0] * jnp.expand_dims(factor, broadcast_axes)
    return y + jnp.expand_dims(params["bias"], broadcast_axes) if cfg.bias_term else y


@scale.def_init
def scale_init(cfg: ScaleParameter, key: jax.Array, xs: Arrays) -> Blobs:
    shape, dtype, blobs = _get_operand_shape(cfg, xs), xs[0].dtype, {}
    scale_key, bias_key = jax.random.split(key)
    if len(xs) == 1:
        blobs["scale"] = fill(cfg.filler or FillerParameter(value=1), scale_key, shape, dtype)
    if cfg.bias_term:
        blobs["bias"] = fill(cfg.bias_filler, bias_key, shape, dtype)
    return blobs


@scale.def_backward
def scale_backward(
    cfg: ScaleParameter,
    params: Blobs,
    xs: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, Arrays]:
    factor = xs[1] if len(xs) == 2 else params["scale"]
    broadcast_axes = get_broadcast_axes(cfg, xs, factor, channel_axis)
    dx, dscale = dy * jnp.expand_dims(factor, broadcast_axes), (dy * xs[0]).sum(broadcast_axes)
    return {"scale": dscale, "bias": dy.sum(broadcast_axes)}, (dx, dscale)[: len(xs)]


@layer("Bias", config=BiasParameter, bottoms=(1, 2), params=("bias",))
def bias(cfg: BiasParameter, params: Blobs, xs: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """``y = x + bias``, where ``bias`` has the shape of ``x`` from ``axis`` on."""
    term = xs[1] if len(xs) == 2 else params["bias"]
    return xs[0] + jnp.expand_dims(term, get_broadcast_axes(cfg, xs, term, channel_axis))


@bias.def_init
def bias_init(cfg: BiasParameter, key: jax.Array, xs: Arrays) -> Blobs:
    if len(xs) == 2:
        return {}
    return {"bias": fill(cfg.filler, key, _get_operand_shape(cfg, xs), xs[0].dtype)}


@bias.def_backward
def bias_backward(
    cfg: BiasParameter,
    params: Blobs,
    xs: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, Arrays]:
    term = xs[1] if len(xs) == 2 else params["bias"]
    dbias = dy.sum(get_broadcast_axes(cfg, xs, term, channel_axis))
    return {"bias": dbias}, (dy, dbias)[: len(xs)]


@scale.def_allows_channels_last
@bias.def_allows_channels_last
def _preserves_operand_layout(cfg: Any, xs: Arrays) -> bool:
    axes = get_operand_axes(cfg, xs)
    if len(axes) == 4:  # A second bottom is transposed like the first, but a parameter is not.
        return len(xs) == 2 and not getattr(cfg, "bias_term", False)
    return 1 not in axes or 2 not in axes


@scale.def_mixed_axes
@bias.def_mixed_axes
def get_mixed_axes(cfg: Any, xs: Arrays) -> range | None:
    axes = get_operand_axes(cfg, xs)
    if len(xs) == 1:
        return axes
    # A second bottom can be split with the first only if it starts at the batch axis.
    return range(0) if 0 in axes and not getattr(cfg, "bias_term", False) else None
