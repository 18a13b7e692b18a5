"""Runs inference with frozen weights, precomputing the operations that depend only on them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jcaffe._utils.cached_jit import CachedJit, get_call_signature, load_or_compute
from jcaffe._utils.garbage_collection import pause_collection
from jcaffe.backends import Backend
from jcaffe.graph.axis_analysis import changes_state
from jcaffe.graph.ir import Node, ParameterTree, Plan
from jcaffe.kernels.dispatch import force_platform
from jcaffe.registry import Blobs
from jcaffe.runtime.cache import ProgramCache
from jcaffe.runtime.constant_folding import ConstantFolder, FoldedFunction
from jcaffe.runtime.executor import ExecutionResult, run_nodes
from jcaffe.runtime.options import ExecutionOptions


class FrozenPartition:
    """Runs a plan that has no eager layer, with one program for each set of input shapes."""

    def __init__(
        self, plan: Plan, mode: ExecutionOptions, backend: Backend, constant_folder: ConstantFolder
    ) -> None:
        self._plan, self._backend, self._constant_folder = plan, backend, constant_folder
        self._mode = dataclasses.replace(mode, use_custom_backward=False)
        self._programs = ProgramCache[Callable[[Blobs, Any], ExecutionResult]]()

    def __call__(
        self, params: ParameterTree, state: ParameterTree, blobs: Blobs, key: Any
    ) -> ExecutionResult:
        """Like `run_nodes`, but uses the frozen weights and ignores ``params`` and ``state``."""
        # `jax.typeof` of a NumPy array takes as long as a small net's dispatch.
        is_numpy = key is None and all(type(x) is np.ndarray for x in blobs.values())
        numpy_types = is_numpy and tuple([(name, x.shape, x.dtype) for name, x in blobs.items()])
        signature = numpy_types, get_call_signature(None if is_numpy else (blobs, key))
        program = self._programs.get_or_create(signature, lambda: self._compile_program(blobs, key))
        return program(blobs, key)

    @pause_collection()
    def _compile_program(self, blobs: Blobs, key: Any) -> Callable[[Blobs, Any], ExecutionResult]:
        folder = self._constant_folder
        folded = _FoldedPartition(self._plan, self._mode, self._backend, folder, (blobs, key))
        constant_keys = load_or_compute(folded.list_constant_keys, folder.weights)
        constants = folder.get_constants(constant_keys, folded.compute_constants)
        jitted = CachedJit(folded.run, compiler_options=dict(self._backend.compiler_options))
        return functools.partial(jitted.get_program(constants, blobs, key), constants)


class _FoldedPartition:
    """A plan's `FoldedFunction` for one set of types. A hit in the disk cache never traces it."""

    def __init__(
        self,
        plan: Plan,
        mode: ExecutionOptions,
        backend: Backend,
        constant_folder: ConstantFolder,
        args: tuple[Blobs, Any],
    ) -> None:
        self._plan, self._mode, self._backend = plan, mode, backend
        self._constant_folder = constant_folder
        self._weight_types, self._argument_types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (constant_folder.weights, args)
        )

    def get_traced_content(self) -> Any:
        return self._plan, self._mode, self._backend, self._weight_types, self._argument_types

    def list_constant_keys(self) -> list[str]:
        return self._folded.constant_keys

    def compute_constants(self, weights: Any) -> list[jax.Array]:
        return self._folded.compute_constants(weights)

    def run(self, constants: list[jax.Array], blobs: Blobs, key: Any) -> ExecutionResult:
        return self._folded.run_residual(constants, blobs, key)

    @functools.cached_property
    def _folded(self) -> FoldedFunction:
        blobs, key = self._argument_types
        nodes, outputs = self._plan.nodes, self._plan.outputs
        node_count, chunk_size = self._backend.choose_batch_chunks(self._plan, blobs)
        chunked_nodes, remaining_nodes = nodes[:node_count], nodes[node_count:]
        chunk = {
            name: blobs[name].update(shape=(chunk_size, *blobs[name].shape[1:]))
            for node in chunked_nodes
            for name in node.bottoms
            if name in blobs
        }
        read_later = {*outputs, *(bottom for node in remaining_nodes for bottom in node.bottoms)}
        chunked_outputs = [top for node in chunked_nodes for top in node.tops if top in read_later]
        first = self._fold_weights(chunked_nodes, chunked_outputs, chunk, None)
        first_count = len(first.constant_keys)

        def run_chunked(constants: Any, blobs: Blobs) -> Blobs:
            if not chunked_nodes:
                return blobs
            chunks = {name: blobs[name].reshape(-1, *x.shape) for name, x in chunk.items()}
            results = jax.lax.map(lambda x: first.run_residual(constants, x, None).blobs, chunks)
            return blobs | {name: jax.lax.collapse(y, 0, 2) for name, y in results.items()}

        remaining_inputs = jax.eval_shape(run_chunked, first.constant_types, blobs)
        second = self._fold_weights(remaining_nodes, outputs, remaining_inputs, key)

        def run_residual(constants: list[jax.Array], blobs: Blobs, key: Any) -> ExecutionResult:
            blobs = run_chunked(constants[:first_count], blobs)
            return second.run_residual(constants[first_count:], blobs, key)

        return FoldedFunction(
            first.constant_keys + second.constant_keys,
            first.constant_types + second.constant_types,
            lambda weights: first.compute_constants(weights) + second.compute_constants(weights),
            run_residual,
        )

    def _fold_weights(
        self, nodes: Sequence[Node], outputs: Sequence[str], *args: Any
    ) -> FoldedFunction:
        def run_partition(weights: Any, *args: Any) -> ExecutionResult:
            with force_platform(self._backend.platform):
                result = run_nodes(nodes, outputs, self._mode, *weights, *args)
            # The program would copy each unchanged array of the state on every call.
            return result if changes_state(self._plan) else result._replace(state={})

        return self._constant_folder.fold_function(run_partition, *args)
