"""LSTM and RNN.

The ONNX operators cannot reset the state within a sequence, as ``cont`` can. The model therefore
contains both the operator and a Scan over time steps, and an If selects the Scan only for inputs
that need a reset.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jcaffe.layers import lstm, rnn
from jcaffe.layers.forks import continuation
from jcaffe.layers.forks import lstm as fork
from jcaffe.layers.recurrent import RecurrentParameter
from jcaffe.onnx.graph import Graph, Value, Values, Weights, multiply_sizes
from jcaffe.onnx.lookup import rule

# Maps the graph, ``z``, ``cont`` and the states other than ``h`` to all new states.
Step = Callable[..., Values]


def compute_lstm_step(g: Graph, z: Value, cont: Value, c: Value) -> Values:
    """Compute one LSTM step, and return the new ``h`` and ``c``."""
    *gates, candidate = g.ops("Split", 4, z, axis=-1, num_outputs=4)
    i, f, o = (g.op("Sigmoid", gate) for gate in gates)
    c = cont * f * c + i * g.op("Tanh", candidate)
    return o * g.op("Tanh", c), c


def apply_recurrent_operator(
    g: Graph, kind: str, x: Value, weight: np.ndarray, params: Weights, initial_states: Values = ()
) -> Values:
    """Apply ONNX's LSTM or RNN to (T, N, D). Return ``h`` as (T, N, H), then the final states."""
    size = params["hidden_weight"].shape[1]

    def reorder_gates(blob: np.ndarray) -> np.ndarray:  # Caffe's gates are i, f, o, g.
        gates = blob.reshape(-1, size, *blob.shape[1:])
        return (gates[[0, 2, 1, 3]] if kind == "LSTM" else gates).reshape(1, *blob.shape)

    w, r, b = map(reorder_gates, (weight, params["hidden_weight"], params["bias"]))
    h, *last = g.ops(
        kind,
        1 + len(initial_states),
        x,
        w,
        r,
        np.hstack([b, 0 * b]),
        None,
        *initial_states,
        hidden_size=size,
    )
    return g.op("Squeeze", h, [1]), *last


def apply_recurrence(
    g: Graph, kind: str, step: Step, cfg: RecurrentParameter, params: Weights, x: Values
) -> Values:
    """Return ``h`` for all time steps, then the final states."""
    (steps, n, *rest), state_count = x[0].shape, 2 if kind == "LSTM" else 1
    source, weight = x[0].reshape(steps, n, multiply_sizes(rest)), params["weight"]
    if "static_weight" in params:
        weight = np.hstack([weight, params["static_weight"]])
        static = g.op("Expand", g.op("Flatten", x[2]), [steps, 1, 1])
        source = g.op("Concat", source, static, axis=2)
    cont = g.op("Unsqueeze", x[1], [2])
    initial_states = (
        x[-state_count:]
        if cfg.expose_hidden
        else (g.full([1, n, cfg.num_output], 0),) * state_count
    )

    def build_fused_branch() -> Values:
        first = g.slice(cont, 0, 0, 1)
        return apply_recurrent_operator(
            g, kind, source, weight, params, tuple(state * first for state in initial_states)
        )

    def build_scan_step(h: Value, *arguments: Value) -> Values:
        *other_states, projected, step_cont = arguments
        z = projected + g.op("MatMul", step_cont * h, params["hidden_weight"].T)
        new_states = step(g, z, step_cont, *other_states)
        return *new_states, g.op("Squeeze", new_states[0], [0])

    def build_scan_branch() -> Values:
        projected = g.op("MatMul", source, weight.T) + params["bias"]
        body = g.body(build_scan_step, state_count + 2)
        *last, h = g.ops(
            "Scan", state_count + 1, *initial_states, projected, cont, body=body, num_scan_inputs=2
        )
        return h, *last

    if steps == 1:
        return build_fused_branch()
    has_reset = g.reduce("L1", g.slice(x[1], 0, 1) - 1, (0, 1), keepdims=False) > 0
    branches = {"then_branch": g.body(build_scan_branch), "else_branch": g.body(build_fused_branch)}
    return tuple(g.ops("If", 1 + state_count, has_reset, **branches))


@rule(lstm.lstm, time_first=True)
def export_lstm(
    g: Graph, cfg: RecurrentParameter, params: Weights, x: Values, *, num_tops: int
) -> Values:
    return apply_recurrence(g, "LSTM", compute_lstm_step, cfg, params, x)[:num_tops]


@rule(rnn.rnn, time_first=True)
def export_rnn(
    g: Graph, cfg: RecurrentParameter, params: Weights, x: Values, *, num_tops: int
) -> Values:
    h, last = apply_recurrence(g, "RNN", lambda g, z, cont: (g.op("Tanh", z),), cfg, params, x)
    y = g.op("Tanh", g.op("MatMul", h, params["output_weight"].T) + params["output_bias"])
    return (y, last)[:num_tops]


@rule(lstm.lstm_unit, time_first=True)
def export_lstm_unit(g: Graph, cfg: None, params: Weights, x: Values) -> Values:
    c, z, cont = x
    return compute_lstm_step(g, z, g.op("Unsqueeze", cont, [2]), c)[::-1]


@rule(fork.lstm, time_first=True)
def export_fork_lstm(g: Graph, cfg: Any, params: Weights, x: Value) -> Value:
    return apply_recurrent_operator(g, "LSTM", x, params["weight"], params)[0]


@rule(continuation.continuation)
def export_continuation(g: Graph, cfg: Any, params: Weights, x: Values) -> np.ndarray:
    return np.asarray(continuation.continuation(cfg, params, x))
