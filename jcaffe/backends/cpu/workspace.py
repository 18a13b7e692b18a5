"""Keeps a compiled program's scratch memory allocated between calls.

On a CPU, XLA allocates a program's scratch memory on every call, and the page faults take a quarter
of a training step. But XLA stores temporaries in any donated buffer that is not live. So the
program takes donated buffers that it never reads and writes only at its end, and each call passes
them to the next.
"""

import ctypes
import math
import platform
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe._utils.cached_jit import CachedJit, load_or_compute
from jcaffe._utils.garbage_collection import pause_collection
from jcaffe._utils.tracing import is_outermost, platform_is_known
from jcaffe.backends.cpu.buffer_estimation import estimate_buffer_sizes
from jcaffe.graph.ir import Plan
from jcaffe.kernels.cpu.scheduling import add_control_dependency, materialize_array

# In 4-byte elements. The C allocator already reuses a small program's memory.
MIN_BUFFER_ELEMENTS = 2**16
MIN_WORKSPACE_ELEMENTS = 2**22


class Workspace:
    """Buffers for the temporaries of an optimised plan's forward and backward pass."""

    def __init__(self, plan: Plan) -> None:
        self._blob_size = sum(
            math.prod(plan.shapes[top]) for node in plan.nodes for top in node.tops
        )
        self._weight_size = sum(math.prod(ref.shape) for ref in plan.parameter_refs)
        self._built_input_sizes = {
            name: math.prod(plan.shapes[blob]) for name, blob in plan.inputs.items()
        }
        self._free_buffers: dict[tuple[int, ...], list[jax.Array]] = {}

    def jit(
        self, function: Callable[..., Any], donate_argnums: tuple[int, ...] = ()
    ) -> Callable[..., Any]:
        """`jax.jit` of ``function(weights, inputs, *rest)``."""
        call_directly = CachedJit(function, donate_argnums=donate_argnums)
        traced_once = CachedJit(function)  # The estimate and the program share its jaxpr.
        call_with_workspace = jit_with_buffers(traced_once, donate_argnums)
        sizes_by_input_shapes: dict[Any, tuple[int, ...]] = {}

        def call_function(weights: Any, inputs: Mapping[str, Any], *rest: Any) -> Any:
            args = [weights, inputs, *rest]
            if self._is_small(inputs) or not is_outermost():
                return call_directly(*args)
            shapes = tuple(map(np.shape, jax.tree.leaves(inputs)))
            if (sizes := sizes_by_input_shapes.get(shapes)) is None:
                # The context of a call of `CachedJit`, which is in the key of JAX's caches.
                with pause_collection(), platform_is_known(jax.default_backend() == "cpu"):
                    sizes = _compute_buffer_sizes(traced_once, args, not donate_argnums)
                    _compile_and_trim_heap(call_with_workspace, _allocate_buffers(sizes), *args)
                # XLA copies a donated array that is in NumPy's memory, as loaded weights are. So
                # copy it before the workspace is resident.
                for index in donate_argnums:
                    args[index] = _take_ownership(args[index])
                sizes_by_input_shapes[shapes] = sizes
            # Removed while in use, so that another thread or a failed call allocates new buffers.
            buffers = self._free_buffers.pop(sizes, None) or _allocate_buffers(sizes)
            self._free_buffers = {}
            buffers, result = call_with_workspace(buffers, *args)
            self._free_buffers = {sizes: buffers}
            return result

        return call_function

    def _is_small(self, inputs: Mapping[str, Any]) -> bool:
        """Whether the blobs, their gradients and the weights' gradients need no workspace."""
        input_size = sum(
            np.size(inputs[name]) for name in self._built_input_sizes if name in inputs
        )
        scale = input_size / max(sum(self._built_input_sizes.values()), 1)
        return 2 * self._blob_size * scale + self._weight_size < MIN_WORKSPACE_ELEMENTS


def jit_with_buffers(function: Callable[..., Any], donate_argnums: tuple[int, ...]) -> Any:
    """The compiled ``(buffers, *args) -> (buffers, function(*args))``."""

    def call_with_workspace(buffers: list[jax.Array], *args: Any) -> Any:
        result = materialize_array(function(*args))
        # Each buffer gets a distinct value; otherwise XLA fills one and copies it.
        fill_value = add_control_dependency(0, _create_dependency(result)).astype(np.uint32)
        return [jnp.full_like(buffer, fill_value + i) for i, buffer in enumerate(buffers)], result

    donated = (0, *(index + 1 for index in donate_argnums))
    return CachedJit(call_with_workspace, donate_argnums=donated, keep_unused=True)


def _compute_buffer_sizes(
    function: Callable[..., Any], args: Sequence[Any], reuses_outputs: bool
) -> tuple[int, ...]:
    """Return the number of 4-byte elements in each buffer for ``function(*args)``."""
    types = jax.eval_shape(lambda *args: args, *args)

    def estimate_sizes() -> tuple[int, ...]:
        jaxpr = jax.make_jaxpr(function)(*types).jaxpr
        byte_counts = estimate_buffer_sizes(jaxpr, 4 * MIN_BUFFER_ELEMENTS, reuses_outputs)
        sizes = [-(-count // 4) for count in byte_counts]
        # Each buffer takes time to compile, so the smallest are left to the C allocator.
        return tuple(
            size for i, size in enumerate(sizes) if sum(sizes[i:]) > MIN_WORKSPACE_ELEMENTS // 2
        )

    return load_or_compute(estimate_sizes, *args)


def _compile_and_trim_heap(function: CachedJit, *args: Any) -> None:
    """Compile ``function``, and return the compiler's freed memory to the operating system."""
    if isinstance(program := function.get_program(*args), jax.stages.Wrapped):
        program.lower(*args).compile()
    if platform.libc_ver()[0] == "glibc":  # Only glibc retains it, and has this function.
        ctypes.CDLL(None).malloc_trim(0)


_take_ownership = CachedJit(lambda tree: tree, donate_argnums=0)


def _create_dependency(tree: Any) -> jax.Array:
    """A scalar that depends on every floating-point array in ``tree``."""
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating) and x.size]
    return sum((x[(0,) * x.ndim] for x in floats), jnp.zeros(()))


def _allocate_buffers(sizes: Sequence[int]) -> list[Any]:
    """Return zeros that are not resident in memory until a program is called with them."""
    return [np.zeros(size, np.uint32) for size in sizes]
