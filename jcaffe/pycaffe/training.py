"""Iterations of a `jcaffe.Solver` on the mutable blobs of a pycaffe net."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jcaffe._utils.fork_guard import check_not_forked
from jcaffe.graph import ParameterTree, Shape
from jcaffe.pycaffe import buffer_reuse
from jcaffe.pycaffe.executor import Executor
from jcaffe.pycaffe.segment import ForwardRecord, Segment
from jcaffe.registry import flatten_blobs
from jcaffe.runtime import cache
from jcaffe.solvers import Run, Solver


class Training:
    """Solver state, synchronized with the net's blobs. ``base_lr`` overrides the setting."""

    def __init__(self, solver: Solver, run: Run) -> None:
        self.solver, self._run, self.iter = solver, run, int(run.iter)
        self.executor = Executor(solver.net, run.params, run.state)
        self.base_lr: float | None = None
        *self._sources, last = self.executor.get_stages(0, len(self.executor.nodes))
        # Blobs are recomputed from the state before the step, which is valid only for the first of
        # the `iter_size` passes.
        has_carries = any(ref.kind == "carry" for ref in solver.net.plan.parameter_refs)
        is_split = any(node.layer.splits_program for node in solver.net.plan.nodes)
        can_fuse = not (is_split or (has_carries and solver.settings.iter_size > 1))
        self._segment = last if can_fuse and isinstance(last, Segment) else None
        self._inputs = {
            k: self.executor.blob_graph.blobs[v] for k, v in solver.net.plan.inputs.items()
        }
        self._shapes: set[tuple[Shape, ...]] = set()
        self._step = (
            buffer_reuse.BufferReusingStepper(solver)
            if buffer_reuse.should_reuse_buffers(solver, run)
            else solver
        ).step

    @property
    def run(self) -> Run:
        """The solver state, including the script's writes to the weights."""
        params, state = self.executor.weights.get_trees()
        if params is not self._run.params or state is not self._run.state:
            self._run = self._run._replace(params=params, state=state)
        return self._run

    def resume(self, run: Run, iteration: int) -> None:
        """Replace the solver state with ``run``, at ``iteration``."""
        self._run, self.iter = run, iteration
        self.executor.weights.set_trees(run.params, run.state)

    def compute_rate(self) -> Any:
        """Return the learning rate of the next iteration."""
        return self.solver.compute_rate(self._run, self.base_lr)

    def _compute_rate_override(self) -> Any:
        return None if self.base_lr is None else self.compute_rate()

    def step(self) -> tuple[Any, Any] | None:
        """Run the solver's compiled step. Return its loss and rate, or None if it does not apply.

        That step caches one program per input shape, so it is not used after `cache.MAX_PROGRAMS`
        distinct shapes.
        """
        segment = self._segment if len(self._shapes) < cache.MAX_PROGRAMS else None
        if segment is None or (seeds := segment.get_loss_seeds()) is None:
            return None
        solver, batches = self.solver, []
        for _ in range(solver.settings.iter_size):
            for source in self._sources:
                source.forward()  # type: ignore[call-arg]
            batches.append({name: blob.read() for name, blob in self._inputs.items()})
            self._shapes.add(tuple(x.shape for x in batches[-1].values()))
        check_not_forked()
        previous_run, rate = self.run, self._compute_rate_override()
        run, metrics = self._step(previous_run, batches, rate=rate)
        self.resume(run, self.iter + 1)

        key = functools.partial(solver.derive_key, previous_run, len(batches) - 1)
        record = ForwardRecord(
            segment, previous_run.params, previous_run.state, segment.read_inputs(), key
        )
        record.results.cached = {
            k: v for k, v in metrics["outputs"].items() if k in segment.versions
        }
        segment.publish_data(record)
        segment.publish_diffs(record, seeds)
        self.executor.store_record(segment, record)
        self._publish_updates(
            _LazyUpdates(solver, previous_run, batches, rate, metrics.get("diffs")).get_update
        )
        return metrics["loss"], metrics["rate"]

    def apply_update(self) -> None:
        """Update the weights from the parameters' diffs, then store the updates in those diffs."""
        grads, count = self.executor.weights.read_diffs(), self.solver.settings.iter_size
        grads = grads if count == 1 else _divide_tree(grads, count)
        run, updates = self.solver.apply_update(self.run, grads, rate=self._compute_rate_override())
        self.resume(run, self.iter + 1)
        self._publish_updates(lambda layer, name: flatten_blobs(updates[layer])[name])

    def _publish_updates(self, get_update: Callable[[str, str], Any]) -> None:
        for owner, blob in self.executor.weights.learned.items():
            blob.gradients.defer(functools.partial(get_update, *owner))


class _LazyUpdates:
    """The updates that a step subtracted from the weights, recomputed on first access."""

    def __init__(
        self, solver: Solver, run: Run, batches: Any, rate: Any, cached: ParameterTree | None
    ):
        self._step, self._cached = (solver, run, batches, rate), cached

    def get_update(self, layer: str, name: str) -> Any:
        if self._cached is None:
            solver, run, batches, rate = self._step
            grads = solver.gradients(run, batches)[0]
            self._cached = solver.apply_update(run, grads, rate=rate)[1]
        return flatten_blobs(self._cached[layer])[name]


@jax.jit
def _divide_tree(tree: ParameterTree, count: int) -> ParameterTree:
    return jax.tree.map(lambda x: x / count, tree)
