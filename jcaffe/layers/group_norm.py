"""GroupNorm: normalizes groups of each item's channels."""

import dataclasses

import jax
import numpy as np

from jcaffe.layers.axes import get_item_axes, get_physical_axis
from jcaffe.layers.standardization import (
    Grouping,
    compute_normalization_vjp,
    init_scale_and_bias,
    normalize_groups,
)
from jcaffe.registry import Blobs, layer
from jcaffe.schema import FillerParameter, UInt, config


@config("group_norm_param")
class GroupNormParameter:
    num_groups: UInt | None = None
    axis: int = 1
    eps: float = 1e-5
    scale_term: bool = True
    bias_term: bool = True
    scale_filler: FillerParameter | None = None
    bias_filler: FillerParameter | None = None
    group: UInt | None = None  # From a fork whose layer has both blobs.
    group_num: UInt | None = None  # This and the next are from forks whose layers have no blobs.
    group_ratio: UInt | None = None


def get_grouping(cfg: GroupNormParameter, x: jax.Array, channel_axis: int = 1) -> Grouping:
    """The view of ``x`` in which the channel axis is split into (groups, channels per group)."""
    axis = get_physical_axis(cfg.axis, x.ndim, channel_axis)
    if axis == 0:
        raise ValueError(f"axis {cfg.axis} is the batch axis of the bottom {x.shape}")
    if not cfg.num_groups or x.shape[axis] % cfg.num_groups:
        raise ValueError(
            f"num_groups must divide the {x.shape[axis]} channels on axis {cfg.axis}, but is "
            f"{cfg.num_groups}"
        )
    shape = (*x.shape[:axis], cfg.num_groups, x.shape[axis] // cfg.num_groups, *x.shape[axis + 1 :])
    return Grouping(shape, tuple(i for i in range(1, len(shape)) if i != axis), (axis, axis + 1))


@layer(
    "GroupNorm",
    config=GroupNormParameter,
    params=("scale", "bias"),
    mixed_axes=get_item_axes,
    preserves_positions=True,
)
def group_norm(
    cfg: GroupNormParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """``y = scale * (x - mean) / sqrt(variance + eps) + bias``, for each group of each item.

    The C channels on ``axis`` form ``num_groups`` consecutive groups, and the statistics are taken
    over all positions of a group. ``scale`` and ``bias`` are (C,), and start at 1 and 0.
    Forks' names for ``num_groups`` are accepted: ``group``, and ``group_num`` or ``group_ratio``,
    with which the layer has no blobs, as in those forks.
    """
    return normalize_groups(get_grouping(cfg, x, channel_axis), cfg.eps, params, x)


@group_norm.def_setup
def setup(cfg: GroupNormParameter, x: jax.Array) -> GroupNormParameter:
    counts = [
        count
        for count in (cfg.num_groups, cfg.group, cfg.group_num, cfg.group_ratio)
        if count is not None
    ]
    if len(counts) != 1:  # There is no default, since the field also identifies the fork.
        raise ValueError(
            "needs num_groups, or else one of the forks' fields group, group_num and group_ratio, "
            f"but {len(counts)} of these are set"
        )
    if cfg.group_num or cfg.group_ratio:
        if cfg.scale_filler or cfg.bias_filler:
            raise ValueError(
                "with group_num or group_ratio there is no blob to fill; use num_groups"
            )
        cfg = dataclasses.replace(cfg, scale_term=False, bias_term=False)
    return dataclasses.replace(cfg, num_groups=counts[0])


@group_norm.def_init
def init(cfg: GroupNormParameter, key: jax.Array, x: jax.Array) -> Blobs:
    shape = (x.shape[get_physical_axis(cfg.axis, x.ndim, 1)],)
    return init_scale_and_bias(cfg, key, shape, x.dtype)


@group_norm.def_load
def load_blob(name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return stored.reshape(shape) if stored.shape == (1, *shape, 1, 1) else stored


@group_norm.def_backward
def backward(
    cfg: GroupNormParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    return compute_normalization_vjp(get_grouping(cfg, x, channel_axis), cfg.eps, params, x, dy)
