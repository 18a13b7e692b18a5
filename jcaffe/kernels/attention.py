"""Entry point for scaled dot-product attention.

``query`` is (N, T, heads, head_dim), and ``key`` and ``value`` are (N, S, heads, head_dim). A
boolean ``mask`` broadcasts to (N, heads, T, S), and is True where a query attends to a key.
"""

import functools
from typing import Any

import jax

from jcaffe.kernels.cuda import attention as cuda
from jcaffe.kernels.dispatch import dispatch_by_platform, estimate_element_count
from jcaffe.kernels.xla import attention as xla


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, is_causal: bool
) -> jax.Array:
    """Compute ``softmax(query @ key.T / sqrt(head_dim)) @ value``: 0 for a fully masked query."""
    return _dispatch_kernel(xla.attend, cuda.attend, is_causal, query, key, value, mask)


def compute_attention_vjp(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    is_causal: bool,
    dy: jax.Array,
) -> tuple[jax.Array, ...]:
    """Compute the gradients of ``query``, ``key`` and ``value`` from that of `attend`'s result."""
    kernels = xla.compute_attention_vjp, cuda.compute_attention_vjp
    return _dispatch_kernel(*kernels, is_causal, query, key, value, mask, dy)


def _dispatch_kernel(default: Any, fused: Any, is_causal: bool, *arrays: Any) -> Any:
    default, fused = (functools.partial(kernel, is_causal=is_causal) for kernel in (default, fused))
    flops = estimate_element_count(*arrays[0].shape, arrays[1].shape[1])
    return dispatch_by_platform(flops, default, default, *arrays, cuda=fused)
