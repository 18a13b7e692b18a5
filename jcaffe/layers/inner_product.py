"""InnerProduct: the fully connected layer."""

import math

import jax

from jcaffe.fillers import fill
from jcaffe.kernels.matmul import multiply_transposed, sum_outer_products
from jcaffe.layers.axes import canonicalize_axis, get_trailing_axes
from jcaffe.registry import Blobs, layer
from jcaffe.schema import FillerParameter, UInt, config, field


@config("inner_product_param", 117)
class InnerProductParameter:
    num_output: UInt = field(0, number=1)
    bias_term: bool = field(True, number=2)
    weight_filler: FillerParameter | None = field(None, number=3)
    bias_filler: FillerParameter | None = field(None, number=4)
    axis: int = field(1, number=5)
    transpose: bool = field(False, number=6)


def split_input_shape(cfg: InnerProductParameter, x: jax.Array) -> tuple[tuple[int, ...], int]:
    """The axes that are kept, and K: the number of inputs to each output."""
    axis = canonicalize_axis(cfg.axis, x.ndim)
    return x.shape[:axis], math.prod(x.shape[axis:])


@layer(
    "InnerProduct",
    config=InnerProductParameter,
    params=("weight", "bias"),
    mixed_axes=get_trailing_axes,
)
def inner_product(cfg: InnerProductParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = x @ weight.T + bias``, with ``x`` flattened from ``axis`` to (M, K).

    ``weight`` is (N, K), or (K, N) with ``transpose``.
    """
    batch_shape, k = split_input_shape(cfg, x)
    rows, weight = x.reshape(math.prod(batch_shape), k), params["weight"]
    if (expected := weight.shape[0 if cfg.transpose else 1]) != k:
        raise ValueError(f"weight expects {expected} inputs, but {x.shape} gives {k}")
    y = rows @ weight if cfg.transpose else multiply_transposed(rows, weight)
    if cfg.bias_term:
        y = y + params["bias"]
    return y.reshape(*batch_shape, cfg.num_output)


@inner_product.def_init
def init(cfg: InnerProductParameter, key: jax.Array, x: jax.Array) -> Blobs:
    n, k = cfg.num_output, split_input_shape(cfg, x)[1]
    if n < 1:
        raise ValueError("num_output must be given, and positive")
    weight_key, bias_key = jax.random.split(key)
    shape = (k, n) if cfg.transpose else (n, k)
    blobs = {
        "weight": fill(cfg.weight_filler, weight_key, shape, x.dtype, transposed=cfg.transpose)
    }
    if cfg.bias_term:
        blobs["bias"] = fill(cfg.bias_filler, bias_key, (n,), x.dtype)
    return blobs


@inner_product.def_backward
def backward(
    cfg: InnerProductParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    batch_shape, k = split_input_shape(cfg, x)
    rows, dy = (
        x.reshape(math.prod(batch_shape), k),
        dy.reshape(math.prod(batch_shape), cfg.num_output),
    )
    weight = params["weight"].T if cfg.transpose else params["weight"]
    dweight = sum_outer_products(rows, dy) if cfg.transpose else sum_outer_products(dy, rows)
    return {"weight": dweight, "bias": dy.sum(axis=0)}, (dy @ weight).reshape(x.shape)
