"""Parameter: a blob that is learned directly."""

import jax
import jax.numpy as jnp

from jcaffe.fillers import fill
from jcaffe.registry import Blobs, layer
from jcaffe.schema import BlobShape, FillerParameter, config, field


@config("parameter_param", 145)
class ParameterParameter:
    shape: BlobShape | None = field(None, number=1)
    filler: FillerParameter | None = None


@layer("Parameter", config=ParameterParameter, bottoms=0, params=("value",))
def parameter(cfg: ParameterParameter, params: Blobs, x: tuple[()]) -> jax.Array:
    """``y = value``, a blob of the given ``shape``.

    ``filler`` gives its initial values, which default to zeros. Caffe has no such field.
    """
    return params["value"]


@parameter.def_init
def init(cfg: ParameterParameter, key: jax.Array, x: tuple[()]) -> Blobs:
    shape = cfg.shape.dim if cfg.shape else ()
    if min(shape, default=0) < 0:
        raise ValueError(f"shape must have no dim below 0, but is {list(shape)}")
    return {"value": fill(cfg.filler, key, shape, jnp.float32)}


@parameter.def_backward
def backward(
    cfg: ParameterParameter, params: Blobs, x: tuple[()], y: jax.Array, dy: jax.Array
) -> tuple[Blobs, tuple[()]]:
    return {"value": dy}, ()
