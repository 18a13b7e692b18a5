"""LayerNorm and RMSNorm: normalize the features of each position."""

import dataclasses
from typing import Any

import jax

from jcaffe.layers.axes import canonicalize_axis, get_physical_axis
from jcaffe.layers.standardization import (
    Grouping,
    compute_normalization_vjp,
    init_scale_and_bias,
    normalize_groups,
)
from jcaffe.registry import Blobs, Evidence, layer, name_default_engine
from jcaffe.schema import FillerParameter, config


@config("layer_norm_param")
class LayerNormParameter:
    axis: int = -1
    num_axes: int = -1
    eps: float = 1e-5
    scale_term: bool = True
    bias_term: bool = True
    scale_filler: FillerParameter | None = None
    bias_filler: FillerParameter | None = None


@config("rms_norm_param")
class RMSNormParameter:
    axis: int = -1
    num_axes: int = -1
    eps: float = 1e-6
    scale_term: bool = True
    bias_term: bool = False
    scale_filler: FillerParameter | None = None
    bias_filler: FillerParameter | None = None


Config = LayerNormParameter | RMSNormParameter


def get_normalized_axes(cfg: Config, x: jax.Array) -> range:
    """The axes that ``axis`` and ``num_axes`` select, in Caffe's layout."""
    first = canonicalize_axis(cfg.axis, x.ndim)
    if not (cfg.num_axes == -1 or 1 <= cfg.num_axes <= x.ndim - first):
        raise ValueError(
            f"num_axes must be -1, or from 1 to {x.ndim - first} for axis {cfg.axis} of a blob "
            f"with {x.ndim} axes, not {cfg.num_axes}"
        )
    return range(first, x.ndim if cfg.num_axes == -1 else first + cfg.num_axes)


def get_grouping(cfg: Config, x: jax.Array, channel_axis: int = 1) -> Grouping:
    axes = tuple(get_physical_axis(i, x.ndim, channel_axis) for i in get_normalized_axes(cfg, x))
    return Grouping(x.shape, axes, axes, is_centered=isinstance(cfg, LayerNormParameter))


def init(cfg: Config, key: jax.Array, x: jax.Array) -> Blobs:
    shape = tuple(x.shape[axis] for axis in get_normalized_axes(cfg, x))
    return init_scale_and_bias(cfg, key, shape, x.dtype)


def backward(
    cfg: Config, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array, *, channel_axis: int = 1
) -> tuple[Blobs, jax.Array]:
    return compute_normalization_vjp(get_grouping(cfg, x, channel_axis), cfg.eps, params, x, dy)


def has_one_normalized_axis(cfg: Config, x: jax.Array) -> bool:
    """Whether ``scale`` and ``bias`` are the same in both layouts."""
    return len(get_normalized_axes(cfg, x)) == 1


def select_engine(evidence: Evidence) -> str | None:
    """A fork's LayerNorm has only the field ``eps``, and a weights file has no blob for it."""
    cfg = evidence.spec.get_block(LayerNormParameter)
    is_fork = evidence.blob_shapes == () and cfg == LayerNormParameter(eps=cfg.eps)
    return "per_item" if is_fork else None


DECLARATIONS: dict[str, Any] = {
    "backward": backward,
    "mixed_axes": get_normalized_axes,
    "allows_channels_last": has_one_normalized_axis,
    "preserves_positions": True,
}
BLOB_DECLARATIONS: dict[str, Any] = DECLARATIONS | {"params": ("scale", "bias"), "init": init}


@layer("LayerNorm", config=LayerNormParameter, select_engine=select_engine, **BLOB_DECLARATIONS)
def layer_norm(
    cfg: LayerNormParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """``y = scale * (x - mean) / sqrt(variance + eps) + bias``.

    The statistics are taken over ``num_axes`` axes from ``axis``, or with ``num_axes: -1`` over all
    axes from ``axis``. ``scale`` and ``bias`` have the shape of those axes, and start at 1 and 0.
    The default is the last axis. For each pixel's channels, set ``axis: 1 num_axes: 1``.
    """
    return normalize_groups(get_grouping(cfg, x, channel_axis), cfg.eps, params, x)


name_default_engine("LayerNorm", "standard")


@layer("LayerNorm", engine="per_item", config=LayerNormParameter, **DECLARATIONS)
def per_item_layer_norm(
    cfg: LayerNormParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """A fork's layer, which normalizes all axes from 1 and has no blobs. It reads only ``eps``."""
    return layer_norm(cfg, params, x, channel_axis=channel_axis)


@per_item_layer_norm.def_setup
def setup_per_item(cfg: LayerNormParameter, x: jax.Array) -> LayerNormParameter:
    if cfg != LayerNormParameter(eps=cfg.eps):
        raise ValueError('the engine "per_item" takes no field except eps')
    return dataclasses.replace(cfg, axis=1, scale_term=False, bias_term=False)


@layer("RMSNorm", config=RMSNormParameter, **BLOB_DECLARATIONS)
def rms_norm(
    cfg: RMSNormParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """``y = scale * x / sqrt(mean(x²) + eps)``, over the same axes as in LayerNorm.

    ``scale`` starts at 1. ``bias_term`` adds a ``bias``.
    """
    return normalize_groups(get_grouping(cfg, x, channel_axis), cfg.eps, params, x)
