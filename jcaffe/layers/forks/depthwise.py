"""DepthwiseConvolution and ConvolutionDepthwise: Convolution with a group for each channel."""

import dataclasses

import jax

from jcaffe.layers.convolution import DECLARATIONS, convolution
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.windows import ConvolutionParameter
from jcaffe.registry import layer

# Both run Convolution's own functions, so every pass that speeds it up applies to them too.
FUNCTIONS = {
    "window": convolution.window,
    "init": convolution.init,
    "backward": convolution.backward,
    "allows_channels_last": convolution.allows_channels_last,
}
depthwise_convolution = layer("DepthwiseConvolution", **DECLARATIONS, **FUNCTIONS)(
    convolution.forward
)
convolution_depthwise = layer("ConvolutionDepthwise", **DECLARATIONS, **FUNCTIONS)(
    convolution.forward
)


@depthwise_convolution.def_setup
def group_by_channel(cfg: ConvolutionParameter, x: jax.Array) -> ConvolutionParameter:
    """If ``group`` is omitted, each channel is one group."""
    return cfg if cfg.group != 1 else dataclasses.replace(cfg, group=get_image_shape(x)[1])


@convolution_depthwise.def_setup
def filter_by_channel(cfg: ConvolutionParameter, x: jax.Array) -> ConvolutionParameter:
    """This fork reads neither ``num_output`` nor ``group``: each channel has one filter."""
    channels = get_image_shape(x)[1]
    return dataclasses.replace(cfg, num_output=channels, group=channels)
