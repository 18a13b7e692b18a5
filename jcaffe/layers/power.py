"""Power, Exp and Log: each is a function of ``shift + scale * x``."""

import math

import jax
import jax.numpy as jnp

from jcaffe.registry import Blobs, layer
from jcaffe.schema import config, field


@config("power_param", 122)
class PowerParameter:
    power: float = field(1.0, number=1)
    scale: float = field(1.0, number=2)
    shift: float = field(0.0, number=3)


@config("exp_param", 111)
class ExpParameter:
    base: float = field(-1.0, number=1)
    scale: float = field(1.0, number=2)
    shift: float = field(0.0, number=3)


@config("log_param", 134)
class LogParameter:
    base: float = field(-1.0, number=1)
    scale: float = field(1.0, number=2)
    shift: float = field(0.0, number=3)


def apply_affine(cfg: PowerParameter | ExpParameter | LogParameter, x: jax.Array) -> jax.Array:
    """``shift + scale * x``."""
    return cfg.shift + cfg.scale * x if cfg.scale else jnp.full_like(x, cfg.shift)


def raise_to_power(base: jax.Array, exponent: float) -> jax.Array:
    """``base ** exponent``. A small integer exponent becomes a few multiplications."""
    return base ** (int(exponent) if exponent in range(-16, 17) else exponent)


def compute_log_base(cfg: ExpParameter | LogParameter) -> float:
    """The natural logarithm of ``base``, where -1 means e."""
    if cfg.base != -1 and not cfg.base > 0:
        raise ValueError(f"base must be positive, or -1 for e, not {cfg.base:g}")
    return 1.0 if cfg.base == -1 else math.log(cfg.base)


def make_positive_example(
    cfg: PowerParameter | LogParameter, key: jax.Array, x: jax.Array
) -> jax.Array:
    """Inputs for which ``shift + scale * x`` is at least 0.5."""
    return (abs(x) + 0.5 - cfg.shift) / (cfg.scale or 1)


@layer("Power", config=PowerParameter, elementwise=True)
def power(cfg: PowerParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = (shift + scale * x) ** power``."""
    return raise_to_power(apply_affine(cfg, x), cfg.power)


@power.def_backward
def power_backward(
    cfg: PowerParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    if cfg.power * cfg.scale == 0:
        return {}, jnp.zeros_like(x)
    base = apply_affine(cfg, x)
    if cfg.power % 1 == 0:
        reduced_power = raise_to_power(base, cfg.power - 1)
    else:  # Dividing is far faster than a second power. Caffe does not handle a base of 0.
        reduced_power = jnp.where(base == 0, 0 if cfg.power > 1 else jnp.inf, y / base)
    return {}, dy * (cfg.power * cfg.scale) * reduced_power


@power.def_example
def make_power_example(cfg: PowerParameter, key: jax.Array, x: jax.Array) -> jax.Array:
    is_polynomial = cfg.power >= 0 and cfg.power % 1 == 0
    return x if is_polynomial else make_positive_example(cfg, key, x)


@layer("Exp", config=ExpParameter, elementwise=True)
def exp(cfg: ExpParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = base ** (shift + scale * x)``. A ``base`` of -1 means e."""
    return jnp.exp(compute_log_base(cfg) * apply_affine(cfg, x))


@exp.def_backward
def exp_backward(
    cfg: ExpParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, dy * y * (compute_log_base(cfg) * cfg.scale)


@layer("Log", config=LogParameter, elementwise=True)
def log(cfg: LogParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = log(shift + scale * x) / log(base)``. A ``base`` of -1 means e."""
    if cfg.base == 1:
        raise ValueError("base must not be 1")
    return jnp.log(apply_affine(cfg, x)) / compute_log_base(cfg)


@log.def_backward
def log_backward(
    cfg: LogParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return {}, dy * (cfg.scale / compute_log_base(cfg)) / apply_affine(cfg, x)


log.def_example(make_positive_example)
