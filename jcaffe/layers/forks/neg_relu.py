"""NegReLU, from DispNet, whose disparities are negative."""

import jax

from jcaffe.layers.relu import ReLUParameter, relu
from jcaffe.layers.relu import backward as relu_backward
from jcaffe.registry import Blobs, layer


@layer("NegReLU", config=ReLUParameter, elementwise=True)
def neg_relu(cfg: ReLUParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = -relu(-x)``: keeps negative values, and scales the others by ``negative_slope``."""
    return -relu(cfg, params, -x)


@neg_relu.def_backward
def backward(
    cfg: ReLUParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, relu_backward(cfg, params, -x, -y, dy)[1]
