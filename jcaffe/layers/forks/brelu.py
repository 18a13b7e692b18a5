"""BReLU, from the dehazing nets: Clip under another name and block."""

import jax

from jcaffe.layers.piecewise import ClipParameter, clip
from jcaffe.registry import layer
from jcaffe.schema import config


@config("brelu_param")
class BReLUParameter:
    minval: float
    maxval: float


brelu = layer("BReLU", config=BReLUParameter, elementwise=True, backward=clip.backward)(
    clip.forward
)


@brelu.def_setup
def setup(cfg: BReLUParameter, x: jax.Array) -> ClipParameter:
    # If minval > maxval, the fork returns the upper bound, and Clip the lower.
    return ClipParameter(min=min(cfg.minval, cfg.maxval), max=cfg.maxval)
