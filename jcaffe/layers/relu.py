"""ReLU: the rectifier, plain or leaky."""

import jax
import jax.numpy as jnp

from jcaffe.registry import Blobs, layer
from jcaffe.schema import Engine, config, field


@config("relu_param", 123)
class ReLUParameter:
    negative_slope: float = field(0.0, number=1)
    engine: Engine = field("DEFAULT", number=2)


@layer("ReLU", config=ReLUParameter, elementwise=True)
def relu(cfg: ReLUParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = x`` where ``x > 0``, otherwise ``negative_slope * x``.

    The slope at 0 is ``negative_slope``. NaN passes through.
    """
    return jnp.where(x <= 0, cfg.negative_slope * x if cfg.negative_slope else 0, x)


@relu.def_backward
def backward(
    cfg: ReLUParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    # The next layer keeps y anyway, so reading the sign from it saves keeping x as well.
    is_positive = y > 0 if cfg.negative_slope >= 0 else x > 0
    return {}, jnp.where(is_positive, dy, cfg.negative_slope * dy if cfg.negative_slope else 0)
