"""BatchNorm and the forks' BN, LRN, MVN, Normalize, GRN and Softmax."""

from typing import Any

import numpy as np

from jcaffe.kernels.window import Window
from jcaffe.layers import batch_norm, lrn, mvn, softmax
from jcaffe.layers.axes import canonicalize_axis
from jcaffe.layers.forks import bn, grn, normalize
from jcaffe.layers.forks.images import get_non_channel_axes, reshape_per_channel
from jcaffe.onnx.graph import Graph, Value, Values, Weights
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.pooling import apply_average_pool


def broadcast_channels(blob: Any, x: Value) -> Any:
    return reshape_per_channel(blob, x.built, 1)


def normalise_with_stored_statistics(g: Graph, x: Value, eps: float, *blobs: Any) -> Value:
    """``blobs`` are the scale, the bias, the mean and the variance."""
    return g.op("BatchNormalization", x, *(np.ravel(blob) for blob in blobs), epsilon=eps)


def normalise_with_batch_statistics(
    g: Graph, x: Value, eps: float, scale: Any, bias: Any
) -> Values:
    """Normalise with batch statistics. Return the top, the mean and the variance."""
    axes = get_non_channel_axes(x.built, 1)
    mean = g.reduce("Mean", x, axes)
    centred = x - mean
    variance = g.reduce("Mean", centred * centred, axes)
    gain = broadcast_channels(scale, x) / g.op("Sqrt", variance + eps)
    return centred * gain + broadcast_channels(bias, x), mean, variance


@rule(batch_norm.batch_norm)
def export_batch_norm(
    g: Graph, cfg: batch_norm.BatchNormParameter, params: Any, x: Value, *, train: bool
) -> Value:
    ones = np.ones_like(params["mean"])
    affine = params.get("scale", ones), params.get("bias", 0 * ones)
    if batch_norm.uses_global_stats(cfg, train):
        statistics = map(np.asarray, batch_norm.get_stored_statistics(cfg, params))
        return normalise_with_stored_statistics(g, x, cfg.eps, *affine, *statistics)
    return normalise_with_batch_statistics(g, x, cfg.eps, *affine)[0]


@rule(bn.pspnet_bn)
def export_pspnet_bn(
    g: Graph, cfg: bn.BNParameter, params: Weights, x: Value, *, train: bool
) -> Value:
    affine = params["slope"], params["bias"]
    if train and not cfg.frozen:
        return normalise_with_batch_statistics(g, x, cfg.eps, *affine)[0]
    return normalise_with_stored_statistics(
        g, x, cfg.eps, *affine, params["mean"], params["variance"]
    )


@rule(bn.segnet_bn)
def export_segnet_bn(
    g: Graph, cfg: bn.BNParameter, params: Weights, x: Value, *, num_tops: int
) -> Any:
    scale, shift = params["scale"], params["shift"]
    if cfg.bn_mode == "INFERENCE":
        return (
            x * broadcast_channels(scale, x) + broadcast_channels(shift, x),
            0 * scale,
            0 * scale,
        )[:num_tops]
    y, *statistics = normalise_with_batch_statistics(g, x, bn.SEGNET_EPS, scale, shift)
    return (y, *(statistic.reshape(*scale.shape) for statistic in statistics))[:num_tops]


@rule(lrn.lrn)
def export_lrn(g: Graph, cfg: lrn.LRNParameter, params: Weights, x: Value) -> Value:
    n, is_across_channels = cfg.local_size, cfg.norm_region == "ACROSS_CHANNELS"
    if (
        is_across_channels and min(cfg.alpha, cfg.beta) > 0
    ):  # ONNX Runtime's LRN requires alpha, beta > 0.
        return g.op("LRN", x, size=n, alpha=cfg.alpha, beta=cfg.beta, bias=cfg.k)
    kernel = (n, 1, 1) if is_across_channels else (n, n)
    ones = (1,) * len(kernel)
    window = Window(kernel, ones, tuple((k // 2, k // 2) for k in kernel), ones)
    squares = g.op("Unsqueeze", x * x, [1]) if is_across_channels else x * x
    mean = apply_average_pool(g, squares, window)
    mean = g.op("Squeeze", mean, [1]) if is_across_channels else mean
    return x * (mean * cfg.alpha + (cfg.k if is_across_channels else 1)) ** -cfg.beta


@rule(mvn.mvn)
def export_mvn(g: Graph, cfg: mvn.MVNParameter, params: Weights, x: Value) -> Value:
    axes = (1, 2, 3) if cfg.across_channels else (2, 3)
    x = x.reshape(*x.shape, *[1] * (4 - x.ndim))
    centred = x - g.reduce("Mean", x, axes)
    if not cfg.normalize_variance:
        return centred
    return centred / (g.op("Sqrt", g.reduce("Mean", centred * centred, axes)) + cfg.eps)


@rule(normalize.normalize)
def export_normalize(
    g: Graph, cfg: normalize.NormalizeParameter, params: Weights, x: Value
) -> Value:
    squares = g.reduce("Sum", x * x, range(1, x.ndim if cfg.across_spatial else 2))
    return x / g.op("Sqrt", squares + cfg.eps) * broadcast_channels(params["scale"], x)


@rule(normalize.normalization)
def export_unscaled_normalize(g: Graph, cfg: None, params: Weights, x: Value) -> Value:
    return x / g.op("Sqrt", g.reduce("Sum", x * x, [1]) + normalize.UNIT_NORM_CONFIG.eps)


@rule(grn.grn)
def export_grn(g: Graph, cfg: grn.GRNParameter, params: Weights, x: Value) -> Value:
    return x / g.op("Sqrt", g.reduce("Sum", x * x, [1]) + cfg.bias)


@rule(softmax.softmax, sharp=True)
def export_softmax(g: Graph, cfg: softmax.SoftmaxParameter, params: Weights, x: Value) -> Value:
    return g.op("Softmax", x, axis=canonicalize_axis(cfg.axis, x.ndim))
