"""The two layers named BN: SegNet's has two blobs, and PSPNet's adds running statistics."""

from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp

from jcaffe.fillers import fill
from jcaffe.layers.batch_norm import compute_batch_statistics, widen_channels_last
from jcaffe.registry import Arrays, Blobs, Evidence, layer, name_default_engine
from jcaffe.schema import Engine, Enum, FillerParameter, LayerParameter, config

SEGNET_EPS = 1e-9


@config("bn_param")
class BNParameter:
    # SegNet's fields.
    bn_mode: Annotated[Literal["LEARN", "INFERENCE"], Enum("BNMode")] | None = None
    scale_filler: FillerParameter | None = None
    shift_filler: FillerParameter | None = None
    # PSPNet's fields.
    slope_filler: FillerParameter | None = None
    bias_filler: FillerParameter | None = None
    momentum: float = 0.9
    eps: float = 1e-5
    frozen: bool = False
    engine: Engine = "DEFAULT"


def select_engine(evidence: Evidence) -> str | None:
    """Each fork has fields of its own, and its own blob count."""
    spec, cfg = evidence.spec, evidence.spec.get_block(BNParameter)
    if any((cfg.bn_mode, cfg.scale_filler, cfg.shift_filler)) or len(spec.top) > 1:
        return "segnet"
    if cfg != BNParameter() or len(spec.param) > 2:
        return None
    if evidence.blob_shapes:
        return "segnet" if len(evidence.blob_shapes) == 2 else None
    if evidence.net.phase == "TEST":  # Loading the weights verifies the blob count.
        return None
    raise evidence.create_ambiguity_error(
        "bn_param has no field that is specific to one",
        segnet="SegNet's, with 2 blobs",
        pspnet="PSPNet's, with 4 blobs",
    )


def is_frozen(spec: LayerParameter) -> bool:
    return spec.get_block(BNParameter).frozen


def is_not_frozen(spec: LayerParameter) -> bool:
    return not is_frozen(spec)


def fill_blobs(key: jax.Array, x: jax.Array, **fillers: FillerParameter | None) -> Blobs:
    """Both forks store one value for each channel as (1, C, 1, 1)."""
    if x.ndim < 2:
        raise ValueError(f"needs a blob with at least 2 axes, not {x.ndim}")
    return {
        name: fill(filler, jax.random.fold_in(key, i), (1, x.shape[1], 1, 1), x.dtype)
        for i, (name, filler) in enumerate(fillers.items())
    }


