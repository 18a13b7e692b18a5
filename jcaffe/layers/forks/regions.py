"""Helpers for the layers that pool regions of interest.

Their second bottom has a row for each region: the image's index, then xmin, ymin, xmax and ymax.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays

MAX_BINS = 2**16  # Per axis of a region. They are enumerated when the net is built.


def read_regions(x: Arrays) -> tuple[jax.Array, jax.Array]:
    """Each region's image, (R,), and its corners, (R, 4), in float32 as the forks have them."""
    if not x[1].ndim or math.prod(x[1].shape[1:]) != 5:
        raise ValueError("the second bottom needs 5 values a row: image, xmin, ymin, xmax, ymax")
    rows = x[1].reshape(x[1].shape[0], 5).astype(jnp.float32)
    return rows[:, 0].astype(jnp.int32), rows[:, 1:]


def pad_regions(corners: jax.Array, pad_ratio: float) -> jax.Array:
    """(R, 4) corners, moved outwards by ``pad_ratio`` of the region's width and height."""
    if not pad_ratio:
        return corners
    if math.isinf(pad_ratio):
        raise ValueError("pad_ratio must be finite")
    pads = (corners[:, 2:] - corners[:, :2] + 1) * pad_ratio
    return corners + jnp.hstack([-pads, pads])


def get_spatial_scale(cfg: Any) -> float:
    """Return the validated ``spatial_scale``: feature pixels per image pixel."""
    if not 0 < cfg.spatial_scale < math.inf:
        raise ValueError(f"spatial_scale must be positive and finite, not {cfg.spatial_scale}")
    return cfg.spatial_scale


def get_pooled_size(cfg: Any) -> tuple[int, int]:
    """Return the validated ``pooled_h`` and ``pooled_w``."""
    if min(cfg.pooled_h, cfg.pooled_w) < 1:
        raise ValueError("pooled_h and pooled_w must be given, and positive")
    if max(cfg.pooled_h, cfg.pooled_w) > MAX_BINS:
        raise ValueError(f"pooled_h and pooled_w must be at most {MAX_BINS:,}")
    return cfg.pooled_h, cfg.pooled_w


def mask_invalid_regions(y: jax.Array, x: Arrays) -> jax.Array:
    """``y``, with NaN for each region whose image is not in the batch."""
    image = read_regions(x)[0].reshape(-1, 1, 1, 1)
    return jnp.where((image >= 0) & (image < x[0].shape[0]), y, jnp.nan)


def round_half_away(values: jax.Array) -> jax.Array:
    """C's ``round``."""
    return jax.lax.round(values, jax.lax.RoundingMethod.AWAY_FROM_ZERO)


def compute_bin_edges(
    start: jax.Array | int, length: jax.Array, bins: int
) -> tuple[jax.Array, jax.Array]:
    """Return the start and end of each of ``bins`` bins of (R, 1) lengths, rounded outwards."""
    # XLA's division can have an error of 1 ulp, which moves an edge by one pixel. So this divides
    # at reduced precision, then adds the quotient of the remainder.
    coarse = jax.lax.reduce_precision(length / bins, exponent_bits=8, mantissa_bits=10)
    edges = jnp.arange(bins + 1, dtype=length.dtype) * (coarse + (length - coarse * bins) / bins)
    return jnp.floor(edges[:, :-1] + start), jnp.ceil(edges[:, 1:] + start)


def create_example_regions(key: jax.Array, x: Arrays, scale: float) -> Arrays:
    """The bottoms, with regions that lie in the images."""
    n, _, h, w = get_image_shape(x[0])
    samples = jax.random.uniform(key, (x[1].shape[0], 5), promote_to_float32(x[1]).dtype)
    corners = samples[:, 1:].reshape(-1, 2, 2).sort(axis=1) * jnp.array([w, h]) / scale
    rows = jnp.hstack([jnp.floor(samples[:, :1] * n), corners.reshape(-1, 4)])
    return x[0], rows.reshape(x[1].shape)
