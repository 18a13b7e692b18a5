"""The layers for clips, (N, C, D, H, W): C3D's and video-caffe's."""

from typing import Literal

import jax

from jcaffe.layers.convolution import (
    DECLARATIONS,
    convolution,
    convolution_backward,
    convolution_init,
)
from jcaffe.layers.forks.depthwise import FUNCTIONS
from jcaffe.layers.pooling import pooling
from jcaffe.layers.windows import ConvolutionParameter, PoolingParameter, make_pooling_window
from jcaffe.registry import Blobs, layer
from jcaffe.schema import BlobShape, FillerParameter, UInt, config


@config("convolution3d_param")
class Convolution3DParameter:
    num_output: UInt
    kernel_size: UInt
    kernel_depth: UInt
    stride: UInt = 1
    temporal_stride: UInt = 1
    pad: UInt = 0
    temporal_pad: UInt = 0
    bias_term: bool = True
    weight_filler: FillerParameter | None = None
    bias_filler: FillerParameter | None = None
    # These change no result in the fork either.
    group: UInt = 1
    filter_group: UInt = 1


@config("pooling3d_param")
class Pooling3DParameter:
    kernel_size: UInt
    kernel_depth: UInt
    pool: Literal["MAX", "AVE"] = "MAX"
    stride: UInt = 1
    temporal_stride: UInt = 1
    pad: UInt = 0


def validate_clip_rank(x: jax.Array) -> None:
    if x.ndim != 5:
        raise ValueError(f"needs a bottom with 5 axes, (N, C, D, H, W), not {x.ndim}")


@layer("Convolution3D", config=Convolution3DParameter, params=("weight", "bias"))
def convolution_3d(cfg: ConvolutionParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """Convolution over (N, C, D, H, W). C3D stores ``bias`` as (1, 1, 1, 1, O).

    ``kernel_depth`` and the ``temporal_`` fields are for D, and the others for H and W.
    """
    return convolution(cfg, params, x)


@convolution_3d.def_setup
def create_convolution_config(cfg: Convolution3DParameter, x: jax.Array) -> ConvolutionParameter:
    validate_clip_rank(x)
    return ConvolutionParameter(
        num_output=cfg.num_output,
        kernel_size=(cfg.kernel_depth, cfg.kernel_size, cfg.kernel_size),
        stride=(cfg.temporal_stride, cfg.stride, cfg.stride),
        pad=(cfg.temporal_pad, cfg.pad, cfg.pad),
        bias_term=cfg.bias_term,
        weight_filler=cfg.weight_filler,
        bias_filler=cfg.bias_filler,
    )


def expand_to_five_axes(blobs: Blobs) -> Blobs:
    return {name: jax.lax.broadcast_to_rank(blob, 5) for name, blob in blobs.items()}


@convolution_3d.def_init
def init(cfg: ConvolutionParameter, key: jax.Array, x: jax.Array) -> Blobs:
    return expand_to_five_axes(convolution_init(cfg, key, x))


@convolution_3d.def_backward
def backward(
    cfg: ConvolutionParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    grads, dx = convolution_backward(cfg, params, x, y, dy)
    return expand_to_five_axes(grads), dx


# The rest run the stock layers' own functions.
nd_convolution = layer("NdConvolution", **DECLARATIONS, **FUNCTIONS)(convolution.forward)
POOLING_DECLARATION = {"tops": (1, 1), "backward": pooling.backward, "window": pooling.window}
nd_pooling = layer("NdPooling", config=PoolingParameter, **POOLING_DECLARATION)(pooling.forward)
pooling_3d = layer("Pooling3D", config=Pooling3DParameter, **POOLING_DECLARATION)(pooling.forward)


@nd_convolution.def_setup
def check_convolution(cfg: ConvolutionParameter, x: jax.Array) -> None:
    if cfg.kernel_shape is None:
        raise ValueError("kernel_shape must be given")


@nd_pooling.def_setup
def check_pooling(cfg: PoolingParameter, x: jax.Array) -> None:
    if cfg.pool == "STOCHASTIC":
        raise ValueError("pool must be MAX or AVE")
    # The fork leaves such a window's divisor to cuDNN, which need not agree with Caffe.
    if cfg.pool == "AVE" and any(
        high > low for low, high in make_pooling_window(cfg, x.shape[2:]).pad
    ):
        raise ValueError("with pool: AVE, the last window must end within the padded input")


@pooling_3d.def_setup
def create_pooling_config(cfg: Pooling3DParameter, x: jax.Array) -> PoolingParameter:
    validate_clip_rank(x)
    if cfg.pad and cfg.pool != "AVE":
        raise ValueError("only AVE pooling takes a pad")
    block = PoolingParameter(
        pool=cfg.pool,
        kernel_shape=BlobShape(dim=(cfg.kernel_depth, cfg.kernel_size, cfg.kernel_size)),
        stride_shape=BlobShape(dim=(cfg.temporal_stride, cfg.stride, cfg.stride)),
        pad_shape=BlobShape(dim=(0, cfg.pad, cfg.pad)),
    )
    # Unlike Caffe, C3D keeps a last window that holds only padding.
    if any(high < low for low, high in make_pooling_window(block, x.shape[2:]).pad):
        raise ValueError(f"with pad {cfg.pad}, the last window lies outside the input")
    return block