def compute_gradients(
    z: jax.Array, dy: jax.Array, gain: jax.Array, uses_batch_stats: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For ``y = scale * z + shift`` on (..., C): the gradients of the scale, the shift and ``x``.

    ``gain`` is the scale divided by the standard deviation. ``uses_batch_stats`` is true if ``z``
    was normalised with the batch's statistics.
    """
    axes, count = range(z.ndim - 1), z.size // z.shape[-1]
    dscale, dshift = (dy * z).sum(axes), dy.sum(axes)
    if uses_batch_stats:
        dy = dy - (dshift + z * dscale) / count
    return dscale.reshape(1, -1, 1, 1), dshift.reshape(1, -1, 1, 1), dy * gain


def compute_segnet_statistics(cfg: BNParameter, x: jax.Array) -> tuple[Any, Any, Any]:
    """Mean, variance and inverse standard deviation of (..., C); (0, 0, 1) for INFERENCE."""
    if cfg.bn_mode == "INFERENCE":
        return jnp.zeros(x.shape[-1:], x.dtype), jnp.zeros(x.shape[-1:], x.dtype), 1
    mean, variance = compute_batch_statistics(x)
    return mean, variance, jax.lax.rsqrt(variance + SEGNET_EPS)


@layer(
    "BN",
    config=BNParameter,
    params=("scale", "shift"),
    tops=(1, 3),
    engine="segnet",
    preserves_positions=True,
)
def segnet_bn(
    cfg: BNParameter, params: Blobs, x: jax.Array, *, num_tops: int = 1, channel_axis: int = 1
) -> Arrays:
    """``y = scale * z + shift``, where ``z`` is ``x`` normalised by each channel's batch mean and
    standard deviation, in either phase. With ``bn_mode: INFERENCE``, ``z`` is ``x``.

    Optional tops hold the batch's mean and variance, and propagate no gradient.
    """
    values = widen_channels_last(x, channel_axis)
    mean, variance, inverse_std = compute_segnet_statistics(cfg, values)
    y = (values - mean) * inverse_std * params["scale"].ravel() + params["shift"].ravel()
    statistics = (jax.lax.stop_gradient(value).reshape(1, 1, 1, -1) for value in (mean, variance))
    return tuple(jnp.moveaxis(top, -1, channel_axis) for top in (y.astype(x.dtype), *statistics))[
        :num_tops
    ]


@segnet_bn.def_init
def segnet_init(cfg: BNParameter, key: jax.Array, x: jax.Array) -> Blobs:
    segnet_fields = {
        name: getattr(cfg, name) for name in ("bn_mode", "scale_filler", "shift_filler")
    }
    if cfg != BNParameter(**segnet_fields):
        raise ValueError(
            "bn_param mixes two forks' fields: SegNet's bn_mode, scale_filler and shift_filler "
            "conflict with PSPNet's slope_filler, bias_filler, momentum, eps, frozen and engine"
        )
    return fill_blobs(key, x, scale=cfg.scale_filler, shift=cfg.shift_filler)


@segnet_bn.def_backward
def segnet_backward(
    cfg: BNParameter, params: Blobs, x: jax.Array, y: Arrays, dy: Arrays, *, channel_axis: int = 1
) -> tuple[Blobs, jax.Array]:
    x = widen_channels_last(x, channel_axis)
    mean, _, inverse_std = compute_segnet_statistics(cfg, x)
    gain, uses_batch_stats = params["scale"].ravel() * inverse_std, cfg.bn_mode != "INFERENCE"
    dscale, dshift, dx = compute_gradients(
        (x - mean) * inverse_std, widen_channels_last(dy[0], channel_axis), gain, uses_batch_stats
    )
    return {"scale": dscale, "shift": dshift}, jnp.moveaxis(dx, -1, channel_axis)


def compute_pspnet_statistics(cfg: BNParameter, state: Blobs, x: jax.Array, train: bool) -> Arrays:
    """The mean and variance to use on (..., C)."""
    if train and not cfg.frozen:
        return compute_batch_statistics(x)
    return state["mean"].ravel(), state["variance"].ravel()


def pspnet_forward(
    cfg: BNParameter,
    params: Blobs,
    x: jax.Array,
    *,
    state: Blobs,
    train: bool = False,
    channel_axis: int = 1,
) -> tuple[jax.Array, Blobs]:
    """``y = slope * (x - mean) / sqrt(variance + eps) + bias`` for each channel.

    Training uses the batch's statistics, and moves the stored ones towards them by
    ``1 - momentum``. ``frozen`` keeps all four blobs as they are.
    """
    values, blobs = widen_channels_last(x, channel_axis), params | state
    mean, variance = compute_pspnet_statistics(cfg, state, values, train)
    gain = blobs["slope"].ravel() * jax.lax.rsqrt(variance + cfg.eps)
    y = (values - mean) * gain + blobs["bias"].ravel()
    if train and not cfg.frozen:
        state = {
            name: cfg.momentum * state[name] + (1 - cfg.momentum) * new.reshape(1, -1, 1, 1)
            for name, new in (("mean", mean), ("variance", variance))
        }
    return jnp.moveaxis(y, -1, channel_axis).astype(x.dtype), state


def pspnet_init(cfg: BNParameter, key: jax.Array, x: jax.Array) -> Blobs:
    variance = FillerParameter(value=float(cfg.frozen))
    return fill_blobs(
        key, x, slope=cfg.slope_filler, bias=cfg.bias_filler, mean=None, variance=variance
    )


def pspnet_backward(
    cfg: BNParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    state: Blobs,
    train: bool = False,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    x, dy = widen_channels_last(x, channel_axis), widen_channels_last(dy, channel_axis)
    mean, variance = compute_pspnet_statistics(cfg, state, x, train)
    inverse_std = jax.lax.rsqrt(variance + cfg.eps)
    gain = (params | state)["slope"].ravel() * inverse_std
    dslope, dbias, dx = compute_gradients(
        (x - mean) * inverse_std, dy, gain, train and not cfg.frozen
    )
    return {"slope": dslope, "bias": dbias}, jnp.moveaxis(dx, -1, channel_axis)


PSPNET_DECLARATION = {"config": BNParameter, "init": pspnet_init, "backward": pspnet_backward}
PSPNET_DECLARATION |= {"select_engine": select_engine, "preserves_positions": True}

# With `frozen`, the slope and bias are state, so that no optimiser applies weight decay to them.
frozen_pspnet_bn = layer(
    "BN", **PSPNET_DECLARATION, state=("slope", "bias", "mean", "variance"), when=is_frozen
)(pspnet_forward)
pspnet_bn = layer(
    "BN",
    **PSPNET_DECLARATION,
    params=("slope", "bias"),
    state=("mean", "variance"),
    when=is_not_frozen,
)(pspnet_forward)
name_default_engine("BN", "pspnet")
