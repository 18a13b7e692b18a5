"""Arithmetic that stays accurate under bfloat16, and finite under autodiff."""

import jax
import jax.numpy as jnp


def promote_to_float32(x: jax.Array) -> jax.Array:
    """``x`` in float32, unless its dtype is wider. Used for sums, statistics and indices."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def safe_sqrt(x: jax.Array) -> jax.Array:
    """``sqrt(x)``, for which autodiff returns a slope of 0 at 0 instead of infinity."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))
