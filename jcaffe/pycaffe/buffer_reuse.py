"""Solver steps that reuse weight buffers, while blobs can still be computed lazily.

On a CPU, mapping new memory for large weights takes several times as long as updating them. A step
cannot update them in place, because its blobs are computed lazily from the previous weights. It
therefore overwrites the weights of an earlier step, once no forward record references them.
"""

import collections
import weakref
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jcaffe.backends import is_in_host_memory
from jcaffe.graph import ParameterTree

if TYPE_CHECKING:
    from jcaffe.solvers import Run, Solver

MIN_REUSED_SIZE = 2**22  # Elements per blob. The C allocator reuses smaller blocks.

# The parameters that each live forward record, of any net, needs to compute further blobs.
REFERENCED_PARAMS: weakref.WeakKeyDictionary[Any, ParameterTree] = weakref.WeakKeyDictionary()


def should_reuse_buffers(solver: "Solver", run: "Run") -> bool:
    """Return whether `BufferReusingStepper.step` is faster than `Solver.step`."""
    large = (x for x in jax.tree.leaves(run.params) if x.size >= MIN_REUSED_SIZE)
    return solver.stepper.is_fused and any(map(is_in_host_memory, large))


class BufferReusingStepper:
    """Keeps the input states of the last two steps. The blobs depend on the later one."""

    def __init__(self, solver: "Solver") -> None:
        self._solver = solver
        self._previous_runs: collections.deque[Run] = collections.deque(maxlen=2)
        stepper = solver.stepper
        self._step = stepper.backend.get_step_jit(solver.net.plan)(
            lambda run, batch, rate, spare: stepper.step(run, batch, rate), donate_argnums=(3,)
        )

    def step(self, run: "Run", batches: list[Any], *, rate: Any) -> tuple["Run", dict[str, Any]]:
        """Equivalent to `Solver.step`, but the second step after this may overwrite ``run``."""
        new_run, metrics = self._step(run, *batches, rate, self._take_spare_buffers(run))
        self._solver.net.raise_faults(metrics["faults"])
        self._previous_runs.append(run)
        return new_run, metrics

    def _take_spare_buffers(self, run: "Run") -> Any:
        if len(self._previous_runs) == 2:
            oldest = self._previous_runs.popleft()
            spare = oldest.params, oldest.opt
            referenced = jax.tree.leaves(
                (run, self._previous_runs[0], list(REFERENCED_PARAMS.values()))
            )
            leaves = jax.tree.leaves(spare)  # A script may have assigned one array to two blobs.
            if len(set(map(id, leaves)).difference(map(id, referenced))) == len(leaves):
                return spare
        return _zeros_like((run.params, run.opt))


@jax.jit
def _zeros_like(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)
