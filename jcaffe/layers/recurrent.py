"""Code shared by RNN and LSTM: their bottoms, and the matrix products outside the loop.

Both compute ``z[t] = x[t] @ weight.T + bias + (cont[t] * h[t - 1]) @ hidden_weight.T``. Only the
last product depends on the previous step. The first, and each weight's gradient, is computed for
all steps in one product.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jcaffe.fillers import fill
from jcaffe.kernels.cpu.scheduling import materialize_on_cpu
from jcaffe.kernels.dispatch import estimate_element_count
from jcaffe.kernels.matmul import multiply_transposed
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs
from jcaffe.schema import FillerParameter, UInt, config, field

PARAMS = ("weight", "bias", "static_weight", "hidden_weight")
MAX_SMALL_BATCH_SIZE = 8


@config("recurrent_param", 146)
class RecurrentParameter:
    num_output: UInt = field(0, number=1)
    weight_filler: FillerParameter | None = field(None, number=2)
    bias_filler: FillerParameter | None = field(None, number=3)
    debug_info: bool = field(False, number=4)
    expose_hidden: bool = field(False, number=5)


def has_static_input(cfg: RecurrentParameter, x: Arrays, carry: tuple[str, ...]) -> bool:
    """Validate the bottoms' shapes, and return whether the third is a static input."""
    exposed_count = len(carry) if cfg.expose_hidden else 0
    if cfg.num_output < 1:
        raise ValueError("num_output must be given, and positive")
    if len(x) - exposed_count not in (2, 3):
        raise ValueError(
            f"{'with' if exposed_count else 'without'} expose_hidden, it takes "
            f"{2 + exposed_count} or {3 + exposed_count} bottoms, not {len(x)}"
        )
    if x[0].ndim < 2 or x[1].shape != x[0].shape[:2]:
        raise ValueError("bottom 0 must be (T, N, ...), and cont in bottom 1 must be (T, N)")
    static, n = len(x) - exposed_count == 3, x[0].shape[1]
    if static and x[2].shape[:1] != (n,):
        raise ValueError(f"the static input in bottom 2 must be (N, ...), with N = {n}")
    for i in range(len(x) - exposed_count, len(x)):
        if x[i].shape != (1, n, cfg.num_output):
            raise ValueError(f"the hidden state in bottom {i} must be {(1, n, cfg.num_output)}")
    return static


class Bottoms(NamedTuple):
    """The bottoms as (T, N, D), (T, N, 1) and (N, S), and the (N, H) states to start from."""

    x: jax.Array
    cont: jax.Array
    static: jax.Array | None
    start: Arrays


def flatten_bottoms(
    cfg: RecurrentParameter, x: Arrays, state: Blobs, carry: tuple[str, ...]
) -> Bottoms:
    """Flatten the bottoms. ``carry`` names the hidden states."""
    static = has_static_input(cfg, x, carry)
    (steps, n), dtype = x[1].shape, x[0].dtype
    if cfg.expose_hidden:
        start = tuple(first[0] for first in x[-len(carry) :])
    elif state[carry[0]].shape[0] == n:
        start = tuple(state[name] for name in carry)
    else:  # A batch of another size cannot continue the sequences of the last one.
        start = (jnp.zeros((n, cfg.num_output), dtype),) * len(carry)
    return Bottoms(
        x[0].reshape(steps, n, math.prod(x[0].shape[2:])),
        x[1][..., None].astype(dtype),
        x[2].reshape(n, math.prod(x[2].shape[1:])) if static else None,
        (
            start[0].astype(dtype),
            *(rest.astype(promote_to_float32(x[0]).dtype) for rest in start[1:]),
        ),
    )


def init_blobs(
    cfg: RecurrentParameter,
    key: jax.Array,
    x: Arrays,
    carry: tuple[str, ...],
    gates: int,
    **extra_shapes: tuple[int, ...],
) -> Blobs:
    """Create the blobs for a ``z`` of ``gates * H`` values, ``extra_shapes`` and a zero carry."""
    static, rows = has_static_input(cfg, x, carry), gates * cfg.num_output
    shapes = {"weight": (rows, math.prod(x[0].shape[2:])), "bias": (rows,)}
    if static:
        shapes["static_weight"] = (rows, math.prod(x[2].shape[1:]))
    shapes |= {"hidden_weight": (rows, cfg.num_output), **extra_shapes}
    blobs = {
        name: fill(
            cfg.weight_filler if len(shape) == 2 else cfg.bias_filler, blob_key, shape, x[0].dtype
        )
        for (name, shape), blob_key in zip(
            shapes.items(), jax.random.split(key, len(shapes)), strict=True
        )
    }
    zeros = jnp.zeros((x[0].shape[1], cfg.num_output), x[0].dtype)
    return blobs if cfg.expose_hidden else blobs | dict.fromkeys(carry, zeros)


