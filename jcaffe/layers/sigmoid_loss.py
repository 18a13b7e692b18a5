"""SigmoidCrossEntropyLoss: the cross-entropy of independent binary scores."""

import jax
import jax.numpy as jnp

from jcaffe.layers.labels import (
    LossParameter,
    RowMask,
    compute_normalizer,
    flatten_bottom_pair,
    mask_rows,
)
from jcaffe.registry import Arrays, Blobs, layer


def mask_ignored_targets(
    cfg: LossParameter, x: Arrays, values: jax.Array, row_mask: RowMask = None
) -> tuple[jax.Array, jax.Array]:
    """(N, D) ``values`` with zeros where the target is ignored, and Z."""
    is_counted = jnp.ones(values.shape, bool)
    if cfg.ignore_label is not None:
        is_counted = jnp.trunc(flatten_bottom_pair(x)[1]) != cfg.ignore_label
    is_counted = mask_rows(is_counted, row_mask)
    return jnp.where(is_counted, values, 0), compute_normalizer(
        cfg, is_counted, "BATCH_SIZE", row_mask
    )


@layer("SigmoidCrossEntropyLoss", config=LossParameter, bottoms=2, labels=(1,), loss=True)
def sigmoid_loss(
    cfg: LossParameter, params: Blobs, x: Arrays, *, row_mask: RowMask = None
) -> jax.Array:
    """``loss = sum(log(1 + exp(s)) - t * s) / Z``, for scores ``s`` and targets ``t`` in [0, 1].

    ``Z`` follows ``normalization``, and by default is the batch size. A target is truncated
    before it is compared with ``ignore_label``, so ignoring 0 also ignores 0.7.
    """
    s, t = flatten_bottom_pair(x)
    # The exponent is never positive, so nothing overflows.
    losses = s * ((s >= 0) - t.astype(s.dtype)) + jnp.log1p(jnp.exp(jnp.where(s >= 0, -s, s)))
    losses, z = mask_ignored_targets(cfg, x, losses, row_mask)
    return losses.sum() / z


@sigmoid_loss.def_backward
def backward(
    cfg: LossParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    row_mask: RowMask = None,
) -> tuple[Blobs, tuple[jax.Array, None]]:
    s, t = flatten_bottom_pair(x)
    ds, z = mask_ignored_targets(cfg, x, jax.nn.sigmoid(s) - t, row_mask)
    return {}, ((ds * (dy / z)).reshape(x[0].shape), None)


@sigmoid_loss.def_example
def make_example(cfg: LossParameter, key: jax.Array, x: Arrays) -> Arrays:
    return x[0], jnp.clip(x[1] + 0.5, 0, 1)
