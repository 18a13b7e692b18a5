"""Measures the time and the saved memory of a layer's backward, and of autodiff's."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var
from jax.interpreters.partial_eval import dce_jaxpr

from jcaffe._utils.fork_guard import check_not_forked
from jcaffe.registry import BoundLayer
from jcaffe.testing.compiled import linearize_layer
from jcaffe.testing.points import cast_floats
from jcaffe.testing.samples import Leaf, Sample

MIN_RUN_COUNT = 3
MIN_DURATION_SECONDS = 0.05


class Cost(NamedTuple):
    """The cost of a layer's gradient, in float32 and at the shapes that were checked.

    Args:
        seconds: The shortest time of a compiled forward and hand-written backward pass.
        autodiff_seconds: The same with `jax.grad` of the forward.
        saved_bytes: The size of the arrays, other than parameters, that the hand-written backward
            reads from the forward pass.
        autodiff_saved_bytes: The same for `jax.grad` of the forward.
    """

    seconds: float
    autodiff_seconds: float
    saved_bytes: int
    autodiff_saved_bytes: int


class CostProfiler:
    """Holds one call of a layer, and measures its `cost` at the first access."""

    def __init__(self, call: BoundLayer, sample: Sample, leaves: Sequence[Leaf]) -> None:
        self._call, self._leaves = call, tuple(leaves)
        self._arguments = (*cast_floats(sample[:3], np.float32), sample.key)

    def __getstate__(self) -> dict[str, Cost]:
        return {"cost": self.cost}  # A layer's functions need not be picklable.

    @functools.cached_property
    def cost(self) -> Cost:
        """The measurements, which compile the layer twice."""
        check_not_forked()
        arguments = jax.device_put(self._arguments)
        programs, sizes = [], []
        for use_custom_backward in (True, False):
            linearize = functools.partial(
                linearize_layer, self._call, self._leaves, use_custom_backward=use_custom_backward
            )
            sizes.append(_count_saved_bytes(linearize, arguments))
            programs.append(_compile_passes(linearize, arguments))
        seconds, autodiff_seconds = _time_programs(programs)
        return Cost(seconds, autodiff_seconds, *sizes)


def _count_saved_bytes(linearize: Callable[..., Any], arguments: Any) -> int:
    forward, (outputs, backward) = jax.make_jaxpr(linearize, return_shape=True)(arguments)
    residual_count = len(jax.tree.leaves(backward))
    residuals = forward.jaxpr.outvars[len(jax.tree.leaves(outputs)) :]
    # A hand-written backward is offered every input and output, and XLA deletes the unused ones.
    jaxpr = jax.make_jaxpr(lambda backward, dys: backward(dys))(backward, outputs.ys).jaxpr
    is_used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1][:residual_count]
    pairs = zip(residuals, is_used, strict=True)
    saved: set[Any] = {value for value, is_read in pairs if is_read and isinstance(value, Var)}
    parameters = forward.jaxpr.invars[: len(jax.tree.leaves(arguments[0]))]
    return sum(value.aval.size * value.aval.dtype.itemsize for value in saved - set(parameters))


def _compile_passes(linearize: Callable[..., Any], arguments: Any) -> Callable[[], Any]:
    def run_passes(arguments: Any, dys: Any) -> Any:
        outputs, backward = linearize(arguments)
        return outputs, backward(dys)

    ys = jax.eval_shape(linearize, arguments)[0].ys
    dys = jax.device_put(tuple(np.ones(y.shape, y.dtype) for y in ys))
    return functools.partial(jax.jit(run_passes).lower(arguments, dys).compile(), arguments, dys)


def _time_programs(programs: Sequence[Callable[[], Any]]) -> list[float]:
    """Return each program's shortest time. The runs alternate, so that load affects all alike."""

    def time_program(program: Callable[[], Any]) -> float:
        start_time = time.perf_counter()
        jax.block_until_ready(program())
        return time.perf_counter() - start_time

    rounds: list[list[float]] = []
    end_time = time.perf_counter() + MIN_DURATION_SECONDS
    while len(rounds) < MIN_RUN_COUNT or time.perf_counter() < end_time:
        rounds.append(list(map(time_program, programs)))
    return np.min(rounds, axis=0).tolist()
