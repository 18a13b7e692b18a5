"""Runs forward passes from NumPy arrays to NumPy arrays, at any input shapes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jcaffe._utils.fork_guard import check_not_forked
from jcaffe.graph import ParameterTree, Plan, Shape
from jcaffe.graph.axis_analysis import changes_state
from jcaffe.graph.shape_inference import ShapePropagator
from jcaffe.net import Net
from jcaffe.passes.prune import prune_plan
from jcaffe.runtime import baseline, blob_arguments
from jcaffe.runtime.cache import ProgramCache
from jcaffe.runtime.compiler import Program, compile_plan
from jcaffe.runtime.constant_folding import ConstantFolder
from jcaffe.runtime.dynamic_shapes.bucket_policy import BucketPolicy
from jcaffe.runtime.dynamic_shapes.numpy_interpreter import interpret_plan
from jcaffe.runtime.dynamic_shapes.roi_padding import PaddedBlobStore
from jcaffe.runtime.dynamic_shapes.tiling import Arrays
from jcaffe.runtime.partition import partition_plan

# After a change, weights must be stable for this many calls before they are folded again. The
# threshold is multiplied by 4 each time that folded weights change.
MIN_STABLE_CALLS = 256


class Stage(NamedTuple):
    """Nodes that are compiled together. They pad the blobs in ``rows``, or else use ``policy``."""

    plan: Plan
    policy: BucketPolicy
    rows: frozenset[str] = frozenset()


class Subgraph(NamedTuple):
    """The nodes between a set of fed blobs and a set of outputs."""

    plan: Plan
    names: dict[str, str]  # For each blob that the plan reads, the caller's name for it.
    policy: BucketPolicy
    propagator: ShapePropagator
    changes_state: bool
    stages: list[Stage]  # Empty unless the net pools regions.


class Runner:
    """Runs a net for a frontend, without recompiling for every input shape.

    Args:
        net: The net, whose options apply.
        plan: The nodes to run. The default is ``net.plan``.
        declared_shapes: The input shapes that the file declares, if the net was built with others.
    """

    def __init__(
        self, net: Net, plan: Plan | None = None, declared_shapes: Mapping[str, Shape] | None = None
    ) -> None:
        self.net, self.plan = net, plan or net.plan
        overrides = {
            self.plan.inputs[name]: shape
            for name, shape in (declared_shapes or {}).items()
            if shape
        }
        self._declared_shapes = {**self.plan.shapes, **overrides}
        self._subgraphs = ProgramCache[Subgraph]()
        self.programs = ProgramCache[Program]()
        self._weights: tuple[ParameterTree, ParameterTree] | None = None
        # Holds one packed copy of the weights, for all programs.
        self._constant_folder: ConstantFolder | None = None
        self._min_stable_calls = 0 if net.phase == "test" else MIN_STABLE_CALLS
        self._stable_call_count = 0
        # By plan, the baseline program and its input shapes, once for each call that it has left.
        self._baselines = ProgramCache[list[tuple[dict[str, Shape], Program]]]()

    def __call__(
        self,
        params: ParameterTree,
        state: ParameterTree,
        inputs: Mapping[str, np.ndarray],
        outputs: Sequence[str] | None = None,
        key: jax.Array | None = None,
    ) -> tuple[Arrays, ParameterTree]:
        """Run a forward pass.

        Args:
            params: The parameters. The weights count as unchanged while the identical ``params``
                and ``state`` objects are passed.
            state: The state.
            inputs: Arrays by blob name. Any blob may be fed.
            outputs: The blobs to return. The default is the plan's outputs.
            key: The PRNG key for stochastic layers.

        Returns:
            The output arrays, which may be read-only, and the new state.
        """
        check_not_forked()
        subgraph = self._get_subgraph(tuple(inputs), None if outputs is None else tuple(outputs))
        if len(subgraph.names) < len(subgraph.plan.inputs):
            blob_arguments.check_required_inputs(self.plan, subgraph.plan, subgraph.names)
        blobs = {
            blob: np.asarray(inputs[name], np.float32) for blob, name in subgraph.names.items()
        }
        is_frozen = self._update_weight_stability(params, state) and not subgraph.changes_state
        store, new_state = PaddedBlobStore(blobs), state

        def run_plan(plan: Plan, blobs: Mapping[str, Any]) -> Arrays:
            nonlocal new_state
            shapes = {blob: blobs[blob].shape for blob in plan.inputs}
            is_inference = self.net.phase == "test" and not subgraph.changes_state
            program = is_inference and plan is subgraph.plan and self._take_baseline(plan, shapes)
            program = program or self._get_program(plan, is_frozen, params, state, shapes)
            result = program(params, state, blobs, key)
            self.net.raise_faults(result.faults)
            new_state = result.state if subgraph.changes_state else state
            return result.blobs  # type: ignore[return-value]

        for stage in self._select_stages(subgraph, blobs):
            tops = self._run_stage(
                stage, run_plan, store.read_inputs(stage.plan.inputs, stage.rows)
            )
            store.write_outputs({blob: np.asarray(value) for blob, value in tops.items()})
        return store.read_inputs(subgraph.plan.outputs), new_state

    def _select_stages(self, subgraph: Subgraph, blobs: Arrays) -> list[Stage]:
        """The stages to run. Declared shapes use one, unless a host layer produces the regions."""
        if (
            subgraph.stages
            and self.net.optimise
            and (
                any(x.shape != self._declared_shapes[blob] for blob, x in blobs.items())
                or any(node.layer.splits_program for node in subgraph.plan.nodes)
            )
        ):
            self.programs.entries_per_call = max(
                self.programs.entries_per_call, len(subgraph.stages)
            )
            return subgraph.stages
        return [Stage(subgraph.plan, subgraph.policy)]

    def _run_stage(
        self, stage: Stage, run_plan: Callable[[Plan, Arrays], Arrays], blobs: Arrays
    ) -> Arrays:
        shapes = {blob: value.shape for blob, value in blobs.items()}
        keys = ((stage.plan, is_frozen, *shapes.values()) for is_frozen in (True, False))
        is_cached = stage.rows or any(key in self.programs for key in keys)
        if (
            is_cached
            or not self.net.optimise
            or not (schedule := stage.policy.choose_schedule(shapes))
        ):
            return run_plan(stage.plan, blobs)
        blobs |= schedule.run_tiles(functools.partial(run_plan, schedule.padded_plan.prefix), blobs)
        outputs = interpret_plan(schedule.padded_plan.suffix, blobs)
        return run_plan(schedule.padded_plan.suffix, blobs) if outputs is None else outputs

    def _update_weight_stability(self, params: ParameterTree, state: ParameterTree) -> bool:
        """Record a call's weights, and return whether they are stable enough to freeze."""
        if self._weights and self._weights[0] is params and self._weights[1] is state:
            self._stable_call_count += 1
        elif self._weights:
            if self._stable_call_count >= self._min_stable_calls:
                self._min_stable_calls = max(MIN_STABLE_CALLS, 4 * self._min_stable_calls)
                self._constant_folder = None
                for key in [key for key in self.programs if key[1]]:
                    del self.programs[key]
            self._stable_call_count = 0
        self._weights = params, state
        return self._stable_call_count >= self._min_stable_calls

    def _take_baseline(self, plan: Plan, shapes: dict[str, Shape]) -> Program | None:
        """The baseline program for one of the plan's first calls, and None for a later call."""

        def compile_program() -> list[tuple[dict[str, Shape], Program]]:
            if not (self.net.optimise and baseline.should_use_baseline(plan, shapes)):
                return []
            program = baseline.compile_baseline(_match_ranks(plan, shapes), self.net.mode)
            return [(shapes, program)] * baseline.MAX_CALL_COUNT

        remaining = self._baselines.get_or_create(plan, compile_program)
        if remaining and remaining[-1][0] == shapes:
            return remaining.pop()[1]
        remaining.clear()
        return None

    def _get_program(
        self,
        plan: Plan,
        is_frozen: bool,
        params: ParameterTree,
        state: ParameterTree,
        shapes: Mapping[str, Shape],
    ) -> Program:
        if is_frozen and self._constant_folder is None:
            self._constant_folder = ConstantFolder((params, state))

        def compile_program() -> Program:
            return compile_plan(
                _match_ranks(plan, shapes),
                self.net.mode,
                is_inference=is_frozen,
                constant_folder=self._constant_folder if is_frozen else None,
            )

        return self.programs.get_or_create((plan, is_frozen, *shapes.values()), compile_program)

    def _get_subgraph(self, fed: tuple[str, ...], outputs: tuple[str, ...] | None) -> Subgraph:
        return self._subgraphs.get_or_create(
            (fed, outputs), lambda: self._build_subgraph(fed, outputs)
        )

    def _build_subgraph(self, fed: tuple[str, ...], outputs: tuple[str, ...] | None) -> Subgraph:
        full_plan = self.plan
        names = {
            full_plan.inputs.get(name) or blob_arguments.validate_blob_name(full_plan, name): name
            for name in fed
        }
        plan = prune_plan(
            full_plan,
            names,
            blob_arguments.resolve_output_names(full_plan, outputs),
            keep_sink_nodes=outputs is None,
        )
        input_names = {blob: names[blob] for blob in plan.inputs if blob in names}
        policy, is_stateful = BucketPolicy(plan, self._declared_shapes), changes_state(plan)
        stages = [] if is_stateful else self._create_stages(plan)
        return Subgraph(plan, input_names, policy, ShapePropagator(plan), is_stateful, stages)

    def _create_stages(self, plan: Plan) -> list[Stage]:
        """The stages of a net that pools regions, or an empty list for any other net."""
        partitions = partition_plan(plan, pad_regions=True)
        if not any(partition.rows for partition in partitions):
            return []
        return [
            Stage(own, BucketPolicy(own, self._declared_shapes), rows)
            for own, _, rows in partitions
        ]

    def infer_shapes(
        self, inputs: Mapping[str, Shape], outputs: Sequence[str] | None = None
    ) -> dict[str, Shape]:
        """The shapes of ``outputs``, or of every blob, and of the blobs that they depend on."""
        full_plan = self.plan
        subgraph = self._get_subgraph(
            tuple(inputs), tuple(full_plan.shapes if outputs is None else outputs)
        )
        fed = {blob: full_plan.shapes[blob] for blob in subgraph.plan.inputs}
        fed |= {blob: tuple(inputs[name]) for blob, name in subgraph.names.items()}
        if all(shape == full_plan.shapes[blob] for blob, shape in fed.items()):
            tops = (top for node in subgraph.plan.nodes for top in node.tops)
            return fed | {top: subgraph.plan.shapes[top] for top in tops}
        # Most shapes follow from window arithmetic, which is much faster than tracing.
        padded_plan = subgraph.policy.get_padded_plan(fed)
        size = padded_plan.get_input_size(fed)
        if size is None:
            return subgraph.propagator.propagate_shapes(subgraph.plan.nodes, fed)
        known = {blob: padded_plan.compute_shape(blob, size) for blob in padded_plan.grids} | fed
        return subgraph.propagator.propagate_shapes(padded_plan.suffix.nodes, known)


def _match_ranks(plan: Plan, shapes: Mapping[str, Shape]) -> Plan:
    """The plan, with new shapes if an input has another rank. Passes choose layouts by rank."""
    if all(len(shape) == len(plan.shapes[blob]) for blob, shape in shapes.items()):
        return plan
    return plan.replace_shapes(ShapePropagator(plan).propagate_shapes(plan.nodes, shapes))
