"""Accuracy: the fraction of labels that are among the ``top_k`` highest scores."""

import jax
import jax.numpy as jnp

from jcaffe.layers.labels import RowMask, get_class_range, pair_scores_with_labels, randomize_labels
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, Indices, layer
from jcaffe.schema import UInt, config, field


@config("accuracy_param", 102)
class AccuracyParameter:
    top_k: UInt = field(1, number=1)
    axis: int = field(1, number=2)
    ignore_label: int | None = field(None, number=3)


@layer(
    "Accuracy",
    config=AccuracyParameter,
    bottoms=2,
    tops=(1, 2),
    labels=(1,),
    differentiable=False,
    ignores_ties=True,
)
def accuracy(
    cfg: AccuracyParameter, params: Blobs, x: Arrays, *, num_tops: int = 1, row_mask: RowMask = None
) -> Arrays:
    """The fraction of positions where fewer than ``top_k`` other classes reach the label's score.

    The bottoms are the scores, with classes along ``axis``, and a label for each position.
    A tie or a NaN score counts as incorrect. A second top, (C,), has the accuracy of each class.
    The accuracy over zero positions is 0.
    """
    batch = pair_scores_with_labels(
        (promote_to_float32(x[0]), x[1]), cfg.axis, cfg.ignore_label, row_mask
    )
    class_count = batch.scores.shape[1]
    if not 1 <= cfg.top_k <= class_count:
        raise ValueError(f"top_k must be from 1 to the {class_count} classes, not {cfg.top_k}")
    rank = (batch.scores >= batch.gather_at_labels(batch.scores)).sum(axis=1, keepdims=True)
    is_correct = (rank <= cfg.top_k) & ~jnp.isnan(batch.scores).any(axis=1, keepdims=True)

    def compute_accuracy(mask: jax.Array, axis: tuple[int, ...]) -> jax.Array:
        return batch.error_factor * (mask & is_correct).sum(axis) / jnp.maximum(mask.sum(axis), 1)

    return (
        compute_accuracy(batch.is_counted, (0, 1, 2)),
        compute_accuracy(batch.is_counted & batch.is_label, (0, 2)),
    )[:num_tops]


@accuracy.def_indices
def get_index_range(cfg: AccuracyParameter, x: Arrays) -> Indices:
    return get_class_range(x, cfg.axis, cfg.ignore_label)


@accuracy.def_example
def make_example(cfg: AccuracyParameter, key: jax.Array, x: Arrays) -> Arrays:
    return randomize_labels(key, x, get_index_range(cfg, x))
