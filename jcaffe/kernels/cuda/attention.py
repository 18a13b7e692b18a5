"""cuDNN's fused attention, which never stores the (T, S) scores."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.kernels.xla import attention as xla

MIN_COMPUTE_CAPABILITY = 8.0
MAX_HEAD_DIM = 128


def get_compute_capability() -> float:
    """Return the lowest compute capability of the local devices, which is 0 without a GPU."""
    return min(float(getattr(device, "compute_capability", 0)) for device in jax.local_devices())


def supports_arguments(query: jax.Array, key: jax.Array, value: jax.Array, mask: Any) -> bool:
    """Return whether cuDNN has both passes for these arrays. Call it only on the CUDA platform."""
    if mask is not None or any(map(jax.export.is_symbolic_dim, query.shape + key.shape)):
        return False
    _, length, _, head_dim = query.shape
    return (
        query.dtype in (jnp.bfloat16, jnp.float16)
        and query.dtype == key.dtype == value.dtype
        and query.shape == key.shape
        and query.size > 0
        and length % 2 == 0
        and head_dim % 8 == 0
        and head_dim <= MAX_HEAD_DIM
        and jax.sharding.get_abstract_mesh().empty
        and get_compute_capability() >= MIN_COMPUTE_CAPABILITY
    )


def attend(
    query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None, *, is_causal: bool
) -> jax.Array:
    """Compute `xla.attend` with cuDNN, if it supports the arguments."""

    def call_fused(
        query: jax.Array, key: jax.Array, value: jax.Array, mask: jax.Array | None
    ) -> jax.Array:
        return _call_cudnn(query, key, value, is_causal=is_causal)

    reference = functools.partial(xla.attend, is_causal=is_causal)
    return _select_kernel(call_fused, reference, query, key, value, mask)


def compute_attention_vjp(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    dy: jax.Array,
    *,
    is_causal: bool,
) -> tuple[jax.Array, ...]:
    """Compute `xla.compute_attention_vjp` with cuDNN, if it supports the arguments."""

    def call_fused(query: Any, key: Any, value: Any, mask: jax.Array | None, dy: Any) -> Any:
        # JAX exposes cuDNN's backward kernel only as the derivative of its forward kernel.
        return jax.vjp(functools.partial(_call_cudnn, is_causal=is_causal), query, key, value)[1](
            dy
        )

    reference = functools.partial(xla.compute_attention_vjp, is_causal=is_causal)
    return _select_kernel(call_fused, reference, query, key, value, mask, dy)


def _call_cudnn(query: jax.Array, key: jax.Array, value: jax.Array, is_causal: bool) -> jax.Array:
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=is_causal, implementation="cudnn"
    )


def _select_kernel(fused: Callable[..., Any], reference: Callable[..., Any], *arrays: Any) -> Any:
    if not supports_arguments(*arrays[:4]):
        return reference(*arrays)
    # cuDNN has no forward mode or second derivative, so JAX differentiates the reference instead.
    kernel = jax.custom_jvp(fused)
    kernel.defjvp(lambda primals, tangents: jax.jvp(reference, primals, tangents))
    return kernel(*arrays)
