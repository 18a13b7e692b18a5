"""Mish, from the ports of YOLOv4."""

import jax
import jax.numpy as jnp

from jcaffe.registry import Blobs, layer


def compute_gate(x: jax.Array) -> jax.Array:
    """``tanh(log(1 + exp(x)))``, with one exponential and no logarithm. Past 20 it rounds to 1."""
    e = jnp.exp(jnp.minimum(x, 20))
    return e * (e + 2) / (e * (e + 2) + 2)


@layer("Mish", elementwise=True)
def mish(cfg: None, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = x * tanh(log(1 + exp(x)))``."""
    return x * compute_gate(x)


@mish.def_backward
def backward(
    cfg: None, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    # This is the derivative at x. The fork evaluates it at y, which is not the gradient.
    t = compute_gate(x)
    return {}, dy * (t + x * (1 - t * t) * jax.nn.sigmoid(x))
