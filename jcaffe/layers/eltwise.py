"""Eltwise: the sum, product or maximum of several blobs."""

import functools
import operator
from collections.abc import Callable
from typing import Annotated, Literal

import jax
import jax.numpy as jnp

from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import Enum, config, field


@config("eltwise_param", 110)
class EltwiseParameter:
    operation: Annotated[Literal["PROD", "SUM", "MAX"], Enum("EltwiseOp")] = field("SUM", number=1)
    coeff: tuple[float, ...] = field((), number=2)
    stable_prod_grad: bool = field(True, number=3)


def get_tie_order(bottom_count: int) -> list[int]:
    """Bottom indices in tie-breaking order. In Caffe, bottom 1 has priority over bottom 0."""
    return [1, 0, *range(2, bottom_count)]


@layer("Eltwise", config=EltwiseParameter, bottoms=(1, None), elementwise=True)
def eltwise(cfg: EltwiseParameter, params: Blobs, x: Arrays) -> jax.Array:
    """``sum(coeff[i] * x[i])``, the product or the maximum of bottoms that have one shape.

    Among equal maxima, one receives the gradient: bottom 1, then 0, then 2 and onward.
    ``stable_prod_grad`` has no effect, since the product's gradient never divides. As in
    FlowNet, a SUM may have just one bottom, which its ``coeff`` scales.
    """
    for i, other in enumerate(x):
        if other.shape != x[0].shape:
            raise ValueError(
                f"the bottoms need one shape, but bottom 0 is {x[0].shape} "
                f"and bottom {i} is {other.shape}"
            )
    if cfg.operation == "PROD":
        return functools.reduce(operator.mul, x)
    if cfg.operation == "MAX":
        ordered = (x[i] for i in get_tie_order(len(x)))
        return functools.reduce(
            lambda maximum, other: jnp.where(other > maximum, other, maximum), ordered
        )
    return functools.reduce(operator.add, map(operator.mul, cfg.coeff, x) if cfg.coeff else x)


@eltwise.def_setup
def setup(cfg: EltwiseParameter, x: Arrays, *, warn: Callable[[str], None]) -> None:
    if len(x) == 1 and not (cfg.operation == "SUM" and cfg.coeff):
        raise ValueError("takes at least 2 bottoms, unless it is a SUM with a coeff")
    if cfg.coeff and len(cfg.coeff) != len(x):
        raise ValueError(f"coeff is given {len(cfg.coeff)} times, for {len(x)} bottoms")
    if cfg.coeff and cfg.operation == "PROD":
        raise ValueError("coeff requires the operation SUM, not PROD")
    if cfg.coeff and cfg.operation == "MAX":
        warn("coeff is ignored, because the operation is MAX")


@eltwise.def_backward
def backward(
    cfg: EltwiseParameter, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, Arrays]:
    if cfg.operation == "SUM":
        return {}, tuple(c * dy for c in cfg.coeff) or (dy,) * len(x)
    if cfg.operation == "PROD":
        others = (x[:i] + x[i + 1 :] for i in range(len(x)))
        return {}, tuple(functools.reduce(operator.mul, factors, dy) for factors in others)
    dx = list(x)
    for i in get_tie_order(len(x)):
        dx[i], dy = jnp.where(x[i] == y, dy, 0), jnp.where(x[i] == y, 0, dy)
    return {}, tuple(dx)
