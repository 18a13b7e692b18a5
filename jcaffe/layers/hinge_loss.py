"""HingeLoss: the loss of one-versus-all support vector machines."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp

from jcaffe.layers.labels import (
    RowMask,
    count_rows,
    flatten_scores,
    get_flat_class_range,
    mask_rows,
    pair_scores_with_labels,
    randomize_labels,
)
from jcaffe.registry import Arrays, Blobs, Indices, layer
from jcaffe.schema import Enum, config, field


@config("hinge_loss_param", 114)
class HingeLossParameter:
    norm: Annotated[Literal["L1", "L2"], Enum("Norm", (1, 2))] = field("L1", number=1)


def compute_hinge_terms(
    x: Arrays, row_mask: RowMask = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """``h`` and ``sign`` as (N, C, 1), and 1 / N."""
    batch = pair_scores_with_labels(flatten_scores(x), axis=1)
    sign = jnp.where(batch.is_label, 1, -1).astype(batch.scores.dtype)
    h = mask_rows(jax.nn.relu(1 - sign * batch.scores), row_mask)
    return h, sign, batch.error_factor / count_rows(sign, row_mask)


@layer("HingeLoss", config=HingeLossParameter, bottoms=2, labels=(1,), loss=True)
def hinge_loss(
    cfg: HingeLossParameter, params: Blobs, x: Arrays, *, row_mask: RowMask = None
) -> jax.Array:
    """``sum(h) / N`` for L1 and ``sum(h ** 2) / N`` for L2, with ``h = max(0, 1 - sign * s)``.

    The bottoms are the scores ``s`` (N, C) and N labels. ``sign`` is 1 at the label and -1
    elsewhere. A score exactly at the margin gets no gradient.
    """
    h, _, inverse_row_count = compute_hinge_terms(x, row_mask)
    return (h if cfg.norm == "L1" else h * h).sum() * inverse_row_count


@hinge_loss.def_backward
def backward(
    cfg: HingeLossParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    row_mask: RowMask = None,
) -> tuple[Blobs, tuple[jax.Array, None]]:
    h, sign, inverse_row_count = compute_hinge_terms(x, row_mask)
    slope = h > 0 if cfg.norm == "L1" else 2 * h
    return {}, ((-sign * slope * (dy * inverse_row_count)).reshape(x[0].shape), None)


@hinge_loss.def_indices
def get_index_range(cfg: HingeLossParameter, x: Arrays) -> Indices:
    return get_flat_class_range(x)


@hinge_loss.def_example
def make_example(cfg: HingeLossParameter, key: jax.Array, x: Arrays) -> Arrays:
    return randomize_labels(key, x, get_index_range(cfg, x))
