"""GELU: the Gaussian error linear unit."""

import math

import jax
import jax.numpy as jnp

from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config

# The approximation is ``erf(x / sqrt(2)) = tanh(TANH_SCALE * (x + CUBIC_COEFFICIENT * x³))``.
TANH_SCALE = math.sqrt(2 / math.pi)
CUBIC_COEFFICIENT = 0.044715


@config("gelu_param")
class GELUParameter:
    approximate: bool = False


def compute_gate(cfg: GELUParameter, x: jax.Array) -> jax.Array:
    """The standard normal distribution function of ``x``, or its approximation."""
    if cfg.approximate:
        return 0.5 + 0.5 * jnp.tanh(TANH_SCALE * x * (1 + CUBIC_COEFFICIENT * x * x))
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))


@layer("GELU", config=GELUParameter, elementwise=True)
def gelu(cfg: GELUParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = x * (1 + erf(x / sqrt(2))) / 2``.

    ``approximate`` replaces the ``erf`` with ``tanh(sqrt(2 / π) * (x + 0.044715 * x³))``, which is
    the default of ``jax.nn.gelu``.
    """
    return (x * compute_gate(cfg, promote_to_float32(x))).astype(x.dtype)


@gelu.def_backward
def backward(
    cfg: GELUParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    x = promote_to_float32(x)
    gate = compute_gate(cfg, x)
    if cfg.approximate:
        slope = 2 * gate * (1 - gate) * TANH_SCALE * (1 + 3 * CUBIC_COEFFICIENT * x * x)
    else:
        slope = jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return {}, dy * (gate + x * slope)
