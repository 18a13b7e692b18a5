"""RNN: the plain recurrent layer."""

import jax
import jax.numpy as jnp

from jcaffe.layers import recurrent
from jcaffe.layers.precision import promote_to_float32
from jcaffe.layers.recurrent import RecurrentParameter
from jcaffe.registry import Arrays, Blobs, layer

CARRY = ("h",)


@layer(
    "RNN",
    config=RecurrentParameter,
    bottoms=(2, 4),
    tops=(1, 2),
    labels=(1,),
    params=(*recurrent.PARAMS, "output_weight", "output_bias"),
    carry=CARRY,
    residuals=True,
)
def rnn(
    cfg: RecurrentParameter, params: Blobs, x: Arrays, *, state: Blobs, num_tops: int = 1
) -> tuple[Arrays, Blobs, jax.Array]:
    """``h[t] = tanh(z[t])``, and the top is ``tanh(h @ output_weight.T + output_bias)``.

    ``z[t]`` is the sum of ``x[t] @ weight.T``, ``bias``, ``static @ static_weight.T`` and
    ``(cont[t] * h[t - 1]) @ hidden_weight.T``.

    The bottoms are ``x`` (T, N, ...), ``cont`` (T, N), which is 0 where a sequence starts and
    otherwise 1, and optionally ``static`` (N, ...). The top is (T, N, H). The last ``h`` is kept
    in the state, and the next call starts from it. With ``expose_hidden`` the first ``h`` is an
    extra bottom instead, and the last an extra top, both (1, N, H).
    """
    bottoms = recurrent.flatten_bottoms(cfg, x, state, CARRY)
    projected, compute_z = recurrent.project_inputs(params, bottoms)

    def step(
        h: jax.Array, projected: jax.Array, cont: jax.Array
    ) -> tuple[jax.Array, jax.Array, None]:
        h = jnp.tanh(compute_z(h, cont, projected))
        return h, h, None

    last, h, _ = recurrent.scan_in_place(step, bottoms.start[0], projected, bottoms.cont)
    y = jnp.tanh(h @ params["output_weight"].T + params["output_bias"])
    return *recurrent.build_outputs(cfg, y, {"h": last}, num_tops), h


@rnn.def_init
def init(cfg: RecurrentParameter, key: jax.Array, x: Arrays) -> Blobs:
    size = cfg.num_output
    return recurrent.init_blobs(
        cfg, key, x, CARRY, gates=1, output_weight=(size, size), output_bias=(size,)
    )


@rnn.def_backward
def backward(
    cfg: RecurrentParameter,
    params: Blobs,
    x: Arrays,
    y: Arrays,
    dy: Arrays,
    *,
    state: Blobs,
    residuals: jax.Array,
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    bottoms, h = recurrent.flatten_bottoms(cfg, x, state, CARRY), residuals
    dout = dy[0] * (1 - y[0] ** 2)

    def step(
        dh_next: jax.Array, dh_top: jax.Array, step_inputs: Arrays
    ) -> tuple[jax.Array, jax.Array, None]:
        h, cont = step_inputs
        dz = (dh_top + dh_next) * (1 - h**2)
        return cont * (dz @ params["hidden_weight"]), dz, None

    (dlast,), dh = recurrent.get_final_state_gradients(bottoms, dy), dout @ params["output_weight"]
    dstart, dz, _ = recurrent.scan_in_place(step, dlast, dh, (h, bottoms.cont), reverse=True)
    grads, dx = recurrent.compute_gradients(params, x, bottoms, h, dz, (dstart,))
    grads["output_weight"] = recurrent.sum_outer_products(dout, h)
    grads["output_bias"] = promote_to_float32(dout).sum(axis=(0, 1))
    return grads, dx


rnn.def_example(recurrent.make_example)
