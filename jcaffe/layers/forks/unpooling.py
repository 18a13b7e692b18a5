"""Unpooling, from DeconvNet: SegNet's Upsample under another name and block."""

from typing import Annotated, Literal

from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.forks.upsample import Arrays, UpsampleParameter, unpool
from jcaffe.registry import layer
from jcaffe.schema import Enum, UInt, config


@config("unpooling_param")
class UnpoolingParameter:
    unpool: Annotated[Literal["MAX"], Enum("UnpoolMethod")] = "MAX"
    unpool_size: UInt | None = None
    unpool_h: UInt | None = None
    unpool_w: UInt | None = None
    # The mask holds each value's output index, so the fork does not read these.
    kernel_size: UInt = 0
    kernel_h: UInt = 0
    kernel_w: UInt = 0
    stride: UInt = 1
    stride_h: UInt = 0
    stride_w: UInt = 0
    pad: UInt = 0


SHARED_ATTRIBUTES = ("bottoms", "labels", "backward", "indices", "example")

unpooling = layer(
    "Unpooling",
    "UnPooling",
    config=UnpoolingParameter,
    **{name: getattr(unpool, name) for name in SHARED_ATTRIBUTES},
)(unpool.forward)


@unpooling.def_setup
def setup(cfg: UnpoolingParameter, x: Arrays) -> UpsampleParameter:
    # With a wider mask, the fork reads the first item's extra channels for later items.
    # Here each item reads its own first channels.
    (n, c, h, w), mask = map(get_image_shape, x)
    if mask != (n, max(c, mask[1]), h, w):
        raise ValueError("the mask must have the shape of the first bottom, or more channels")
    pair = (cfg.unpool_h, cfg.unpool_w)
    height, width = (cfg.unpool_size,) * 2 if pair == (None, None) else pair
    if not (height and width) or (cfg.unpool_size and any(pair)):
        raise ValueError("give either unpool_size, or both unpool_h and unpool_w")
    return UpsampleParameter(upsample_h=height, upsample_w=width)
