"""Several iterations in one dispatch, for a net whose step is shorter than Python's overhead.

Consecutive batches are stacked into arrays of a fixed capacity, and one compiled loop runs any
range of them. The range is an argument, so results do not depend on how steps are grouped.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jcaffe.backends import Backend
from jcaffe.graph import Plan
from jcaffe.solvers.dispatch import TARGET_SECONDS

MAX_OUTPUT_SIZE = 2**14  # The outputs of every step in a group are kept.

MAX_CAPACITY = 32
MAX_GROUP_BYTES = 2**21


class Group(NamedTuple):
    """Batches stacked along a new first axis. Those in ``range(start, stop)`` are still to run."""

    batches: Any
    start: int
    stop: int


def should_group_steps(plan: Plan, backend: Backend) -> bool:
    """Return whether a step of this net is short enough for dispatch overhead to matter."""
    limit = backend.max_grouped_net_size
    shapes = [*plan.shapes.values(), *(ref.shape for ref in plan.parameter_refs)]
    output_size = sum(math.prod(plan.shapes[name]) for name in plan.outputs)
    return sum(map(math.prod, shapes)) <= limit and output_size <= MAX_OUTPUT_SIZE


def run_group(step: Callable[..., Any], run: Any, group: Group, *args: Any) -> tuple[Any, Any, Any]:
    """Trace a loop of ``step(run, batch, *args) -> (run, metrics)`` over the group's range.

    Returns the run, the last step's metrics, and every step's metrics stacked from row 0, without
    ``"diffs"``. If a step changes a shape in the run, as a new batch size does to a recurrent
    carry, it cannot be a loop carry: only one step is run, and the stacked metrics have one row.
    """

    def get_batch(index: Any) -> Any:
        # The barrier keeps the slice out of the step's fusions, which are then those of `step`.
        return lax.optimization_barrier(jax.tree.map(lambda x: x[index], group.batches))

    def omit_diffs(metrics: Any) -> Any:
        return {name: value for name, value in metrics.items() if name != "diffs"}

    first_batch = get_batch(group.start)
    next_run, metrics = jax.eval_shape(step, run, first_batch, *args)
    if _get_signature(next_run) != _get_signature(run):
        run, metrics = step(run, first_batch, *args)
        return run, metrics, jax.tree.map(lambda x: x[None], omit_diffs(metrics))

    def run_step(index: Any, carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        run, metrics = step(carry[0], get_batch(index), *args)
        row = index - group.start
        rows = jax.tree.map(lambda xs, x: xs.at[row].set(x), carry[2], omit_diffs(metrics))
        return run, metrics, rows

    capacity = max(map(len, jax.tree.leaves(group.batches)), default=MAX_CAPACITY)
    metrics = jax.tree.map(jnp.zeros_like, metrics)
    rows = jax.tree.map(lambda x: jnp.broadcast_to(x, (capacity, *x.shape)), omit_diffs(metrics))
    return lax.fori_loop(group.start, group.stop, run_step, (run, metrics, rows))


def _get_signature(tree: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


class Stacker:
    """Reads consecutive batches of one shape into a `Group`."""

    def __init__(self, batches: Iterator[Any], max_capacity: int = MAX_CAPACITY) -> None:
        self._batches, self._max_capacity = batches, max_capacity
        self._next_batch: Any = None
        self._error: Exception | None = None

    def read_group(
        self, max_count: int = MAX_CAPACITY, is_interrupted: Callable[[], bool] = lambda: False
    ) -> Group:
        """Read 1 to ``max_count`` batches. An error after the first is raised by the next call."""
        if self._error:
            raise self._error
        deadline = time.perf_counter() + TARGET_SECONDS
        batches = [next(self._batches) if self._next_batch is None else self._next_batch]
        self._next_batch, signature = None, _get_signature(batches[0])
        batch_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(batches[0]))
        capacity = min(max(MAX_GROUP_BYTES // max(batch_bytes, 1), 1), self._max_capacity)
        while len(batches) < min(max_count, capacity):
            if is_interrupted() or time.perf_counter() > deadline:
                break
            try:
                batch = next(self._batches)
            except Exception as error:  # Including StopIteration.
                self._error = error
                break
            if _get_signature(batch) != signature:
                self._next_batch = batch
                break
            batches.append(batch)
        return Group(
            jax.tree.map(lambda *xs: _stack_arrays(xs, capacity), *batches), 0, len(batches)
        )


_stack_on_device = jax.jit(jnp.stack)


def _stack_arrays(arrays: tuple[Any, ...], capacity: int) -> Any:
    if any(isinstance(array, jax.Array) for array in arrays):
        return _stack_on_device(arrays + arrays[-1:] * (capacity - len(arrays)))
    stacked = np.zeros((capacity, *arrays[0].shape), arrays[0].dtype)
    for index, array in enumerate(arrays):
        stacked[index] = array
    return stacked
