"""Defines `Backend`: a platform's passes, compiler settings and cost estimates."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jcaffe._utils.cached_jit import CachedJit
from jcaffe.graph.ir import ParameterTree, Plan
from jcaffe.graph.verifier import verify_plan

Pass = Callable[[Plan], Plan]
Jit = Callable[..., Callable[..., Any]]  # ``(function, donate_argnums=()) -> compiled function``


@dataclasses.dataclass(frozen=True, eq=False)
class Backend:
    """How plans are compiled for one platform.

    Passes are selected at trace time and kernels at lowering, so the passes of every backend must
    be correct on every platform: `jax.export` may lower a program for another one.

    Attributes:
        platform: The platform whose kernels a program with frozen weights traces.
        training_passes: For a plan that may be differentiated.
        inference_passes: For a plan whose backward pass need not be fast.
        compiler_options: XLA's options for a program with frozen weights.
        relative_throughput: Operations per second, as a multiple of a CPU's.
        max_grouped_net_size: The number of values in a net's blobs and weights up to which a
            solver runs several steps in each dispatch.
        create_step_jit: Given the optimised plan, returns the `jax.jit` for a training step.
        order_updates: Given the plan and the gradients, returns them with scheduling hints.
        choose_batch_chunks: Given a plan and its abstract inputs, returns how many leading nodes
            run on chunks of the batch, and the size of a chunk.
    """

    platform: str
    training_passes: tuple[Pass, ...] = ()
    inference_passes: tuple[Pass, ...] = ()
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    relative_throughput: float = 1
    max_grouped_net_size: int = 0
    create_step_jit: Callable[[Plan], Jit] = lambda plan: CachedJit
    order_updates: Callable[[Plan, ParameterTree], ParameterTree] = lambda plan, grads: grads
    choose_batch_chunks: Callable[[Plan, Any], tuple[int, int]] = lambda plan, inputs: (0, 0)

    def apply_passes(self, plan: Plan, *, is_inference: bool = False) -> Plan:
        """Rewrite a plan for speed. The result has the same inputs, outputs, gradients and state.

        Args:
            plan: A pruned plan.
            is_inference: Selects `inference_passes` in place of `training_passes`.

        Returns:
            The plan after the passes.
        """
        passes = self.inference_passes if is_inference else self.training_passes
        for rewrite in passes:
            plan = rewrite(plan)
        if passes:
            verify_plan(plan)
        return plan

    def get_step_jit(self, plan: Plan) -> Jit:
        """The `jax.jit` for a function ``(weights, inputs, *rest)`` that trains ``plan``."""
        return self.create_step_jit(self.apply_passes(plan))
