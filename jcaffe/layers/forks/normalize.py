"""Normalize, from SSD and ParseNet: an L2 norm with a learned scale. Normalization has no scale."""

import jax
import jax.numpy as jnp

from jcaffe.fillers import fill
from jcaffe.layers.axes import get_item_axes
from jcaffe.layers.forks.images import get_non_channel_axes, reshape_per_channel
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, Evidence, layer, name_default_engine
from jcaffe.schema import FillerParameter, config


@config("norm_param")
class NormalizeParameter:
    across_spatial: bool = True
    scale_filler: FillerParameter | None = None
    channel_shared: bool = True
    eps: float = 1e-10


def sum_over_norm_axes(cfg: NormalizeParameter, values: jax.Array, channel_axis: int) -> jax.Array:
    """The sum over the values that share one norm."""
    axes = tuple(range(1, values.ndim)) if cfg.across_spatial else channel_axis
    return values.sum(axis=axes, keepdims=True)


def compute_inverse_norm(cfg: NormalizeParameter, x: jax.Array, channel_axis: int) -> jax.Array:
    return jax.lax.rsqrt(
        sum_over_norm_axes(cfg, jnp.square(promote_to_float32(x)), channel_axis) + cfg.eps
    )


def select_engine(evidence: Evidence) -> str | None:
    """SSD's Normalize has a learned scale. That of NormFace and other face nets has no blob."""
    spec, net = evidence.spec, evidence.net
    if spec.param or any(isinstance(block, NormalizeParameter) for block in spec.blocks):
        return None
    if evidence.blob_shapes is not None:
        return None if evidence.blob_shapes else "normface"
    # In the TEST phase, loading the weights verifies the blob count.
    if net.phase == "TEST" or net.has_type("PriorBox"):
        return None
    raise evidence.create_ambiguity_error(
        "norm_param and param are absent",
        ssd="SSD's and ParseNet's, with a learned scale",
        normface="NormFace's, with no blob",
    )


@layer(
    "Normalize",
    config=NormalizeParameter,
    params=("scale",),
    select_engine=select_engine,
    preserves_positions=True,
)
def normalize(
    cfg: NormalizeParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """``y = scale * x / sqrt(sum(x²) + eps)``.

    The sum runs over each item with ``across_spatial``, otherwise over each position's channels.
    ``scale`` is one number with ``channel_shared``, otherwise (C,).
    """
    scale = reshape_per_channel(params["scale"], x, channel_axis)
    return (x * compute_inverse_norm(cfg, x, channel_axis) * scale).astype(x.dtype)


name_default_engine("Normalize", "ssd")


@normalize.def_init
def init(cfg: NormalizeParameter, key: jax.Array, x: jax.Array) -> Blobs:
    if x.ndim < 2:
        raise ValueError("needs a bottom with at least 2 axes")
    shape = () if cfg.channel_shared else (x.shape[1],)
    return {"scale": fill(cfg.scale_filler or FillerParameter(value=1), key, shape, x.dtype)}


@normalize.def_backward
def backward(
    cfg: NormalizeParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    inverse = compute_inverse_norm(cfg, x, channel_axis)
    unit, dunit = x * inverse, dy * reshape_per_channel(params["scale"], x, channel_axis)
    dscale = (dy * unit).sum(
        axis=None if cfg.channel_shared else get_non_channel_axes(x, channel_axis)
    )
    return {"scale": dscale}, (
        dunit - unit * sum_over_norm_axes(cfg, dunit * unit, channel_axis)
    ) * inverse


UNIT_NORM_CONFIG = NormalizeParameter(eps=1e-12)


@layer(
    "Normalization",
    "L2Normalization",
    "L2Normalize",
    "L2Norm",
    mixed_axes=get_item_axes,
    preserves_positions=True,
)
def normalization(cfg: None, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = x / sqrt(sum(x²) + 1e-12)`` for each item of (N, C) or (N, C, 1, 1), with no blob."""
    if x.ndim < 2 or any(size != 1 for size in x.shape[2:]):
        raise ValueError(
            "needs a bottom of (N, C) or (N, C, 1, 1): the forks differ on any other. Normalize "
            "supports both, through across_spatial"
        )
    return normalize(UNIT_NORM_CONFIG, {"scale": jnp.ones((), x.dtype)}, x)


@normalization.def_backward
def normalization_backward(
    cfg: None, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, backward(UNIT_NORM_CONFIG, {"scale": jnp.ones((), x.dtype)}, x, y, dy)[1]


layer(
    "Normalize",
    engine="normface",
    backward=normalization_backward,
    mixed_axes=get_item_axes,
    preserves_positions=True,
)(normalization.forward)


@normalize.def_mixed_axes
def get_mixed_axes(cfg: NormalizeParameter, x: jax.Array) -> range:
    return range(1, x.ndim if cfg.across_spatial else 2)
