"""AutoCrop, from RCF. It is the Crop of HED, of CRF-as-RNN and of the first FCNs."""

from collections.abc import Callable

import jax

from jcaffe.layers import crop as stock
from jcaffe.layers.axes import get_trailing_axes
from jcaffe.layers.crop import CropParameter
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import LayerParameter


@layer(
    "AutoCrop", bottoms=2, labels=(1,), mixed_axes=get_trailing_axes, window=stock.get_window_rule
)
def auto_crop(cfg: CropParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """Crops bottom 0 to the height and width of bottom 1, so that their pixels are aligned.

    The offsets are derived from the kernels, strides and pads upstream of each bottom, and are
    valid for any input size. The net's inputs are assumed to be aligned with each other.
    """
    return stock.crop(cfg, params, x, channel_axis=channel_axis)


auto_crop.def_backward(stock.backward)


@auto_crop.def_setup
def setup(cfg: None, x: Arrays, *, align: Callable[[], tuple[int, ...]]) -> CropParameter:
    for bottom in x:
        get_image_shape(bottom)
    return CropParameter(offset=align())


hed_crop = layer(
    "Crop",
    config=CropParameter,
    bottoms=2,
    labels=(1,),
    engine="hed",
    mixed_axes=get_trailing_axes,
    window=stock.get_window_rule,
    backward=stock.backward,
    allows_channels_last=stock.allows_channels_last,
)(auto_crop.forward)


@hed_crop.def_setup
def align_unless_configured(
    cfg: CropParameter, x: Arrays, *, spec: LayerParameter, align: Callable[[], tuple[int, ...]]
) -> CropParameter:
    has_crop_param = any(isinstance(block, CropParameter) for block in spec.blocks)
    return cfg if has_crop_param else setup(None, x, align=align)
