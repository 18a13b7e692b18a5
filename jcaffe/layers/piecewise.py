"""AbsVal, Clip, ELU and Threshold: piecewise-defined activations."""

import jax
import jax.numpy as jnp

from jcaffe.registry import Blobs, layer
from jcaffe.schema import config, field


def compute_abs(x: jax.Array) -> jax.Array:
    """``abs(x)``, written so that autodiff returns Caffe's slope of 0 at 0."""
    return jnp.where(x == 0, 0, abs(x))


@layer("AbsVal", elementwise=True)
def abs_val(cfg: None, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = abs(x)``. The slope at 0 is 0."""
    return compute_abs(x)


@abs_val.def_backward
def abs_val_backward(
    cfg: None, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, dy * jnp.sign(x)


@config("clip_param", 148)
class ClipParameter:
    min: float = field(number=1, label="required")
    max: float = field(number=2, label="required")


@layer("Clip", config=ClipParameter, elementwise=True)
def clip(cfg: ClipParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y`` is ``x``, clamped between ``min`` and ``max``. The slope at a bound is 1."""
    below_max = jnp.where(x > cfg.max, cfg.max, x)
    return jnp.where(below_max < cfg.min, cfg.min, below_max)


@clip.def_backward
def clip_backward(
    cfg: ClipParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, jnp.where((x >= cfg.min) & (x <= cfg.max), dy, 0)


@config("elu_param", 140)
class ELUParameter:
    alpha: float = field(1.0, number=1)


@layer("ELU", config=ELUParameter, elementwise=True)
def elu(cfg: ELUParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = x`` where ``x > 0``, else ``alpha * (exp(x) - 1)``. The slope at 0 is ``alpha``."""
    return jax.nn.elu(x, cfg.alpha)


@elu.def_backward
def elu_backward(
    cfg: ELUParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, jnp.where(x > 0, dy, dy * (y + cfg.alpha))


@config("threshold_param", 128)
class ThresholdParameter:
    threshold: float = field(0.0, number=1)


@layer("Threshold", config=ThresholdParameter, elementwise=True, differentiable=False)
def threshold(cfg: ThresholdParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = 1`` where ``x > threshold``, otherwise 0. It has no gradient."""
    return (x > cfg.threshold).astype(x.dtype)
