"""Estimates, from a jaxpr, the buffers that hold a CPU program's temporaries.

It models XLA's fusion, its breadth-first schedule and its assignment of arrays to donated buffers,
each of which holds one array at a time. An error in the estimate costs only time or memory.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

_LOOPS = {"scan", "while"}
# These read their operands from memory, and write their results to it.
_UNFUSED = {"dot_general", "conv_general_dilated", "cond", "sort", "scatter-add", *_LOOPS}
# These fuse with their operands, but not with their consumers.
_FUSION_ROOTS = {"concatenate", "reduce_sum", "reduce_max", "reduce_window_sum", "argmax"}
# XLA does not duplicate these into several consumers.
_EXPENSIVE = {"div", "sqrt", "rsqrt", "pow", "exp", "log", "tanh", "logistic"}
_ALIASES = {"reshape", "squeeze", "optimization_barrier", "stop_gradient"}


class _Interval(NamedTuple):
    """An array of ``byte_count`` bytes that is live from level ``start`` to level ``end``."""

    byte_count: int
    start: float
    end: float


@dataclasses.dataclass(eq=False)
class _Value:
    """An array in the flattened program. ``level`` is its depth in unfused operations."""

    byte_count: int
    primitive: str = ""
    operands: Sequence["_Value"] = ()
    loop_body: Jaxpr | None = None
    is_materialized: bool = False
    consumer_count: int = 0
    level: int = 0
    last_read_level: int = 0


def estimate_buffer_sizes(jaxpr: Jaxpr, min_bytes: int, reuses_outputs: bool) -> list[int]:
    """Estimate the buffers that would hold every temporary of at least ``min_bytes``.

    Args:
        jaxpr: The program.
        min_bytes: The size of the smallest array to consider.
        reuses_outputs: Whether the results have new buffers, which can hold temporaries first.

    Returns:
        The sizes in bytes, in descending order.
    """
    temporaries, outputs = _compute_intervals(jaxpr, min_bytes)
    reused = [[output] for output in outputs if reuses_outputs]
    buffers: list[list[_Interval]] = []
    for array in sorted(temporaries, reverse=True):
        for buffer in (*reused, *reversed(buffers)):
            if buffer[0].byte_count >= array.byte_count and all(
                other.end < array.start or array.end < other.start for other in buffer
            ):
                buffer.append(array)
                break
        else:
            buffers.append([array])
    return [buffer[0].byte_count for buffer in buffers]


def _compute_intervals(jaxpr: Jaxpr, min_bytes: int) -> tuple[list[_Interval], list[_Interval]]:
    """Return the live intervals of the temporaries, and those of the results."""
    results_by_key: dict[Hashable, list[_Value]] = {}
    outputs = set(_flatten_jaxpr(jaxpr, [_Value(0) for _ in jaxpr.invars], results_by_key))
    values = _remove_dead_values([v for vs in results_by_key.values() for v in vs], outputs)
    for value in values:
        value.is_materialized |= value in outputs or (
            value.primitive in _EXPENSIVE and value.consumer_count > 1
        )
        value.level = max((x.level for x in value.operands), default=0) + value.is_materialized
    for value in reversed(values):
        for operand in value.operands:
            level = value.level if value.is_materialized else value.last_read_level
            operand.last_read_level = max(operand.last_read_level, level)

    temporaries, results = [], []
    for value in values:
        if value.loop_body:
            sizes = estimate_buffer_sizes(value.loop_body, min_bytes, reuses_outputs=False)
            temporaries += [_Interval(size, value.level, value.level) for size in sizes]
        if not value.is_materialized or value.byte_count < min_bytes:
            continue
        start = value.level + 0.5 * _can_overwrite_operand(value)
        if value in outputs:
            results.append(_Interval(value.byte_count, start, math.inf))
        else:
            temporaries.append(_Interval(value.byte_count, start, value.last_read_level))
    return temporaries, results


def _can_overwrite_operand(value: _Value) -> bool:
    """Whether a fused loop computes ``value`` as the last use of an array of its size."""
    pending, visited = [] if value.primitive in _UNFUSED else [value], set()
    while pending:
        for operand in pending.pop().operands:
            if operand.byte_count == value.byte_count and operand not in visited:
                if not operand.is_materialized:
                    visited.add(operand)
                    pending.append(operand)
                elif operand.last_read_level == value.level:
                    return True
    return False


def _remove_dead_values(values: Sequence[_Value], outputs: set[_Value]) -> list[_Value]:
    live = []
    for value in reversed(values):
        if value.consumer_count or value in outputs:
            live.append(value)
            for operand in value.operands:
                operand.consumer_count += 1
    return live[::-1]


def _flatten_jaxpr(
    jaxpr: Any, arguments: Sequence[_Value], results_by_key: dict[Hashable, list[_Value]]
) -> list[_Value]:
    """Return the results of ``jaxpr``, and add each distinct operation to ``results_by_key``."""
    values = dict(zip(jaxpr.invars, arguments, strict=True))

    def read_value(var: Any) -> _Value:
        if isinstance(var, Literal) or var not in values:
            key = repr(var.val) if isinstance(var, Literal) and not np.ndim(var.val) else id(var)
            return results_by_key.setdefault(key, [_Value(0)])[0]
        return values[var]

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, list(map(read_value, equation.invars))
        bodies = list(jaxprs_in_params(equation.params))
        if name in _ALIASES:
            results = operands[: len(equation.outvars)]
            for result in results:
                result.is_materialized |= name == "optimization_barrier"
        elif equation.params.get("branches_platforms"):  # The tuned kernel is the first branch.
            results = _flatten_jaxpr(bodies[0], operands[1:], results_by_key)
        elif name not in _UNFUSED and len(bodies) == 1 and len(bodies[0].invars) == len(operands):
            results = _flatten_jaxpr(bodies[0], operands, results_by_key)
        else:
            key = name, *operands, *equation.params.values()
            results = results_by_key.get(key) or _create_results(equation, operands, bodies)
            results_by_key[key] = results
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read_value, jaxpr.outvars))


def _create_results(
    equation: JaxprEqn, operands: Sequence[_Value], bodies: Sequence[Jaxpr]
) -> list[_Value]:
    name = equation.primitive.name
    avals: list[Any] = [var.aval for var in equation.outvars]
    sizes = [aval.size * aval.dtype.itemsize if hasattr(aval, "dtype") else 0 for aval in avals]
    results = [_Value(size, name, operands) for size in sizes]
    for result in results:
        result.is_materialized = name in _UNFUSED or name in _FUSION_ROOTS
    for operand in operands if name in _UNFUSED else ():
        if name == "dot_general" and operand.primitive == "transpose":
            operand = operand.operands[0]
        # A loop's initial state is written to the buffer of its result.
        is_initial_state = name in _LOOPS and operand.primitive == "broadcast_in_dim"
        operand.is_materialized |= not is_initial_state
    if name in _LOOPS and results:
        max(results, key=lambda result: result.byte_count).loop_body = bodies[-1]
    return results
