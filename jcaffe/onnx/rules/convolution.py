"""Convolution, Deconvolution and Im2col. The depthwise forks are Convolution."""

import math
from typing import Any

import numpy as np

from jcaffe.kernels.window import Window
from jcaffe.layers import convolution
from jcaffe.layers.axes import canonicalize_axis
from jcaffe.layers.forks import video
from jcaffe.layers.windows import ConvolutionParameter
from jcaffe.onnx.graph import Graph, Value, Weights, multiply_sizes
from jcaffe.onnx.lookup import rule


def get_window_attributes(window: Window) -> dict[str, Any]:
    """Return the ONNX attributes that describe ``window``."""
    low, high = zip(*window.pad, strict=True)
    dilations = {"dilations": window.dilation} if max(window.dilation) > 1 else {}
    return {
        "kernel_shape": window.kernel,
        "strides": window.stride,
        "pads": low + high,
        **dilations,
    }


def _apply_convolution(
    g: Graph, kind: str, cfg: ConvolutionParameter, params: Weights, x: Value
) -> Value:
    axis, window = canonicalize_axis(cfg.axis, x.ndim), convolution.get_layer_window(cfg, x.built)
    batch, size, weight = x.shape[:axis], x.shape[axis + 1 :], params["weight"]
    output_size = (
        window.compute_output_size(size) if kind == "Conv" else window.compute_input_size(size)
    )
    if not size:  # ONNX needs a spatial axis.
        weight, window = weight[..., None], Window((1,), (1,), ((0, 0),), (1,))
    images = x.reshape(multiply_sizes(batch), x.shape[axis], *size or [1])
    y = g.op(
        kind, images, weight, params.get("bias"), group=cfg.group, **get_window_attributes(window)
    )
    return y if axis == 1 and size else y.reshape(*batch, cfg.num_output, *output_size)


@rule(convolution.convolution)
def export_convolution(g: Graph, cfg: ConvolutionParameter, params: Weights, x: Value) -> Value:
    return _apply_convolution(g, "Conv", cfg, params, x)


@rule(video.convolution_3d)
def export_convolution_3d(g: Graph, cfg: ConvolutionParameter, params: Weights, x: Value) -> Value:
    flat_params = {name: blob.ravel() if name == "bias" else blob for name, blob in params.items()}
    return _apply_convolution(g, "Conv", cfg, flat_params, x)


@rule(convolution.deconvolution)
def export_deconvolution(g: Graph, cfg: ConvolutionParameter, params: Weights, x: Value) -> Value:
    return _apply_convolution(g, "ConvTranspose", cfg, params, x)


@rule(convolution.im2col)
def export_im2col(g: Graph, cfg: ConvolutionParameter, params: Weights, x: Value) -> Value:
    """Convolve each channel with one one-hot filter per kernel offset."""
    axis, window = canonicalize_axis(cfg.axis, x.ndim), convolution.get_layer_window(cfg, x.built)
    size, count = x.shape[axis + 1 :], math.prod(window.kernel)
    filters = np.eye(count, dtype=np.float32).reshape(count, 1, *window.kernel)
    y = g.op("Conv", x.reshape(-1, 1, *size), filters, **get_window_attributes(window))
    return y.reshape(*x.shape[:axis], x.shape[axis] * count, *window.compute_output_size(size))
