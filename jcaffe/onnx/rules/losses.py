"""The losses and Accuracy, for a net that is exported with its labels."""

import math
from typing import Any, NamedTuple

import numpy as np

from jcaffe.layers import (
    accuracy,
    contrastive_loss,
    euclidean_loss,
    hinge_loss,
    infogain_loss,
    multinomial_loss,
    sigmoid_loss,
    softmax_loss,
)
from jcaffe.layers.axes import canonicalize_axis
from jcaffe.layers.forks import smooth_l1_loss
from jcaffe.layers.labels import MIN_PROBABILITY, LossParameter, resolve_normalization
from jcaffe.onnx.graph import Graph, Size, Value, Values, Weights, multiply_sizes
from jcaffe.onnx.lookup import rule


def sum_elements(g: Graph, x: Value) -> Value:
    return g.op("ReduceSum", x, keepdims=0)


def flatten_bottoms(x: Values) -> tuple[Size, list[Value]]:
    """Return N, and each bottom reshaped to (N, D)."""
    n = multiply_sizes(x[0].shape[:1])
    return n, [bottom.reshape(n, -1) for bottom in x]


def compute_label_mask(g: Graph, labels: Value, ignore_label: int | None) -> Value:
    """Return a float mask that is 0 where the label equals ``ignore_label`` and 1 elsewhere."""
    if ignore_label is None:
        return g.op("Expand", 1.0, g.op("Shape", labels))
    return g.op("Not", g.op("Equal", labels.astype(np.int64), ignore_label)).astype(np.float32)


def normalise_loss(
    g: Graph, cfg: LossParameter, losses: Value, mask: Value, n: Size, default: str = "VALID"
) -> Value:
    sizes = {"FULL": g.op("Size", mask), "VALID": sum_elements(g, mask), "BATCH_SIZE": n, "NONE": 1}
    size = g.op("Max", *g.promote_dtypes(sizes[resolve_normalization(cfg, default)], 1.0))
    return sum_elements(g, losses * mask) / size


class LabelledBatch(NamedTuple):
    """Scores of shape (outer, C, inner); labels and their mask of shape (outer, 1, inner)."""

    scores: Value
    labels: Value
    mask: Value
    is_label: Value  # One-hot, in the shape of the scores.
    outer: Size


def build_labelled_batch(
    g: Graph, x: Values, axis: int | None, ignore_label: int | None = None
) -> LabelledBatch:
    """Pair scores with labels. If ``axis`` is None, each item is flattened to one class axis."""
    shape = x[0].shape
    if axis is None:
        shape, axis = (multiply_sizes(shape[:1]), multiply_sizes(shape[1:])), 1
    axis = canonicalize_axis(axis, len(shape))
    outer, inner = multiply_sizes(shape[:axis]), multiply_sizes(shape[axis + 1 :])
    raw_labels = x[1].reshape(outer, 1, inner)
    mask = compute_label_mask(g, raw_labels, ignore_label)
    labels = (raw_labels * mask).astype(np.int64)
    is_label = g.op("Equal", labels.astype(np.float32), g.arange(shape[axis]).reshape(-1, 1))
    return LabelledBatch(x[0].reshape(outer, shape[axis], inner), labels, mask, is_label, outer)


def gather_at_labels(g: Graph, batch: LabelledBatch, values: Value) -> Value:
    return g.op("GatherElements", values, batch.labels, axis=1)


def append_probabilities(
    g: Graph, loss: Value, batch: LabelledBatch, x: Value, num_tops: int
) -> Values:
    return (loss, g.op("Softmax", batch.scores, axis=1).reshape(*x.shape))[:num_tops]


@rule(softmax_loss.softmax_loss, sharp=True)
def export_softmax_loss(
    g: Graph, cfg: softmax_loss.Config, params: Weights, x: Values, *, num_tops: int
) -> Values:
    batch = build_labelled_batch(g, x, cfg[0].axis, cfg[1].ignore_label)
    negative_log_probs = -gather_at_labels(g, batch, g.op("LogSoftmax", batch.scores, axis=1))
    losses = g.op("Min", negative_log_probs, softmax_loss.MAX_LOSS)
    loss = normalise_loss(g, cfg[1], losses, batch.mask, batch.outer)
    return append_probabilities(g, loss, batch, x[0], num_tops)


