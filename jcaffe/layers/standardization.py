"""The formula that LayerNorm, RMSNorm and GroupNorm share. They differ in their `Grouping`."""

from typing import Any, NamedTuple

import jax

from jcaffe.fillers import fill
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs
from jcaffe.schema import FillerParameter


class Grouping(NamedTuple):
    """Which values of a blob are normalized together.

    Attributes:
        shape: The shape in which the blob is viewed.
        statistic_axes: The axes of that view over which the mean and the variance are taken.
        parameter_axes: The axes of that view that ``scale`` and ``bias`` span.
        is_centered: Whether the mean is subtracted.
    """

    shape: tuple[int, ...]
    statistic_axes: tuple[int, ...]
    parameter_axes: tuple[int, ...]
    is_centered: bool = True

    def broadcast_parameter(self, blob: Any) -> Any:
        """Reshape ``scale`` or ``bias`` so that it broadcasts against `shape`."""
        return blob.reshape(
            [n if i in self.parameter_axes else 1 for i, n in enumerate(self.shape)]
        )

    def compute_mean(self, values: jax.Array) -> jax.Array:
        """The mean of each group of ``values``, which has `shape`."""
        return values.mean(self.statistic_axes, keepdims=True)


def standardize_groups(grouping: Grouping, eps: float, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """``x`` with unit variance, in ``grouping.shape``, and each group's inverse deviation."""
    x = promote_to_float32(x).reshape(grouping.shape)
    if grouping.is_centered:
        x = x - grouping.compute_mean(x)
    inverse_deviation = jax.lax.rsqrt(grouping.compute_mean(x * x) + eps)
    return x * inverse_deviation, inverse_deviation


def normalize_groups(grouping: Grouping, eps: float, params: Blobs, x: jax.Array) -> jax.Array:
    """Standardize ``x``, and apply those of ``scale`` and ``bias`` that ``params`` has."""
    if not eps >= 0:
        raise ValueError(f"eps must be at least 0, not {eps:g}")
    y, _ = standardize_groups(grouping, eps, x)
    if "scale" in params:
        y = y * grouping.broadcast_parameter(params["scale"])
    if "bias" in params:
        y = y + grouping.broadcast_parameter(params["bias"])
    return y.reshape(x.shape).astype(x.dtype)


def compute_normalization_vjp(
    grouping: Grouping, eps: float, params: Blobs, x: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    """The gradients of the ``params`` and the ``x`` of `normalize_groups`."""
    unit, inverse_deviation = standardize_groups(grouping, eps, x)
    dy = promote_to_float32(dy).reshape(grouping.shape)
    shared_axes = [axis for axis in range(dy.ndim) if axis not in grouping.parameter_axes]
    sums = {"scale": (dy * unit).sum(shared_axes), "bias": dy.sum(shared_axes)}
    dunit = dy * grouping.broadcast_parameter(params["scale"]) if "scale" in params else dy
    dx = dunit - unit * grouping.compute_mean(dunit * unit)
    if grouping.is_centered:
        dx = dx - grouping.compute_mean(dunit)
    dparams = {name: sums[name].reshape(blob.shape) for name, blob in params.items()}
    return dparams, (dx * inverse_deviation).reshape(x.shape)


def init_scale_and_bias(cfg: Any, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> Blobs:
    """The blobs that ``cfg.scale_term`` and ``cfg.bias_term`` request: by default, 1 and 0."""
    scale_key, bias_key = jax.random.split(key)
    blobs = {}
    if cfg.scale_term:
        blobs["scale"] = fill(cfg.scale_filler or FillerParameter(value=1), scale_key, shape, dtype)
    if cfg.bias_term:
        blobs["bias"] = fill(cfg.bias_filler, bias_key, shape, dtype)
    return blobs
