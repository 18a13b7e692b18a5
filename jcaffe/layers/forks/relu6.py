"""ReLU6, from the ports of MobileNet."""

import jax
import jax.numpy as jnp

from jcaffe.registry import Blobs, layer
from jcaffe.schema import Engine, config


@config("relu6_param")
class ReLU6Parameter:
    negative_slope: float = 0.0
    engine: Engine = "DEFAULT"


@layer("ReLU6", config=ReLU6Parameter, elementwise=True)
def relu6(cfg: ReLU6Parameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = min(x, 6)`` where ``x > 0``, otherwise ``negative_slope * x``."""
    below = cfg.negative_slope * x if cfg.negative_slope else 0
    return jnp.where(x <= 0, below, jnp.where(x >= 6, 6, x))


@relu6.def_backward
def backward(
    cfg: ReLU6Parameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, jnp.where(x <= 0, cfg.negative_slope * dy, jnp.where(x >= 6, 0, dy))


@relu6.def_example
def create_example(cfg: ReLU6Parameter, key: jax.Array, x: jax.Array) -> jax.Array:
    return 6 * x  # So that some values exceed 6.
