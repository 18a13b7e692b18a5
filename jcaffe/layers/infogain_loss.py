"""InfogainLoss: a cross-entropy in which a matrix weights every class for each label."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe import formats
from jcaffe.layers.labels import (
    MIN_PROBABILITY,
    LabelledScores,
    LossParameter,
    RowMask,
    check_batch_sizes,
    clamp_straight_through,
    compute_normalizer,
    get_class_range,
    pair_scores_with_labels,
    randomize_labels,
)
from jcaffe.layers.softmax import compute_softmax_vjp
from jcaffe.registry import Arrays, Blobs, Indices, layer
from jcaffe.schema import config, field


@config("infogain_loss_param", 116)
class InfogainLossParameter:
    source: str = field("", number=1)
    axis: int = field(1, number=2)


@dataclasses.dataclass(frozen=True, eq=False)
class InfogainConfig:
    """The result of `setup`. ``matrix`` is None where bottom 2 holds it."""

    axis: int
    loss: LossParameter
    matrix: np.ndarray | None


def gather_infogain_rows(
    cfg: InfogainConfig, x: Arrays, row_mask: RowMask = None
) -> tuple[LabelledScores, jax.Array]:
    """The batch, and each position's row of H as (outer, C, inner): zeros if it is ignored."""
    batch = pair_scores_with_labels(x, cfg.axis, cfg.loss.ignore_label, row_mask)
    matrix = jnp.asarray(x[2] if cfg.matrix is None else cfg.matrix, batch.scores.dtype)
    class_count = batch.scores.shape[1]
    if matrix.size != class_count**2:
        origin = "bottom 2" if cfg.matrix is None else "source"
        raise ValueError(
            f"{class_count} classes need a matrix of {class_count**2} values, "
            f"but {origin} has {matrix.size}"
        )
    rows = matrix.reshape(class_count, class_count)[batch.labels[:, 0]]
    return batch, jnp.where(batch.is_counted, rows.swapaxes(1, 2), 0)


@layer(
    "InfogainLoss",
    config=(InfogainLossParameter, LossParameter),
    bottoms=(2, 3),
    tops=(1, 2),
    labels=(1, 2),
    loss=True,
)
def infogain_loss(
    cfg: InfogainConfig, params: Blobs, x: Arrays, *, num_tops: int = 1, row_mask: RowMask = None
) -> Arrays:
    """``loss = -sum(H[label] * log(p)) / Z``, where ``p`` is the softmax of the scores.

    The bottoms are the scores, with C classes along ``axis``, a label for each position, and
    H (C, C), unless it is in the BlobProto file ``source``. ``Z`` is as in SoftmaxWithLoss.
    A second top is ``p``. The loss clamps ``p`` to at least 1e-20; the gradient is not clamped.
    """
    check_batch_sizes(x)
    batch, rows = gather_infogain_rows(cfg, x, row_mask)
    negative_log_p = clamp_straight_through(
        -jax.nn.log_softmax(batch.scores, axis=1), -math.log(MIN_PROBABILITY)
    )
    loss = (
        (rows * negative_log_p).sum()
        * batch.error_factor
        / compute_normalizer(cfg.loss, batch.is_counted, row_mask=row_mask)
    )
    return (loss, jax.nn.softmax(batch.scores, axis=1).reshape(x[0].shape))[:num_tops]


@infogain_loss.def_setup
def setup(
    cfg: tuple[InfogainLossParameter, LossParameter],
    x: Arrays,
    *,
    root: Path,
    warn: Callable[[str], None],
) -> InfogainConfig:
    infogain_param, loss = cfg
    if loss.normalize is not None:
        raise ValueError("normalize is not supported here: use normalization")
    if len(x) == 3 and infogain_param.source:
        warn("source is ignored, because bottom 2 holds the matrix")
    if len(x) == 2 and not infogain_param.source:
        raise ValueError("the matrix is missing: specify source, or a third bottom")
    return InfogainConfig(
        infogain_param.axis,
        loss,
        None if len(x) == 3 else formats.read_blob(root / infogain_param.source),
    )


@infogain_loss.def_backward
def backward(
    cfg: InfogainConfig,
    params: Blobs,
    x: Arrays,
    y: Arrays,
    dy: Arrays,
    *,
    row_mask: RowMask = None,
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    batch, rows = gather_infogain_rows(cfg, x, row_mask)
    p = jax.nn.softmax(batch.scores, axis=1)
    weight = (
        dy[0]
        * batch.error_factor
        / compute_normalizer(cfg.loss, batch.is_counted, row_mask=row_mask)
    )
    dx = (p * rows.sum(axis=1, keepdims=True) - rows) * weight
    if len(dy) == 2:
        dx += compute_softmax_vjp(p, dy[1].reshape(p.shape), axis=1)
    return {}, (dx.reshape(x[0].shape), None, None)[: len(x)]


@infogain_loss.def_indices
def get_index_range(cfg: InfogainConfig, x: Arrays) -> Indices:
    return get_class_range(x, cfg.axis, cfg.loss.ignore_label)


@infogain_loss.def_example
def make_example(cfg: InfogainConfig, key: jax.Array, x: Arrays) -> Arrays:
    return randomize_labels(key, x, get_index_range(cfg, x))
