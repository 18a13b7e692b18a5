"""Lstm, from CTPN and caffe_ocr: Caffe's LSTM, with a zero initial state in every pass."""

import jax
import jax.numpy as jnp

from jcaffe.layers import lstm as stock
from jcaffe.layers.recurrent import Arrays, RecurrentParameter
from jcaffe.registry import Blobs, layer
from jcaffe.schema import FillerParameter, UInt, config


@config("lstm_param")
class LSTMParameter:
    num_output: UInt = 0
    clipping_threshold: float = 0.0
    weight_filler: FillerParameter | None = None
    bias_filler: FillerParameter | None = None


def create_stock_arguments(
    cfg: LSTMParameter, x: jax.Array
) -> tuple[RecurrentParameter, Arrays, Blobs]:
    """The block, the bottoms and the state with which Caffe's LSTM computes the same."""
    block = RecurrentParameter(
        num_output=cfg.num_output, weight_filler=cfg.weight_filler, bias_filler=cfg.bias_filler
    )
    zeros = jnp.zeros((x.shape[1], cfg.num_output), x.dtype)
    return block, (x, jnp.ones(x.shape[:2], x.dtype)), dict.fromkeys(stock.CARRY, zeros)


PARAMS = ("weight", "hidden_weight", "bias")


@layer("Lstm", config=LSTMParameter, params=PARAMS, residuals=True)
def lstm(cfg: LSTMParameter, params: Blobs, x: jax.Array) -> tuple[jax.Array, Arrays]:
    """``h`` at every step, (T, N, H), for ``x`` (T, N, D). ``h`` and ``c`` start at 0."""
    block, bottoms, state = create_stock_arguments(cfg, x)
    (y,), _, residuals = stock.lstm(block, params, bottoms, state=state)
    return y, residuals


@lstm.def_setup
def setup(cfg: LSTMParameter, x: jax.Array, *, train: bool) -> None:
    if x.ndim != 3:
        raise ValueError("needs a bottom with 3 axes, (T, N, D): the forks differ on any other")
    if train and cfg.clipping_threshold > 0:
        raise ValueError(
            "clipping_threshold is not supported in training. Remove it, and use the "
            "solver's clip_gradients"
        )


@lstm.def_init
def init(cfg: LSTMParameter, key: jax.Array, x: jax.Array) -> Blobs:
    block, bottoms, _ = create_stock_arguments(cfg, x)
    blobs = stock.init(block, key, bottoms)
    return {name: blobs[name] for name in PARAMS}


@lstm.def_backward
def backward(
    cfg: LSTMParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    residuals: Arrays,
) -> tuple[Blobs, jax.Array | None]:
    block, bottoms, state = create_stock_arguments(cfg, x)
    grads, dx = stock.lstm_backward(
        block, params, bottoms, (y,), (dy,), state=state, residuals=residuals
    )
    return grads, dx[0]
