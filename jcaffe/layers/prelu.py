"""PReLU: a rectifier that learns its negative slopes."""

import jax
import jax.numpy as jnp

from jcaffe.fillers import fill
from jcaffe.layers.axes import get_channel_axes
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, layer
from jcaffe.schema import FillerParameter, config, field


@config("prelu_param", 131)
class PReLUParameter:
    filler: FillerParameter | None = field(None, number=1)
    channel_shared: bool = field(False, number=2)


def broadcast_slope(slope: jax.Array, x: jax.Array, channel_axis: int) -> jax.Array:
    """The slopes, shaped to broadcast against ``x``."""
    shape = [1] * x.ndim
    shape[channel_axis] = slope.size
    return slope.reshape(shape)


@layer("PReLU", config=PReLUParameter, params=("slope",), mixed_axes=get_channel_axes)
def prelu(cfg: PReLUParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1) -> jax.Array:
    """``y = x`` where ``x > 0``, otherwise ``slope * x``, for ``x`` of shape (N, C, ...).

    ``slope`` is (C,), or () with ``channel_shared``. Without a ``filler`` it starts at 0.25.
    """
    return jnp.where(x > 0, x, broadcast_slope(params["slope"], x, channel_axis) * x)


@prelu.def_init
def init(cfg: PReLUParameter, key: jax.Array, x: jax.Array) -> Blobs:
    if x.ndim < 2:
        raise ValueError(f"the bottom needs a batch and a channel axis, but is {x.shape}")
    shape = () if cfg.channel_shared else (x.shape[1],)
    return {"slope": fill(cfg.filler or FillerParameter(value=0.25), key, shape, x.dtype)}


@prelu.def_backward
def backward(
    cfg: PReLUParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    summed_axes = tuple(axis for axis in range(x.ndim) if axis != channel_axis % x.ndim)
    dslope = promote_to_float32(jnp.where(x > 0, 0, x * dy)).sum(
        axis=None if cfg.channel_shared else summed_axes
    )
    return {"slope": dslope}, jnp.where(
        x > 0, dy, broadcast_slope(params["slope"], x, channel_axis) * dy
    )
