"""Test nets, which share the training net's blobs and average their outputs over batches."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jcaffe.errors import SolverError
from jcaffe.graph import ParameterTree, Plan
from jcaffe.graph.ir import ParameterRef
from jcaffe.net import ForwardResult, Inputs, Net
from jcaffe.runtime import parameter_writes
from jcaffe.runtime.dynamic_shapes.row_padding import requires_eager
from jcaffe.runtime.executor import merge_state
from jcaffe.solvers.dispatch import InFlight


class Scorer:
    """Runs forward passes over batches, dispatching ahead of the results that it yields."""

    def __init__(self, net: Net) -> None:
        self.net = net

        def run_forward(
            params: ParameterTree, state: ParameterTree, batch: Inputs, key: Any, index: int
        ) -> ForwardResult:
            return net.run(params, state, batch, key=jax.random.fold_in(key, index), loss=True)

        self._forward = run_forward if requires_eager(net.plan) else jax.jit(run_forward)

    def generate_results(
        self, params: ParameterTree, state: ParameterTree, batches: Iterable[Inputs], key: jax.Array
    ) -> Iterator[ForwardResult]:
        """Yield the result of each batch, after checking it for out-of-range labels."""
        in_flight: InFlight[ForwardResult] = InFlight(is_adaptive=not self.net.on_host)

        def dispatch_batches(state: ParameterTree) -> Iterator[ForwardResult]:
            for index, batch in enumerate(batches):
                result = self._forward(params, state, batch, key, index)
                state = result.state
                yield from in_flight.push(result, 1, (result.loss, result.outputs, result.faults))
            yield from in_flight.drain()

        for result in dispatch_batches(parameter_writes.track_writes(self.net.plan, params, state)):
            self.net.raise_faults(result.faults)
            yield result

    def average_results(
        self, results: Iterable[ForwardResult]
    ) -> tuple[float, dict[str, np.ndarray], ParameterTree]:
        """Return the mean loss, the elementwise mean of each output, and the last state."""
        batch_count, loss, state = 0, 0.0, {}
        sums: dict[str, np.ndarray] = {}
        for result in results:
            batch_count, loss, state = (
                batch_count + 1,
                loss + float(np.asarray(result.loss)),
                result.state,
            )
            for name in self.net.outputs:
                value = np.asarray(result.outputs[name], np.float64)
                if name in sums and sums[name].shape != value.shape:
                    raise SolverError(
                        f'{self.net.definition.source}: the output "{name}" changes its shape from '
                        f"{sums[name].shape} to {value.shape}, so it cannot be averaged. "
                        "Connect it to a Silence layer"
                    )
                sums[name] = sums[name] + value if name in sums else value
        return (
            loss / max(batch_count, 1),
            {name: total / batch_count for name, total in sums.items()},
            state,
        )


class TestNetEvaluator:
    """A test net, with a mapping from its blobs to their locations in a `Run`.

    A layer shares the blobs of the training net's layer with the same name. Carries and the blobs
    of all other layers are private to the test net, and are stored in ``run.state``.
    """

    def __init__(self, net: Net, training_plan: Plan, index: int) -> None:
        self.net, self.index, self.scorer = net, index, Scorer(net)
        training_nodes = {node.name: node for node in training_plan.nodes}
        self._locations: dict[tuple[str, str], ParameterRef] = {}
        for node in net.plan.nodes:
            test_slots = node.saved_refs
            if test_slots and node.name in training_nodes:
                training_slots = training_nodes[node.name].saved_refs
                test_shapes, training_shapes = (
                    [ref.shape for ref in refs] for refs in (test_slots, training_slots)
                )
                if test_shapes != training_shapes:
                    raise SolverError(
                        f"{node.location}: its blobs are {test_shapes} in test net {index}, but "
                        f"{training_shapes} in the training net"
                    )
                for ref, source in zip(test_slots, training_slots, strict=True):
                    self._locations.setdefault(ref.owner, source)
        self.private_slots = [
            ref for ref in net.plan.parameter_refs if ref.owner not in self._locations
        ]
        for ref in self.private_slots:
            owner = (f"{ref.owner[0]} (test net {index})", ref.name)
            self._locations[ref.owner] = ref._replace(kind="state", owner=owner)

    @property
    def private_plan(self) -> Plan:
        """The plan restricted to the layers that have private blobs."""
        names = {ref.owner[0] for ref in self.private_slots}
        nodes = tuple(node for node in self.net.plan.nodes if node.name in names)
        return dataclasses.replace(self.net.plan, nodes=nodes)

    def get_weights(
        self, params: ParameterTree, state: ParameterTree
    ) -> tuple[ParameterTree, ParameterTree]:
        """Return the test net's ``params`` and ``state``, given those of a run."""
        values = {}
        for ref in self.net.plan.parameter_refs:
            value = self._locations[ref.owner].read(params, state)
            if ref.kind != "carry" and value.shape != ref.shape:
                value = value.reshape(ref.shape)
            values[ref.owner] = value
        return self.net.plan.build_trees(values)

    def to_state_entries(
        self, refs: Iterable[ParameterRef], params: ParameterTree, state: ParameterTree
    ) -> ParameterTree:
        """Return the test net's blobs in ``refs`` as flat entries of ``run.state``."""
        entries: ParameterTree = {}
        for ref in refs:
            if (location := self._locations[ref.owner]).kind != "param":
                entries.setdefault(location.owner[0], {})[location.owner[1]] = ref.read(
                    params, state
                )
        return entries

    def evaluate_batches(
        self,
        params: ParameterTree,
        state: ParameterTree,
        batches: Iterable[Inputs],
        key: jax.Array,
    ) -> tuple[float, dict[str, np.ndarray], ParameterTree, ParameterTree]:
        """Return the mean loss, the mean outputs, and the run's new ``params`` and ``state``.

        As in Caffe, shared blobs are modified by a BatchNorm that accumulates statistics in the
        test phase, and by a Python layer that writes to its blobs.
        """
        results = self.scorer.generate_results(*self.get_weights(params, state), batches, key)
        loss, outputs, last_state = self.scorer.average_results(results)
        changed = [
            ref for ref in self.net.plan.parameter_refs if last_state and ref.kind != "param"
        ]
        state = merge_state(state, self.to_state_entries(changed, {}, last_state))
        return (
            loss,
            outputs,
            *parameter_writes.commit_shared_writes(last_state, self._locations, params, state),
        )