def project_inputs(params: Blobs, bottoms: Bottoms) -> tuple[jax.Array, Callable[..., jax.Array]]:
    """``x @ weight.T`` for all steps, and a function that completes ``z`` for one step."""

    def apply_weight(source: jax.Array, name: str) -> jax.Array:
        if (expected := params[name].shape[1]) != source.shape[-1]:
            raise ValueError(f"{name} expects {expected} inputs, but gets {source.shape[-1]}")
        return source @ params[name].T

    offset = params["bias"] + (
        0 if bottoms.static is None else apply_weight(bottoms.static, "static_weight")
    )
    weight = params["hidden_weight"]
    is_small_batch = estimate_element_count(bottoms.x.shape[1]) <= MAX_SMALL_BATCH_SIZE
    transposed = materialize_on_cpu(weight.T)  # Once, and not at every step.

    def compute_z(h: jax.Array, cont: jax.Array, projected: jax.Array) -> jax.Array:
        return (
            projected
            + offset
            + (multiply_transposed(cont * h, weight) if is_small_batch else (cont * h) @ transposed)
        )

    return apply_weight(bottoms.x, "weight"), compute_z


def scan_in_place(
    step: Callable[..., Any], carry: Any, rows: jax.Array, xs: Any, reverse: bool = False
) -> tuple[Any, jax.Array, Any]:
    """`lax.scan` of ``step(carry, rows[t], xs[t]) -> carry, new rows[t], ys[t]``.

    On a CPU, allocation costs as much as the arithmetic, so one buffer holds the projected inputs,
    then the residuals, and finally ``dz``.
    """

    def run_step(state: Any, step_inputs: Any) -> tuple[Any, Any]:
        (carry, rows, row), (t, next_t, x) = state, step_inputs
        carry, row, y = step(carry, row, x)
        rows = jax.lax.dynamic_update_index_in_dim(rows, row, t, axis=0)
        # A row that is read after the write cannot race with it, so XLA copies nothing.
        return (carry, rows, jax.lax.dynamic_index_in_dim(rows, next_t, keepdims=False)), y

    step_indices = jnp.arange(rows.shape[0], dtype=jnp.uint32)
    steps = (step_indices, jnp.roll(step_indices, 1 if reverse else -1), xs)
    start = (carry, rows, rows[-1 if reverse else 0])
    (carry, rows, _), ys = jax.lax.scan(run_step, start, steps, reverse=reverse)
    return carry, rows, ys


def build_outputs(
    cfg: RecurrentParameter, y: jax.Array, last: Blobs, num_tops: int
) -> tuple[Arrays, Blobs]:
    """The tops and the state: the ``last`` hidden states are tops only with ``expose_hidden``."""
    tops = (y, *(value[None].astype(y.dtype) for value in last.values() if cfg.expose_hidden))
    if num_tops != len(tops):
        expected = f"with expose_hidden, it has {len(tops)} tops"
        expected = expected if cfg.expose_hidden else "without expose_hidden, it has 1 top"
        raise ValueError(f"{expected}, not {num_tops}")
    return tops, {} if cfg.expose_hidden else last


def get_final_state_gradients(bottoms: Bottoms, dy: Arrays) -> Arrays:
    """The gradients of the last hidden states, which are zeros unless those are tops."""
    gradients = (d[0].astype(first.dtype) for d, first in zip(dy[1:], bottoms.start, strict=False))
    return tuple(gradients) or tuple(map(jnp.zeros_like, bottoms.start))


def sum_outer_products(dz: jax.Array, source: jax.Array) -> jax.Array:
    """The gradient of a matrix that maps ``source`` to ``z``, summed over steps and items."""
    return jax.lax.collapse(dz, 0, -1).T @ jax.lax.collapse(source, 0, -1)


def compute_gradients(
    params: Blobs, x: Arrays, bottoms: Bottoms, h: jax.Array, dz: jax.Array, dstart: Arrays
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    """The gradients of `PARAMS` and of the bottoms, from every step's ``h`` and ``dz``."""
    grads = {
        "weight": sum_outer_products(dz, bottoms.x),
        "bias": promote_to_float32(dz).sum(axis=(0, 1)),
        "hidden_weight": sum_outer_products(
            dz, bottoms.cont * shift_time_steps(bottoms.start[0], h)
        ),
    }
    dx = [(dz @ params["weight"]).reshape(x[0].shape), None]
    if bottoms.static is not None:
        dz_sum = promote_to_float32(dz).sum(axis=0).astype(dz.dtype)
        grads["static_weight"] = sum_outer_products(dz_sum, bottoms.static)
        dx.append((dz_sum @ params["static_weight"]).reshape(x[2].shape))
    return grads, (*dx, *(d[None] for d in dstart))[: len(x)]


def shift_time_steps(start: jax.Array, values: jax.Array) -> jax.Array:
    """For each step, the value of the previous step, starting with ``start``."""
    return jnp.concatenate([start[None], values[:-1]])


def make_random_cont(normal: jax.Array) -> jax.Array:
    """A ``cont`` in which about one step in four starts a new sequence."""
    return (normal > -0.7).astype(normal.dtype)


def make_example(cfg: RecurrentParameter, key: jax.Array, x: Arrays) -> Arrays:
    """Valid bottoms for RNN and LSTM."""
    return x[0], make_random_cont(x[1]), *x[2:]
