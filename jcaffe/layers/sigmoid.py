"""Sigmoid and related activations: TanH, Swish and BNLL."""

import jax
import jax.numpy as jnp

from jcaffe.registry import Blobs, layer
from jcaffe.schema import Engine, config, field


@config("sigmoid_param", 124)
class SigmoidParameter:
    engine: Engine = field("DEFAULT", number=1)


@layer("Sigmoid", config=SigmoidParameter, elementwise=True)
def sigmoid(cfg: SigmoidParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = 1 / (1 + exp(-x))``."""
    return jax.nn.sigmoid(x)


@sigmoid.def_backward
def sigmoid_backward(
    cfg: SigmoidParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, dy * y * (1 - y)


@config("tanh_param", 127)
class TanHParameter:
    engine: Engine = field("DEFAULT", number=1)


@layer("TanH", config=TanHParameter, elementwise=True)
def tanh(cfg: TanHParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = tanh(x)``."""
    return jnp.tanh(x)


@tanh.def_backward
def tanh_backward(
    cfg: TanHParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, dy * (1 - y) * (1 + y)


@config("swish_param", 147)
class SwishParameter:
    beta: float = field(1.0, number=1)


@layer("Swish", config=SwishParameter, elementwise=True)
def swish(cfg: SwishParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = x * sigmoid(beta * x)``."""
    return x * jax.nn.sigmoid(cfg.beta * x)


@swish.def_backward
def swish_backward(
    cfg: SwishParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    gate = jax.nn.sigmoid(cfg.beta * x)
    return {}, dy * (gate + cfg.beta * y * (1 - gate))


@layer("BNLL", elementwise=True)
def bnll(cfg: None, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = log(1 + exp(x))``, also called softplus. It does not overflow."""
    return jax.nn.softplus(x)


@bnll.def_backward
def bnll_backward(
    cfg: None, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, dy * jax.nn.sigmoid(x)
