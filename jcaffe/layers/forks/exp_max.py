"""NegSquare and ExpMax, with which LiteFlowNet turns distances into a filter's weights."""

import jax
import jax.numpy as jnp

from jcaffe.layers import power
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config


@config("expmax_param")
class ExpMaxParameter:
    base: float = -1.0
    scale: float = 1.0
    shift: float = 0.0


def create_exp_config(cfg: ExpMaxParameter) -> power.ExpParameter:
    """The same settings, for Caffe's Exp."""
    return power.ExpParameter(base=cfg.base, scale=cfg.scale, shift=cfg.shift)


@layer("NegSquare", elementwise=True)
def neg_square(cfg: None, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = -x²``."""
    return -jnp.square(x)


@neg_square.def_backward
def neg_square_backward(
    cfg: None, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, -2 * x * dy


@layer("ExpMax", config=ExpMaxParameter)
def exp_max(
    cfg: ExpMaxParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """Exp of ``x - max(x)``, with the maximum over the channels: a softmax before its division."""
    get_image_shape(x)
    return power.exp(create_exp_config(cfg), params, x - x.max(channel_axis, keepdims=True))


@exp_max.def_backward
def exp_max_backward(
    cfg: ExpMaxParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    _, dx = power.exp_backward(create_exp_config(cfg), params, x, y, dy)
    argmax_mask = jax.nn.one_hot(
        x.argmax(channel_axis), x.shape[channel_axis], axis=channel_axis % 4
    )
    return {}, dx - argmax_mask * dx.sum(channel_axis, keepdims=True)
