"""Softmax: converts scores to probabilities."""

import jax
import numpy as np

from jcaffe.layers.axes import get_configured_axis, get_physical_axis
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, layer
from jcaffe.schema import Engine, config, field


@config("softmax_param", 125)
class SoftmaxParameter:
    engine: Engine = field("DEFAULT", number=1)
    axis: int = field(1, number=2)


def compute_softmax_vjp(p: jax.Array, dp: jax.Array, axis: int) -> jax.Array:
    """The gradient of the scores, from the probabilities ``p`` and their gradient ``dp``."""
    return p * (dp - (p * dp).sum(axis, keepdims=True))


@layer("Softmax", config=SoftmaxParameter, mixed_axes=get_configured_axis)
def softmax(
    cfg: SoftmaxParameter, params: Blobs, x: jax.Array, *, channel_axis: int = 1
) -> jax.Array:
    """``y = exp(x) / sum(exp(x))`` along ``axis``. It does not overflow."""
    return jax.nn.softmax(
        promote_to_float32(x), get_physical_axis(cfg.axis, x.ndim, channel_axis)
    ).astype(x.dtype)


@softmax.def_backward
def backward(
    cfg: SoftmaxParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    return {}, compute_softmax_vjp(
        promote_to_float32(y), dy, get_physical_axis(cfg.axis, x.ndim, channel_axis)
    )


@softmax.def_numpy_forward
def compute_softmax_in_numpy(cfg: SoftmaxParameter, params: Blobs, x: np.ndarray) -> np.ndarray:
    powers = np.exp(x - x.max(cfg.axis, keepdims=True))
    return powers / powers.sum(cfg.axis, keepdims=True)
