"""Compiles the programs of a check. For a small layer, compiling takes most of the time."""

import contextvars
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")

# Up to this many input elements, unoptimized machine code costs less than optimizing it.
MAX_UNOPTIMIZED_SIZE = 10_000

# The functions that have run unoptimized, or None where every function must be optimized.
_unoptimized_functions = contextvars.ContextVar[set[Any] | None]("unoptimized", default=None)


def jit_by_size(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return `jax.jit` of ``function``. Within `run_check`, a small one may be unoptimized."""
    optimized = jax.jit(function, **options)
    unoptimized = jax.jit(
        function, compiler_options={"xla_backend_optimization_level": 0}, **options
    )

    def call_function(*args: Any) -> Any:
        functions = _unoptimized_functions.get()
        size = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(args))
        if functions is None or size > MAX_UNOPTIMIZED_SIZE:
            return optimized(*args)
        functions.add(function)
        return unoptimized(*args)

    return call_function


def run_check(
    check: Callable[[], T], has_failed: Callable[[T], Any], rng: np.random.Generator
) -> T:
    """Run ``check`` without LLVM's optimizations, and repeat it with them if it fails.

    Unoptimized code can round two copies of one expression differently, which would fail a correct
    layer that computes in float32 internally. ``rng`` is rewound, so the samples are the same.
    """
    state, functions = rng.bit_generator.state, set[Any]()
    token = _unoptimized_functions.set(functions)
    try:
        result = check()
    finally:
        _unoptimized_functions.reset(token)
    if not (functions and has_failed(result)):
        return result
    rng.bit_generator.state = state
    return check()