@rule(infogain_loss.infogain_loss, sharp=True)
def export_infogain_loss(
    g: Graph, cfg: infogain_loss.InfogainConfig, params: Weights, x: Values, *, num_tops: int
) -> Values:
    batch = build_labelled_batch(g, x, cfg.axis, cfg.loss.ignore_label)
    classes = x[0].shape[cfg.axis]
    matrix = (x[2] if cfg.matrix is None else g.as_value(cfg.matrix)).reshape(classes, classes)
    gains = g.op("Gather", matrix, g.op("Squeeze", batch.labels, [1])).transpose(0, 2, 1)
    negative_log_probs = -g.op("LogSoftmax", batch.scores, axis=1)
    losses = gains * g.op("Min", negative_log_probs, -math.log(MIN_PROBABILITY))
    loss = normalise_loss(g, cfg.loss, losses, batch.mask, batch.outer)
    return append_probabilities(g, loss, batch, x[0], num_tops)


@rule(multinomial_loss.multinomial_loss)
def export_multinomial_loss(g: Graph, cfg: None, params: Weights, x: Values) -> Value:
    batch = build_labelled_batch(g, x, None)
    p = g.op("Max", gather_at_labels(g, batch, batch.scores), MIN_PROBABILITY)
    return -sum_elements(g, g.op("Log", p)) / batch.outer


@rule(hinge_loss.hinge_loss)
def export_hinge_loss(
    g: Graph, cfg: hinge_loss.HingeLossParameter, params: Weights, x: Values
) -> Value:
    batch = build_labelled_batch(g, x, None)
    h = g.op("Relu", 1 + g.op("Where", batch.is_label, -batch.scores, batch.scores))
    return sum_elements(g, h if cfg.norm == "L1" else h * h) / batch.outer


@rule(accuracy.accuracy, sharp=True)
def export_accuracy(
    g: Graph, cfg: accuracy.AccuracyParameter, params: Weights, x: Values, *, num_tops: int
) -> Values:
    batch = build_labelled_batch(g, x, cfg.axis, cfg.ignore_label)
    is_at_least_label = (batch.scores >= gather_at_labels(g, batch, batch.scores)).astype(
        np.float32
    )
    is_correct = g.reduce("Sum", is_at_least_label, [1]) <= cfg.top_k

    def compute_accuracy(mask: Value, *axes: int) -> Value:
        hits, size = (g.reduce("Sum", values, axes, False) for values in (mask * is_correct, mask))
        return hits / g.op("Max", size, 1.0)

    return (
        compute_accuracy(batch.mask, 0, 1, 2),
        compute_accuracy(batch.mask * batch.is_label, 0, 2),
    )[:num_tops]


@rule(sigmoid_loss.sigmoid_loss)
def export_sigmoid_loss(g: Graph, cfg: LossParameter, params: Weights, x: Values) -> Value:
    n, (s, t) = flatten_bottoms(x)
    losses = s * ((s >= 0) - t) + g.op("Softplus", -g.op("Abs", s))
    return normalise_loss(
        g, cfg, losses, compute_label_mask(g, t, cfg.ignore_label), n, "BATCH_SIZE"
    )


@rule(euclidean_loss.euclidean_loss)
def export_euclidean_loss(g: Graph, cfg: None, params: Weights, x: Values) -> Value:
    n, (a, b) = flatten_bottoms(x)
    return g.op("ReduceSumSquare", a - b, keepdims=0) / (2 * n)


@rule(contrastive_loss.contrastive_loss)
def export_contrastive_loss(
    g: Graph, cfg: contrastive_loss.ContrastiveLossParameter, params: Weights, x: Values
) -> Value:
    n, (a, b, flags) = flatten_bottoms(x)
    squared = g.reduce("SumSquare", a - b, [1])
    dissimilar_loss = g.op(
        "Relu", cfg.margin - (squared if cfg.legacy_version else g.op("Sqrt", squared))
    )
    dissimilar_loss = dissimilar_loss if cfg.legacy_version else dissimilar_loss * dissimilar_loss
    return sum_elements(g, g.op("Where", g.op("Abs", flags) >= 1, squared, dissimilar_loss)) / (
        2 * n
    )


@rule(smooth_l1_loss.smooth_l1_loss)
def export_smooth_l1_loss(
    g: Graph, cfg: smooth_l1_loss.SmoothL1LossParameter, params: Weights, x: Values
) -> Value:
    n, (a, b, *weights) = flatten_bottoms(x)
    factors: list[Any] = [*weights, 1, 1]
    d, sigma_squared = g.op("Abs", (a - b) * factors[0]), cfg.sigma**2
    errors = g.op(
        "Where", d < 1 / sigma_squared, d * d * (sigma_squared / 2), d - 0.5 / sigma_squared
    )
    return sum_elements(g, errors * factors[1]) / n
