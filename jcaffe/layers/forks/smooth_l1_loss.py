"""SmoothL1Loss, from Fast and Faster R-CNN."""

from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.layers.labels import (
    RowMask,
    average_rows,
    check_batch_sizes,
    count_rows,
    flatten_bottom_pair,
)
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import LayerParameter, config, get_block_name


@config("smooth_l1_loss_param")
class SmoothL1LossParameter:
    sigma: float = 1.0


def get_loss_weights(x: Arrays) -> tuple[Any, ...]:
    """The inside and outside weights as (N, D), each 1 if its bottom is absent."""
    if any(weight.size != x[0].size for weight in x[2:]):
        raise ValueError("the weights must have as many values as the first bottom")
    return (
        *(weight.reshape(check_batch_sizes(x), -1).astype(x[0].dtype) for weight in x[2:]),
        1,
        1,
    )[:2]


@layer("SmoothL1Loss", config=SmoothL1LossParameter, bottoms=(2, 4), labels=(2, 3), loss=True)
def smooth_l1_loss(
    cfg: SmoothL1LossParameter, params: Blobs, x: Arrays, *, row_mask: RowMask = None
) -> jax.Array:
    """``sum(outside * f(inside * (a - b))) / N``, for the bottoms a, b, inside and outside.

    ``f(d)`` is ``(sigma * d)² / 2`` where ``|d| < 1 / sigma²``, and ``|d| - 0.5 / sigma²`` beyond.
    """
    (inside, outside), sigma_squared = get_loss_weights(x), cfg.sigma**2
    d = jnp.abs(inside * jnp.subtract(*flatten_bottom_pair(x)))
    errors = jnp.where(d < 1 / sigma_squared, sigma_squared * d * d / 2, d - 0.5 / sigma_squared)
    return average_rows(outside * errors, row_mask)


@smooth_l1_loss.def_setup
def setup(cfg: SmoothL1LossParameter, x: Arrays, *, spec: LayerParameter) -> None:
    if not cfg.sigma > 0:
        raise ValueError(f"sigma must be positive, not {cfg.sigma}")
    if any(get_block_name(type(block)) == "loss_param" for block in spec.blocks):
        raise ValueError(
            "loss_param on this layer comes from R-FCN, whose normalization jcaffe does not have. "
            "Remove it to divide by the batch size, or register that layer with @jcaffe.layer"
        )


@smooth_l1_loss.def_backward
def backward(
    cfg: SmoothL1LossParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    row_mask: RowMask = None,
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    inside, outside = get_loss_weights(x)
    slope = (cfg.sigma**2 * inside * jnp.subtract(*flatten_bottom_pair(x))).clip(-1, 1)
    da = slope * inside * outside * (dy / count_rows(slope, row_mask))
    return {}, (da.reshape(x[0].shape), -da.reshape(x[1].shape), None, None)[: len(x)]
