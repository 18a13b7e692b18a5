"""Dropout: zeroes a random fraction of its input while training."""

import math

import jax
import jax.numpy as jnp

from jcaffe.registry import Blobs, layer
from jcaffe.schema import config, field

THREEFRY = "threefry2x32"


@config("dropout_param", 108)
class DropoutParameter:
    dropout_ratio: float = field(0.5, number=1)
    scale_train: bool = True  # From Fast R-CNN.
    sample_weights_test: bool = False  # From Bayesian SegNet.


def as_threefry_key(key: jax.Array) -> jax.Array:
    """``key`` if its implementation is Threefry, otherwise a Threefry key drawn from it.

    Only Threefry's derived keys are hashes. An ``rbg`` key repeats its words, and `fold_in` of an
    ``unsafe_rbg`` key is commutative.
    """
    if jax.random.key_impl(key) == THREEFRY:
        return key
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl=THREEFRY)


def sample_mask(key: jax.Array, keep_probability: float, shape: tuple[int, ...]) -> jax.Array:
    """True with the probability ``keep_probability``, at a resolution of 16 bits."""
    # `bernoulli` computes a 64-bit hash per element. A split key is such a hash, used for four.
    item_count, item_size = math.prod(shape[:1]), math.prod(shape[1:])
    hashes = jax.random.key_data(
        jax.random.split(as_threefry_key(key), (item_count, item_size // 4 + 1))
    )
    # A bit cast would yield the same halves, but JAX 0.10 cannot export one with a symbolic batch.
    random_bits = jax.lax.collapse(jnp.stack([hashes, hashes >> 16], -1).astype(jnp.uint16), 1)
    return random_bits[:, :item_size].reshape(shape) <= max(round(keep_probability * 2**16) - 1, 0)


def apply_dropout_mask(cfg: DropoutParameter, x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Zero ``x`` where ``mask`` is False, scaled to the same mean in both phases."""
    keep_probability = 1 - cfg.dropout_ratio
    if mask is None:
        return x if cfg.scale_train else x * keep_probability
    return jnp.where(mask, x / keep_probability if cfg.scale_train else x, 0)


@layer("Dropout", config=DropoutParameter, elementwise=True, residuals=True)
def dropout(
    cfg: DropoutParameter,
    params: Blobs,
    x: jax.Array,
    *,
    key: jax.Array,
    train: bool,
    channel_axis: int = 1,
) -> tuple[jax.Array, jax.Array | None]:
    """In training, ``y = x * mask / (1 - dropout_ratio)``. In testing, ``y = x``.

    Each element of ``mask`` is 0 with the probability ``dropout_ratio``, otherwise 1.
    Two fields come from forks. ``scale_train: false`` does not divide in training, and multiplies
    by ``1 - dropout_ratio`` in testing. ``sample_weights_test`` makes testing act as training.
    """
    if not 0 <= cfg.dropout_ratio < 1:
        raise ValueError(f"dropout_ratio must be at least 0 and below 1, not {cfg.dropout_ratio:g}")
    mask = None
    if cfg.dropout_ratio and (train or cfg.sample_weights_test):
        # The mask is drawn in Caffe's layout, so that the layout does not change the result.
        is_channels_last = channel_axis == -1
        mask = sample_mask(
            key, 1 - cfg.dropout_ratio, (jnp.moveaxis(x, -1, 1) if is_channels_last else x).shape
        )
        mask = jnp.moveaxis(mask, 1, -1) if is_channels_last else mask
    return apply_dropout_mask(cfg, x, mask), mask


@dropout.def_backward
def backward(
    cfg: DropoutParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    residuals: jax.Array | None,
) -> tuple[Blobs, jax.Array]:
    return {}, apply_dropout_mask(cfg, dy, mask=residuals)


@dropout.def_mixed_axes
def get_mixed_axes(cfg: DropoutParameter, x: jax.Array, *, train: bool) -> tuple[()] | None:
    return None if train or cfg.sample_weights_test else ()
