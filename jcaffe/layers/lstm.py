"""LSTM, and LSTMUnit, which is one step of it without the weights."""

from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.kernels.cpu.scheduling import materialize_on_cpu
from jcaffe.layers import recurrent
from jcaffe.layers.precision import promote_to_float32
from jcaffe.layers.recurrent import RecurrentParameter
from jcaffe.registry import Arrays, Blobs, layer

CARRY = ("h", "c")


def activate_gates(z: jax.Array) -> jax.Array:
    """The gates: a sigmoid of the first three quarters of ``z``, and a tanh of the last."""
    size = z.shape[-1] // 4
    # sigmoid(z) = (tanh(z / 2) + 1) / 2, so that one loop computes all four.
    half = jnp.where(jnp.arange(4 * size) < 3 * size, 0.5, 1)
    return jnp.tanh(promote_to_float32(z) * half) * half + (1 - half)


def compute_cell(
    c_prev: jax.Array, gates: jax.Array, cont: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One step's ``c`` and ``h``, from the input, forget and output gates and the candidate."""
    i, f, o, g = jnp.split(gates, 4, axis=-1)
    c = cont * f * c_prev + i * g
    return c, o * jnp.tanh(c)


def cell_backward(
    c_prev: jax.Array, gates: jax.Array, cont: jax.Array, dc: jax.Array, dh: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The gradients of ``c_prev`` and ``z``."""
    i, f, o, g = jnp.split(gates, 4, axis=-1)
    tanh_c = jnp.tanh(compute_cell(c_prev, gates, cont)[0])
    dc = dc + dh * o * (1 - tanh_c**2)
    gate_gradients = [
        dc * g * i * (1 - i),
        dc * cont * c_prev * f * (1 - f),
        dh * tanh_c * o * (1 - o),
        dc * i * (1 - g**2),
    ]
    return dc * cont * f, jnp.concatenate(gate_gradients, axis=-1)


@layer(
    "LSTM",
    config=RecurrentParameter,
    bottoms=(2, 5),
    tops=(1, 3),
    labels=(1,),
    params=recurrent.PARAMS,
    carry=CARRY,
    residuals=True,
)
def lstm(
    cfg: RecurrentParameter, params: Blobs, x: Arrays, *, state: Blobs, num_tops: int = 1
) -> tuple[Arrays, Blobs, Arrays]:
    """LSTMUnit at every step, on a ``z`` of 4H values formed as in RNN. The top is ``h``.

    The bottoms are ``x`` (T, N, ...), ``cont`` (T, N), which is 0 where a sequence starts and
    otherwise 1, and optionally ``static`` (N, ...). The top is (T, N, H). The last ``h`` and ``c``
    are kept in the state, and the next call starts from them. With ``expose_hidden`` the first
    ``h`` and ``c`` are two extra bottoms instead, and the last two extra tops, all (1, N, H).
    """
    bottoms = recurrent.flatten_bottoms(cfg, x, state, CARRY)

    projected, compute_z = recurrent.project_inputs(params, bottoms)

    def step(carry: Arrays, projected: jax.Array, cont: jax.Array) -> Any:
        h_prev, c_prev = carry
        gates = materialize_on_cpu(activate_gates(compute_z(h_prev, cont, projected)))
        c, h = compute_cell(c_prev, gates, cont)
        h = h.astype(h_prev.dtype)
        return (h, c), gates, (h, c_prev)

    # The gates and ``c``, which is a running sum, are at least float32.
    start = bottoms.start
    last, gates, (h, c_prev) = recurrent.scan_in_place(
        step, start, promote_to_float32(projected), bottoms.cont
    )
    tops, state = recurrent.build_outputs(cfg, h, dict(zip(CARRY, last, strict=True)), num_tops)
    return tops, state, (gates, c_prev)


@lstm.def_init
def init(cfg: RecurrentParameter, key: jax.Array, x: Arrays) -> Blobs:
    return recurrent.init_blobs(cfg, key, x, CARRY, gates=4)


@lstm.def_backward
def lstm_backward(
    cfg: RecurrentParameter,
    params: Blobs,
    x: Arrays,
    y: Arrays,
    dy: Arrays,
    *,
    state: Blobs,
    residuals: Arrays,
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    bottoms, (gates, c_prev) = recurrent.flatten_bottoms(cfg, x, state, CARRY), residuals

    def step(dcarry: Arrays, gates: jax.Array, step_inputs: Arrays) -> Any:
        (dh, dc), (c_prev, cont, dh_top) = dcarry, step_inputs
        dc, dz = cell_backward(c_prev, gates, cont, dc, dh + dh_top)
        return (cont * (dz.astype(dh.dtype) @ params["hidden_weight"]), dc), dz, None

    last, steps = recurrent.get_final_state_gradients(bottoms, dy), (c_prev, bottoms.cont, dy[0])
    dstart, dz, _ = recurrent.scan_in_place(step, last, gates, steps, reverse=True)
    return recurrent.compute_gradients(params, x, bottoms, y[0], dz.astype(y[0].dtype), dstart)


lstm.def_example(recurrent.make_example)


@layer("LSTMUnit", bottoms=3, tops=2, labels=(2,))
def lstm_unit(cfg: None, params: Blobs, x: Arrays) -> Arrays:
    """``c = cont * sigmoid(f) * c_prev + sigmoid(i) * tanh(g)``, ``h = sigmoid(o) * tanh(c)``.

    The bottoms are ``c_prev`` (1, N, H), ``z`` (1, N, 4H), whose quarters are ``i``, ``f``,
    ``o`` and ``g``, and ``cont`` (1, N). The tops are ``c`` and ``h``.
    """
    c_prev, z, cont = x
    first = (1, *c_prev.shape[1:2])
    if c_prev.ndim != 3 or not (
        c_prev.shape[:2] == cont.shape == first and z.shape == (*first, 4 * c_prev.shape[2])
    ):
        raise ValueError("the bottoms must be (1, N, H), (1, N, 4H) and (1, N)")
    c, h = compute_cell(c_prev, activate_gates(z), cont[..., None].astype(z.dtype))
    return c, h.astype(z.dtype)


@lstm_unit.def_backward
def lstm_unit_backward(
    cfg: None, params: Blobs, x: Arrays, y: Arrays, dy: Arrays
) -> tuple[Blobs, tuple[jax.Array, jax.Array, None]]:
    return {}, (*cell_backward(x[0], activate_gates(x[1]), x[2][..., None], *dy), None)


@lstm_unit.def_example
def make_lstm_unit_example(cfg: None, key: jax.Array, x: Arrays) -> Arrays:
    return x[0], x[1], recurrent.make_random_cont(x[2])
