"""MultinomialLogisticLoss: the cross-entropy of class probabilities."""

import jax
import jax.numpy as jnp

from jcaffe.layers.labels import (
    MIN_PROBABILITY,
    RowMask,
    average_rows,
    clamp_straight_through,
    count_rows,
    flatten_scores,
    get_flat_class_range,
    pair_scores_with_labels,
    randomize_labels,
)
from jcaffe.registry import Arrays, Blobs, Indices, layer


@layer("MultinomialLogisticLoss", bottoms=2, labels=(1,), loss=True)
def multinomial_loss(cfg: None, params: Blobs, x: Arrays, *, row_mask: RowMask = None) -> jax.Array:
    """``loss = -sum(log(p[label])) / N``, for probabilities ``p`` (N, C) and N labels.

    A probability below 1e-20 is clamped to 1e-20, in the gradient too.
    """
    batch = pair_scores_with_labels(flatten_scores(x), axis=1)
    p = -clamp_straight_through(-batch.gather_at_labels(batch.scores), -MIN_PROBABILITY)
    return -average_rows(jnp.log(p), row_mask) * batch.error_factor


@multinomial_loss.def_backward
def backward(
    cfg: None, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array, *, row_mask: RowMask = None
) -> tuple[Blobs, tuple[jax.Array, None]]:
    batch = pair_scores_with_labels(flatten_scores(x), axis=1)
    p = jnp.maximum(batch.gather_at_labels(batch.scores), MIN_PROBABILITY)
    dx = batch.is_label * (-dy * batch.error_factor / count_rows(p, row_mask) / p)
    return {}, (dx.reshape(x[0].shape), None)


@multinomial_loss.def_indices
def get_index_range(cfg: None, x: Arrays) -> Indices:
    return get_flat_class_range(x)


@multinomial_loss.def_example
def make_example(cfg: None, key: jax.Array, x: Arrays) -> Arrays:
    return randomize_labels(key, (jax.nn.sigmoid(x[0]), x[1]), get_index_range(cfg, x))
