"""Scaled dot-product attention, from matrix products. `kernels.attention` gives the shapes.

The scores are the largest arrays, so the scale and the softmax's divisor are applied to others.
"""

import jax
import jax.numpy as jnp

from jcaffe.kernels.cpu.scheduling import materialize_on_cpu


def compute_powers(
    query: jax.Array, key: jax.Array, mask: jax.Array | None, is_causal: bool
) -> tuple[jax.Array, jax.Array]:
    """Return the softmax's numerators, (N, heads, T, S), and divisors, (N, T, heads, 1)."""
    dtype = jnp.promote_types(query.dtype, jnp.float32)
    query = query * query.shape[-1] ** -0.5
    scores = jnp.einsum("nthd,nshd->nhts", query, key, preferred_element_type=dtype)
    allowed = mask
    if is_causal:
        triangle = jnp.tri(query.shape[1], key.shape[1], dtype=bool)
        allowed = triangle if mask is None else mask & triangle
    if allowed is not None:
        scores = jnp.where(allowed, scores, -jnp.inf)
    # With a finite maximum, a fully masked row has powers of 0. Any other row sums to at least 1.
    maximum = jax.lax.stop_gradient(scores).max(-1, keepdims=True, initial=jnp.finfo(dtype).min)
    powers = jnp.exp(scores - maximum)
    total = powers.sum(-1, keepdims=True).swapaxes(1, 2)
    return powers, jnp.where(total == 0, 1, total)


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, *, is_causal: bool
) -> jax.Array:
    """Return each query's weighted mean of ``value``."""
    powers, total = compute_powers(query, key, mask, is_causal)
    sums = jnp.einsum(
        "nhts,nshd->nthd", powers.astype(value.dtype), value, preferred_element_type=total.dtype
    )
    return (sums / total).astype(value.dtype)


def compute_attention_vjp(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    dy: jax.Array,
    *,
    is_causal: bool,
) -> tuple[jax.Array, ...]:
    """Return the gradients of the ``query``, ``key`` and ``value`` of `attend`."""
    powers, total = compute_powers(query, key, mask, is_causal)
    y = attend(query, key, value, mask, is_causal=is_causal)
    dsums = (dy / total).astype(dy.dtype)
    dpowers = jnp.einsum("nthd,nshd->nhts", dsums, value, preferred_element_type=total.dtype)
    dtotal = -(dsums * y.astype(total.dtype)).sum(-1, keepdims=True).swapaxes(1, 2)
    dscores = (powers * (materialize_on_cpu(dpowers) + dtotal)).astype(query.dtype)
    scale = query.shape[-1] ** -0.5
    return (
        jnp.einsum("nhts,nshd->nthd", dscores, key) * scale,
        jnp.einsum("nhts,nthd->nshd", dscores, query) * scale,
        jnp.einsum("nhts,nthd->nshd", powers.astype(dy.dtype), dsums),
    )
