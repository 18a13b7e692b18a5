"""NVCaffe's BatchNorm: Caffe's arithmetic, with other rules for its settings and its blobs."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jcaffe.layers import batch_norm as stock
from jcaffe.layers.batch_norm import BatchNormParameter
from jcaffe.registry import layer

MIN_EPS = 1e-5


def apply_nvcaffe_rules(cfg: BatchNormParameter, x: jax.Array) -> BatchNormParameter:
    """NVCaffe's: the phase alone chooses the statistics, and ``eps`` is at least 1e-5.

    ``state`` holds moving averages, not the sums described below.
    """
    return dataclasses.replace(
        cfg, use_global_stats=None, eps=max(cfg.eps, MIN_EPS), scale_bias=stock.is_affine(cfg)
    )


def apply_digits_rules(cfg: BatchNormParameter, x: jax.Array) -> BatchNormParameter:
    """That of NVCaffe 0.15 and DIGITS: as NVCaffe's, but it always has a scale and a bias."""
    return apply_nvcaffe_rules(dataclasses.replace(cfg, scale_bias=True), x)


def is_digits_order(blobs: list[np.ndarray]) -> bool:
    """Whether five flat blobs are (scale, bias, mean, variance, factor)."""
    if blobs[4].size > 1 or blobs[2].size > 1:
        return blobs[4].size == 1
    # With one channel the sizes are equal, and NVCaffe misreads its own files as DIGITS' order.
    # The values decide instead: an unused factor is 0 or 1, and untrained statistics are 0.
    is_factor = [bool(np.isclose(blob, (0, 1), rtol=1e-6, atol=0).any()) for blob in blobs]
    is_untrained = np.any(blobs[0]) and not np.any(blobs[2:])
    return bool(is_untrained or (is_factor[4] and not is_factor[2]))


def upgrade_blobs(blobs: list[np.ndarray]) -> list[np.ndarray]:
    """Flat blobs in the order (mean, variance, factor, scale, bias). cuDNN's are (1, C, 1, 1)."""
    blobs = [blob.ravel() for blob in blobs]
    has_all_values = len(blobs) == 5 and all(blob.size for blob in blobs)
    return blobs[2:] + blobs[:2] if has_all_values and is_digits_order(blobs) else blobs


def convert_to_digits_order(blobs: list[np.ndarray]) -> list[np.ndarray]:
    """Flat blobs in the order (scale, bias, mean, variance, factor)."""
    blobs = upgrade_blobs(blobs)
    return blobs[3:] + blobs[:3]


# The functions are Caffe's own, so the optimising passes and the ONNX rule apply.
DECLARED: dict[str, Any] = stock.DECLARATIONS | {"init": stock.init, "backward": stock.backward}

layer(
    "BatchNorm",
    **DECLARED,
    engine="nvcaffe",
    setup=apply_nvcaffe_rules,
    upgrade_blobs=upgrade_blobs,
    fixed_multipliers=True,
)(stock.batch_norm.forward)

# It saves in DIGITS' order too, which is the only evidence for it.
layer(
    "BatchNorm",
    **DECLARED | {"order": ("scale", "bias", "mean", "variance", "factor")},
    engine="digits",
    setup=apply_digits_rules,
    upgrade_blobs=convert_to_digits_order,
)(stock.batch_norm.forward)
