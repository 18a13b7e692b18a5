"""BatchNorm: normalizes each channel to mean 0 and variance 1."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.fillers import fill
from jcaffe.kernels import reduction
from jcaffe.layers.labels import RowMask, count_rows
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, Evidence, layer, name_default_engine
from jcaffe.schema import FillerParameter, config, field


@config("batch_norm_param", 139)
class BatchNormParameter:
    use_global_stats: bool | None = field(None, number=1)
    moving_average_fraction: float = field(0.999, number=2)
    eps: float = field(1e-5, number=3)
    # NVCaffe's fields. A true scale_bias or either filler adds a learned scale and bias.
    scale_bias: bool | None = None
    scale_filler: FillerParameter | None = None
    bias_filler: FillerParameter | None = None


def is_affine(cfg: BatchNormParameter) -> bool:
    """Whether the layer is NVCaffe's, with its own scale and bias."""
    return cfg.scale_bias or cfg.scale_filler is not None or cfg.bias_filler is not None


def is_nvcaffe(cfg: BatchNormParameter) -> bool:
    """Whether any of NVCaffe's fields is set."""
    return cfg.scale_bias is not None or is_affine(cfg)


def uses_global_stats(cfg: BatchNormParameter, train: bool) -> bool:
    """Whether the layer uses its stored statistics, and not the batch's."""
    return not train if cfg.use_global_stats is None else cfg.use_global_stats


def get_stored_statistics(cfg: BatchNormParameter, state: Blobs) -> tuple[jax.Array, jax.Array]:
    """The mean and variance computed from the stored sums, or zeros before training."""
    if is_affine(cfg):  # NVCaffe ignores the factor of a five-blob layer, which may be 0.
        return state["mean"], state["variance"]
    factor = state["factor"]
    weight = jnp.where(factor == 0, 0, 1 / jnp.where(factor == 0, 1, factor))
    return state["mean"] * weight, state["variance"] * weight


def count_samples(x: jax.Array, row_mask: RowMask) -> Any:
    """The number of values in each channel of (N, ..., C), without the padded rows."""
    return count_rows(x, row_mask) * math.prod(x.shape[1:-1])


def compute_batch_statistics(x: jax.Array, row_mask: RowMask = None) -> tuple[jax.Array, jax.Array]:
    """The mean and the biased variance of each channel of (..., C)."""
    if row_mask is None:
        return reduction.compute_moments(x)
    return reduction.compute_masked_moments(x, row_mask.reshape(-1, *[1] * (x.ndim - 1)))


def update_statistics(
    cfg: BatchNormParameter, state: Blobs, x: jax.Array, row_mask: RowMask = None
) -> Blobs:
    """The stored sums, decayed, plus the statistics of the batch (..., C)."""
    (mean, variance), m = compute_batch_statistics(x, row_mask), count_samples(x, row_mask)
    m = jnp.asarray(m, variance.dtype)
    unbiased = variance * (m / jnp.maximum(m - 1, 1))
    new: dict[str, Any] = {"mean": mean, "variance": unbiased, "factor": 1}
    if is_nvcaffe(cfg):  # NVCaffe stores moving averages, which start at the first batch's values.
        has_history = (state["factor"] != 0) | (state["variance"] != 0).any()
        decay = cfg.moving_average_fraction * has_history
        old: dict[str, Any] = dict(zip(new, (*get_stored_statistics(cfg, state), 1), strict=True))
        return {name: decay * old[name] + (1 - decay) * new[name] for name in new}
    return {name: cfg.moving_average_fraction * state[name] + new[name] for name in new}


def widen_channels_last(x: jax.Array, channel_axis: int) -> jax.Array:
    """A blob as (..., C), in at least float32."""
    if x.ndim < 2:
        raise ValueError(f"needs a blob with at least 2 axes, not {x.ndim}")
    return promote_to_float32(jnp.moveaxis(x, channel_axis, -1))


def compute_normalization(
    cfg: BatchNormParameter, state: Blobs, x: jax.Array, train: bool, row_mask: RowMask = None
) -> tuple[jax.Array, jax.Array]:
    """Each channel's mean, and the reciprocal of its standard deviation."""
    if state["mean"].shape != x.shape[-1:]:
        raise ValueError(f"mean expects {len(state['mean'])} channels, but gets {x.shape[-1]}")
    mean, variance = (
        get_stored_statistics(cfg, state)
        if uses_global_stats(cfg, train)
        else compute_batch_statistics(x, row_mask)
    )
    return mean, jax.lax.rsqrt(variance + cfg.eps)


