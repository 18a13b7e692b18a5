"""Predicates that distinguish eager execution from JAX tracing."""

from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _UNTRACED_STATE = get_opaque_trace_state()

# True while a trace is made only for its types, so that its values may be placeholders.
types_only = jax.make_user_context(False)
# True while a trace is certain to be lowered for the default device, and for no other platform.
platform_is_known = jax.make_user_context(False)


def is_traced(value: Any) -> bool:
    """Whether ``value`` is a tracer of a JAX transformation."""
    return isinstance(value, jax.core.Tracer)


def is_eager(tree: Any) -> bool:
    """Whether every array in ``tree`` is concrete, as in a direct call or under `jax.grad`.

    Under `jax.jit` and `jax.lax.scan` it is False even for constants, whose results are traced.
    """
    if is_outermost():
        return True
    if any(is_traced(x) and x.to_concrete_value() is None for x in jax.tree.leaves(tree)):
        return False
    return not is_traced(jax.lax.full((), 0) + 0)


def is_outermost() -> bool:
    """Whether no JAX transformation encloses this call."""
    return get_opaque_trace_state() == _UNTRACED_STATE
