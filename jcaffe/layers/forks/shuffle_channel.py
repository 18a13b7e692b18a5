"""ShuffleChannel, from ShuffleNet."""

import jax
import numpy as np

from jcaffe.layers.axes import canonicalize_axis, get_channel_axes
from jcaffe.registry import Blobs, layer
from jcaffe.schema import UInt, config


@config("shuffle_channel_param")
class ShuffleChannelParameter:
    group: UInt = 1


def interleave_channels(x: jax.Array, groups: int, channel_axis: int) -> jax.Array:
    axis = canonicalize_axis(channel_axis, x.ndim, "the channel axis")
    if groups < 1 or x.shape[axis] % groups:
        raise ValueError(f"group {groups} must divide {x.shape[axis]} channels")
    if axis < x.ndim - 1:  # XLA copies whole planes faster in a gather than in a transpose.
        return x.take(np.arange(x.shape[axis]).reshape(groups, -1).T.ravel(), axis, mode="clip")
    split = x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups)
    return split.swapaxes(axis, axis + 1).reshape(x.shape)


@layer("ShuffleChannel", config=ShuffleChannelParameter, mixed_axes=get_channel_axes)
def shuffle_channel(
    cfg: ShuffleChannelParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """Interleaves the channels: the first of every group, then the second of each, and so on."""
    return interleave_channels(x, cfg.group, channel_axis)


@shuffle_channel.def_backward
def backward(
    cfg: ShuffleChannelParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    return {}, interleave_channels(dy, x.shape[channel_axis] // cfg.group, channel_axis)