def compute_gain_and_shift(
    params: Blobs, mean: jax.Array, inverse_std: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The layer as ``y = x * gain + shift``, with its scale and bias if it has them."""
    gain = inverse_std * params.get("scale", 1)
    return gain, params.get("bias", 0) - mean * gain


def select_engine(evidence: Evidence) -> str | None:
    """NVCaffe's fields on any BatchNorm, or blobs in DIGITS' order, identify NVCaffe."""
    if is_affine(evidence.spec.get_block(BatchNormParameter)):
        return "nvcaffe"
    shapes = evidence.blob_shapes or ()
    if len(shapes) == 5 and math.prod(shapes[4]) == 1:
        return "digits"
    blocks = evidence.net.blocks.get(BatchNormParameter, ())
    return "nvcaffe" if any(map(is_nvcaffe, blocks)) else None


def get_mixed_axes(cfg: BatchNormParameter, x: jax.Array, *, train: bool) -> tuple[int] | None:
    """With the batch's statistics, the layer changes its state."""
    return (1,) if uses_global_stats(cfg, train) else None


DECLARATIONS: dict[str, Any] = {
    "mixed_axes": get_mixed_axes,
    "preserves_positions": True,
    "config": BatchNormParameter,
    "params": ("scale", "bias"),
    "state": ("mean", "variance", "factor"),
    "order": ("mean", "variance", "factor", "scale", "bias"),
}


@layer("BatchNorm", **DECLARATIONS, select_engine=select_engine)
def batch_norm(
    cfg: BatchNormParameter,
    params: Blobs,
    x: jax.Array,
    *,
    state: Blobs,
    train: bool = False,
    channel_axis: int = 1,
    row_mask: RowMask = None,
) -> tuple[jax.Array, Blobs]:
    """``y = (x - mean) / sqrt(variance + eps)`` for each channel.

    The statistics are the batch's in training. ``state`` keeps their decaying sums, and
    ``factor``, the sum of those sums' weights, for use in testing.
    """
    values = widen_channels_last(x, channel_axis)
    gain, shift = compute_gain_and_shift(
        params, *compute_normalization(cfg, state, values, train, row_mask)
    )
    y = values * gain + shift
    if not uses_global_stats(cfg, train):
        state = update_statistics(cfg, state, values, row_mask)
    return jnp.moveaxis(y, -1, channel_axis).astype(x.dtype), state


name_default_engine("BatchNorm", "caffe")


@batch_norm.def_init
def init(cfg: BatchNormParameter, key: jax.Array, x: jax.Array) -> Blobs:
    shape = x.shape[1:2]
    if shape == (0,):
        raise ValueError("needs at least one channel")
    state_shapes = {"mean": shape, "variance": shape, "factor": (1,)}
    blobs = {name: jnp.zeros(size, x.dtype) for name, size in state_shapes.items()}
    if is_affine(cfg):
        scale_key, bias_key = jax.random.split(key)
        unit_filler = FillerParameter(value=1)
        blobs["scale"] = fill(cfg.scale_filler or unit_filler, scale_key, shape, x.dtype)
        blobs["bias"] = fill(cfg.bias_filler, bias_key, shape, x.dtype)
    return blobs


@batch_norm.def_backward
def backward(
    cfg: BatchNormParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    state: Blobs,
    train: bool = False,
    channel_axis: int = 1,
    row_mask: RowMask = None,
    activation_backward: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
) -> tuple[Blobs, jax.Array]:
    # With `activation_backward(y, dy)`, `dy` is the gradient after an elementwise layer on `y`.
    x, dy = widen_channels_last(x, channel_axis), widen_channels_last(dy, channel_axis)
    mean, inverse_std = compute_normalization(cfg, state, x, train, row_mask)
    gain, shift = compute_gain_and_shift(params, mean, inverse_std)
    m, summed_dy, summed_x = count_samples(x, row_mask), dy, x
    if activation_backward:
        (summed_x, summed_dy), (x, dy) = reduction.duplicate_operands(x, dy)
        summed_dy = activation_backward(summed_x * gain + shift, summed_dy)
        dy = activation_backward(x * gain + shift, dy)
    # XLA would share `x - mean` with the forward pass, and so keep it in memory.
    dbias, dscale = reduction.sum_pair(summed_dy, summed_dy * (summed_x + -mean))
    dx, dscale = dy * gain, dscale * inverse_std
    if not uses_global_stats(cfg, train):
        # The batch statistics remove the components of dy along 1 and along x - mean.
        slope = gain * inverse_std * dscale / m
        dx = dx - x * slope + (mean * slope - gain * dbias / m)
    return {"scale": dscale, "bias": dbias}, jnp.moveaxis(dx, -1, channel_axis)
