"""SoftmaxWithLoss: the cross-entropy of class scores."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jcaffe.layers.labels import (
    LossParameter,
    RowMask,
    check_batch_sizes,
    clamp_straight_through,
    compute_normalizer,
    get_class_range,
    pair_scores_with_labels,
    randomize_labels,
)
from jcaffe.layers.softmax import SoftmaxParameter, compute_softmax_vjp
from jcaffe.registry import Arrays, Blobs, Indices, layer

Config = tuple[SoftmaxParameter, LossParameter]

# Caffe clamps each probability to at least float32's smallest normal number.
MAX_LOSS = -math.log(2.0**-126)


def apply_along_classes(function: Callable[..., jax.Array], scores: jax.Array) -> jax.Array:
    """``function(scores, axis=1)``, for ``scores`` of (outer, C, inner)."""
    if scores.shape[2] == 1:  # On a CPU, XLA does not vectorize `exp` with a last axis of size 1.
        return function(scores[..., 0], axis=1)[..., None]
    return function(scores, axis=1)


@layer(
    "SoftmaxWithLoss",
    config=(SoftmaxParameter, LossParameter),
    bottoms=2,
    tops=(1, 2),
    labels=(1,),
    loss=True,
)
def softmax_loss(
    cfg: Config, params: Blobs, x: Arrays, *, num_tops: int = 1, row_mask: RowMask = None
) -> Arrays:
    """``loss = -sum(log(p[label])) / Z``, where ``p`` is the softmax of the scores along ``axis``.

    The bottoms are the scores and a label for each position. ``Z`` follows ``normalization``,
    and by default counts the labels that are not ignored. A second top is ``p``.
    A position's loss is clamped to 87.34; its gradient is not clamped.
    """
    check_batch_sizes(x)
    batch = pair_scores_with_labels(x, cfg[0].axis, cfg[1].ignore_label, row_mask)
    losses = clamp_straight_through(
        -batch.gather_at_labels(apply_along_classes(jax.nn.log_softmax, batch.scores)), MAX_LOSS
    )
    loss = (
        jnp.where(batch.is_counted, losses, 0).sum()
        * batch.error_factor
        / compute_normalizer(cfg[1], batch.is_counted, row_mask=row_mask)
    )
    return (loss, apply_along_classes(jax.nn.softmax, batch.scores).reshape(x[0].shape))[:num_tops]


@softmax_loss.def_backward
def backward(
    cfg: Config, params: Blobs, x: Arrays, y: Arrays, dy: Arrays, *, row_mask: RowMask = None
) -> tuple[Blobs, tuple[jax.Array, None]]:
    batch = pair_scores_with_labels(x, cfg[0].axis, cfg[1].ignore_label, row_mask)
    p = apply_along_classes(jax.nn.softmax, batch.scores)
    weight = (
        dy[0] * batch.error_factor / compute_normalizer(cfg[1], batch.is_counted, row_mask=row_mask)
    )
    dx = jnp.where(batch.is_counted, p - batch.is_label, 0) * weight
    if len(dy) == 2:
        dx += compute_softmax_vjp(p, dy[1].reshape(p.shape), axis=1)
    return {}, (dx.reshape(x[0].shape), None)


@softmax_loss.def_indices
def get_index_range(cfg: Config, x: Arrays) -> Indices:
    return get_class_range(x, cfg[0].axis, cfg[1].ignore_label)


@softmax_loss.def_example
def make_example(cfg: Config, key: jax.Array, x: Arrays) -> Arrays:
    return randomize_labels(key, x, get_index_range(cfg, x))
