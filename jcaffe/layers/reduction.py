"""Reduction: reduces ``axis`` and all later axes."""

import math
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp

from jcaffe.layers.axes import canonicalize_axis
from jcaffe.layers.labels import RowMask, count_rows
from jcaffe.layers.piecewise import compute_abs
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, layer
from jcaffe.schema import Enum, config, field

Operation = Annotated[Literal["SUM", "ASUM", "SUMSQ", "MEAN"], Enum("ReductionOp", (1, 2, 3, 4))]


@config("reduction_param", 136)
class ReductionParameter:
    operation: Operation = field("SUM", number=1)
    axis: int = field(0, number=2)
    coeff: float = field(1.0, number=3)


def get_axes_and_divisor(
    cfg: ReductionParameter, x: jax.Array, row_mask: RowMask = None
) -> tuple[tuple[int, ...], Any]:
    """The axes that are summed, and the divisor of the sum."""
    first = canonicalize_axis(cfg.axis, x.ndim)
    sizes = (count_rows(x, row_mask), *x.shape[1:])[first:]
    return tuple(range(first, x.ndim)), math.prod(sizes) if cfg.operation == "MEAN" else 1


@layer("Reduction", config=ReductionParameter)
def reduction(
    cfg: ReductionParameter, params: Blobs, x: jax.Array, *, row_mask: RowMask = None
) -> jax.Array:
    """``coeff`` times the sum, sum of magnitudes, sum of squares or mean, from ``axis`` on.

    The top has the shape ``x.shape[:axis]``, so by default it is a scalar. It is at least float32.
    """
    (axes, count), x = get_axes_and_divisor(cfg, x, row_mask), promote_to_float32(x)
    terms = compute_abs(x) if cfg.operation == "ASUM" else x * x if cfg.operation == "SUMSQ" else x
    return cfg.coeff * terms.sum(axes) / count


@reduction.def_backward
def backward(
    cfg: ReductionParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    row_mask: RowMask = None,
) -> tuple[Blobs, jax.Array]:
    axes, count = get_axes_and_divisor(cfg, x, row_mask)
    slope = {"ASUM": jnp.sign(x), "SUMSQ": 2 * x}.get(cfg.operation, jnp.ones_like(x))
    return {}, slope * jnp.expand_dims(cfg.coeff * dy / count, axes)
