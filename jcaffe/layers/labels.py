"""Class labels and ``loss_param``, shared by the loss layers and Accuracy."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jcaffe.layers.axes import canonicalize_axis
from jcaffe.registry import Indices
from jcaffe.schema import Enum, config, field

Normalization = Annotated[Literal["FULL", "VALID", "BATCH_SIZE", "NONE"], Enum("NormalizationMode")]
RowMask = jax.Array | None  # (N,), False for padded rows, whose values are zero.

MIN_PROBABILITY = 1e-20  # The clamp of InfogainLoss and MultinomialLogisticLoss.


@config("loss_param", 101)
class LossParameter:
    ignore_label: int | None = field(None, number=1)
    normalization: Normalization | None = field(None, number=3, proto_default="VALID")
    normalize: bool | None = field(None, number=2)


def resolve_normalization(cfg: LossParameter, default: str) -> str:
    """``normalization`` if it is set, otherwise the mode that the legacy ``normalize`` implies."""
    legacy = default if cfg.normalize is None else "VALID" if cfg.normalize else "BATCH_SIZE"
    return cfg.normalization or legacy


def compute_normalizer(
    cfg: LossParameter, is_counted: jax.Array, default: str = "VALID", row_mask: RowMask = None
) -> jax.Array:
    """The divisor of a summed loss. ``is_counted`` is (outer, ...), and False where ignored."""
    outer = count_rows(is_counted, row_mask)
    full = outer * math.prod(is_counted.shape[1:])
    sizes = {"FULL": full, "VALID": is_counted.sum(), "BATCH_SIZE": outer, "NONE": 1}
    return jnp.maximum(jnp.asarray(sizes[resolve_normalization(cfg, default)]), 1)


def count_rows(x: jax.Array, row_mask: RowMask) -> Any:
    """The length of ``x`` without its padding. Each item of ``row_mask`` may span several rows."""
    return x.shape[0] if row_mask is None else row_mask.sum() * (len(x) // len(row_mask))


def mask_rows(x: jax.Array, row_mask: RowMask) -> jax.Array:
    """``x`` with zeros, or False, in its padding."""
    if row_mask is None:
        return x
    items = x.reshape(len(row_mask), -1)
    return jnp.where(row_mask[:, None], items, jnp.zeros_like(items)).reshape(x.shape)


def average_rows(x: jax.Array, row_mask: RowMask) -> jax.Array:
    """The sum of ``x`` divided by its number of rows, both without the padding."""
    return mask_rows(x, row_mask).sum() / count_rows(x, row_mask)


def check_batch_sizes(x: Sequence[jax.Array]) -> int:
    """N, on which the first two bottoms of a loss must agree. A scalar is a batch of one."""
    first, second = (math.prod(bottom.shape[:1]) for bottom in x[:2])
    if first != second:
        raise ValueError(f"the first two bottoms need one batch size, not {first} and {second}")
    return first


def flatten_bottom_pair(x: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The first two bottoms as (N, D), for a loss that compares them value by value."""
    n, size = check_batch_sizes(x), math.prod(x[0].shape[1:])
    if x[1].size != x[0].size:
        raise ValueError(
            f"the first two bottoms need as many values each, not {x[0].size} and {x[1].size}"
        )
    return x[0].reshape(n, size), x[1].reshape(n, size)


class LabelledScores(NamedTuple):
    """Scores viewed as (outer, C, inner), and for each position, as (outer, 1, inner), its label.

    ``is_counted`` is False where the label is ignored. ``error_factor`` is 1, or NaN if any label
    is out of range, so that multiplying by it propagates the error to a result.
    """

    scores: jax.Array
    labels: jax.Array
    is_counted: jax.Array
    error_factor: jax.Array

    @property
    def is_label(self) -> jax.Array:
        """The labels, one-hot, in the shape of the scores."""
        return self.labels == jnp.arange(self.scores.shape[1], dtype=jnp.int32)[:, None]

    def gather_at_labels(self, values: jax.Array) -> jax.Array:
        """Select each position's labelled class from (outer, C, inner) ``values``."""
        return jnp.take_along_axis(values, self.labels, axis=1, mode="clip")


def get_class_range(x: Sequence[jax.Array], axis: int, ignore: int | None = None) -> Indices:
    """Bottom 1 holds indices into ``axis`` of bottom 0."""
    return Indices(1, x[0].shape[canonicalize_axis(axis, x[0].ndim)], ignore)


def pair_scores_with_labels(
    x: Sequence[jax.Array], axis: int, ignore: int | None = None, row_mask: RowMask = None
) -> LabelledScores:
    """Pair the scores in bottom 0, whose classes lie along ``axis``, with the labels in 1."""
    scores, axis = x[0], canonicalize_axis(axis, x[0].ndim)
    outer, inner = math.prod(scores.shape[:axis]), math.prod(scores.shape[axis + 1 :])
    if x[1].size != outer * inner:
        raise ValueError(
            f"scores of shape {scores.shape} with classes on axis {axis} need {outer * inner} "
            f"labels, not {x[1].size}"
        )
    labels, is_counted, is_invalid = get_class_range(x, axis, ignore).decode_values(
        x[1].reshape(outer, 1, inner)
    )
    is_counted = mask_rows(is_counted, row_mask)
    error_factor = jnp.where(is_invalid.any(), jnp.nan, jnp.ones((), scores.dtype))
    return LabelledScores(
        scores.reshape(outer, scores.shape[axis], inner), labels, is_counted, error_factor
    )


def flatten_scores(x: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The bottoms of a loss that has one label per item: scores (N, C), and the labels."""
    return x[0].reshape(check_batch_sizes(x), math.prod(x[0].shape[1:])), x[1]


def get_flat_class_range(x: Sequence[jax.Array]) -> Indices:
    """Bottom 1 holds indices into the rows of `flatten_scores`."""
    return Indices(1, math.prod(x[0].shape[1:]))


def randomize_labels(
    key: jax.Array, x: Sequence[jax.Array], rule: Indices
) -> tuple[jax.Array, ...]:
    """The bottoms, with valid indices drawn for the one that ``rule`` describes."""
    original = x[rule.bottom]
    labels = jax.random.randint(key, original.shape, 0, rule.size, jnp.int32).astype(original.dtype)
    return (*x[: rule.bottom], labels, *x[rule.bottom + 1 :])


def clamp_straight_through(value: jax.Array, limit: float) -> jax.Array:
    """``min(value, limit)``, with the gradient of ``value``: Caffe clamps only the loss itself."""
    zero = jnp.where(jnp.isinf(value), 0, value - jax.lax.stop_gradient(value))
    return jnp.where(value > limit, limit + zero, value)
