"""Compiles a pruned plan to a callable program."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jcaffe._utils.cached_jit import CachedJit
from jcaffe._utils.tracing import is_eager, is_outermost
from jcaffe.backends import Backend, get_backend
from jcaffe.graph.ir import ParameterTree, Plan
from jcaffe.registry import as_blob
from jcaffe.runtime.constant_folding import ConstantFolder
from jcaffe.runtime.dynamic_shapes.roi_padding import PaddedBlobStore
from jcaffe.runtime.executor import ExecutionResult, IndexErrors, merge_state, run_nodes
from jcaffe.runtime.frozen_weights import FrozenPartition
from jcaffe.runtime.options import ExecutionOptions
from jcaffe.runtime.partition import Partition, partition_plan


def compile_plan(
    plan: Plan,
    mode: ExecutionOptions,
    *,
    is_inference: bool = False,
    constant_folder: ConstantFolder | None = None,
) -> "Program":
    """Optimise a plan for JAX's default device, and partition it.

    XLA compiles each partition at its first call with each set of shapes.

    Args:
        plan: A pruned plan.
        mode: The options. If its ``optimise`` is False, the other two arguments are ignored.
        is_inference: Whether the speed of the backward pass is irrelevant.
        constant_folder: Holds ``(params, state)``, which every call must then pass. Work on
            the weights alone is done once, and shared by all programs that use this object.

    Returns:
        The program.
    """
    backend = get_backend(mode.optimise)
    plan = backend.apply_passes(plan, is_inference=is_inference)
    return Program(plan, mode, backend, constant_folder if mode.optimise else None)


class Program:
    """An optimised plan, ready to call.

    An eager call runs the partitions in order and returns Caffe's shapes. In a trace the plan is
    one program, in which host layers are callbacks and variable row counts are padded.
    """

    def __init__(
        self,
        plan: Plan,
        mode: ExecutionOptions,
        backend: Backend,
        constant_folder: ConstantFolder | None,
        compiler_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.plan = plan
        self._compiler_options = compiler_options  # JAX rejects them inside a transformation.
        self._mode, self._constant_folder = mode, constant_folder
        self._is_split = any(node.layer.splits_program for node in plan.nodes)
        self._passed_through = set(plan.outputs).intersection(plan.inputs.values())
        partitions = partition_plan(plan, pad_regions=mode.optimise and self._is_split)
        self._steps = self._traced_steps = [
            (partition, self._compile_partition(partition)) for partition in partitions
        ]
        if self._is_split:
            inputs = {blob: blob for blob in plan.inputs.values()}
            single_partition = Partition(dataclasses.replace(plan, inputs=inputs))
            self._traced_steps = [(single_partition, self._compile_partition(single_partition))]

        self._frozen_steps, earlier_owners = [], set[tuple[str, str]]()
        for partition, run in self._steps if constant_folder else ():
            owners = {ref.owner for node in partition.plan.nodes for ref in node.parameter_refs}
            # An earlier partition may have changed the weights that it shares with this one.
            if constant_folder and not partition.is_eager and owners.isdisjoint(earlier_owners):
                run = FrozenPartition(partition.plan, mode, backend, constant_folder)
            self._frozen_steps.append((partition, run))
            earlier_owners |= owners

    def get_traced_content(self) -> Any:
        """Return everything that a call inside a trace reads."""
        return self.plan, self._mode

    def _compile_partition(self, partition: Partition) -> Callable[..., ExecutionResult]:
        plan = partition.plan
        run = functools.partial(run_nodes, plan.nodes, plan.outputs, self._mode)
        return (
            run if partition.is_eager else CachedJit(run, compiler_options=self._compiler_options)
        )

    def __call__(
        self, params: ParameterTree, state: ParameterTree, inputs: Mapping[str, jax.Array], key: Any
    ) -> ExecutionResult:
        """The plan's outputs, the complete new state, and the index errors."""
        if self._constant_folder and is_outermost():
            steps = self._frozen_steps
        elif self._is_split and not is_eager((params, state, dict(inputs), key)):
            steps = self._traced_steps
        else:
            steps = self._steps
        store = PaddedBlobStore({blob: inputs[name] for name, blob in self.plan.inputs.items()})
        index_errors: IndexErrors = {}
        for partition, run in steps:
            result = run(
                params, state, store.read_inputs(partition.plan.inputs, partition.rows), key
            )
            store.write_outputs(result.blobs)
            index_errors.update(result.faults)
            state = merge_state(state, result.state)
        blobs = store.read_inputs(self.plan.outputs)
        blobs.update({name: as_blob(blobs[name]) for name in self._passed_through})
        return ExecutionResult(blobs, state, index_errors)
