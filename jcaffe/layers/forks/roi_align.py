"""ROIAlign and ROIAlignment: each region is resampled to one size, with no rounding.

Forks wrote the layer from Mask R-CNN's paper, and each samples at different positions.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.dispatch import estimate_element_count, map_over_batch
from jcaffe.layers.forks import regions, taps
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.forks.roi_pooling import ROIPoolingParameter
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, Evidence, layer
from jcaffe.schema import UInt, config

MAX_SAMPLES = 64  # Per axis of a bin.


@config("roi_align_param")
class ROIAlignParameter:
    pooled_h: UInt = 0
    pooled_w: UInt = 0
    spatial_scale: float = 1.0
    sampling_ratio: int | None = None


@config("roi_alignment_param")
class ROIAlignmentParameter:
    pooled_h: UInt = 0
    pooled_w: UInt = 0
    spatial_scale: float = 1.0


ROIAlignConfig = tuple[ROIAlignParameter, ROIPoolingParameter]


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The config of any fork, in one form. A bin has ``samples`` points per axis."""

    fork: Literal["detectron", "mscnn", "frcnn", "affordance"]
    bins: tuple[int, int]
    scale: float
    samples: int = 1
    pad_ratio: float = 0.0
    cubic: bool = False

    def compute_fractions(self, bins: int) -> np.ndarray:
        """Return each point's position as a fraction of a region that has ``bins`` bins."""
        if self.fork == "mscnn":
            return np.linspace(0, 1, bins + 1, dtype=np.float32)
        return (np.arange(bins * self.samples, dtype=np.float32) + 0.5) / (bins * self.samples)


def compute_axis_taps(
    cfg: Sampling, first: jax.Array, last: jax.Array, bins: int, size: int
) -> taps.Taps:
    """The (R, points) taps along one axis, for regions between (R, 1) feature coordinates."""
    t = cfg.compute_fractions(bins)
    if cfg.fork == "detectron":
        points = first + t * jnp.maximum(last - first, 1)
        return taps.mask_taps(
            (points >= -1) & (points <= size), taps.compute_linear_taps(points, size)
        )
    if cfg.fork == "mscnn":
        points = (1 - t) * first + t * last  # Exact at the ends, which often lie on the edge.
        inside = (last > first) & (points >= 0) & (points <= size)
        return taps.mask_taps(inside, taps.compute_linear_taps(points - 0.5, size))
    if cfg.fork == "affordance":  # The centre of each bin after clipping to the features.
        length = jnp.maximum(last - first + 1, 1)
        low, high = ((first + (t + side / bins) * length).clip(0, size - 1) for side in (-0.5, 0.5))
        return taps.compute_linear_taps((low + high) / 2, size)
    # This fork clips a region to the image size instead of the feature size, and a linear
    # sample on the last pixel is 0.
    first, last = jnp.maximum(first, 0), jnp.minimum(last, jnp.floor(size / cfg.scale + 0.5) - 1)
    points = jnp.minimum(first + t * jnp.maximum(last - first + 1, 1), size - 1)
    if cfg.cubic:
        return taps.compute_cubic_taps(points, size)
    return taps.mask_taps(points < size - 1, taps.compute_linear_taps(points, size))


def compute_region_taps(cfg: Sampling, x: Arrays, h: int, w: int) -> tuple[taps.Taps, taps.Taps]:
    """The taps of the points' rows, indexed across the batch, and of their columns."""
    image, corners = regions.read_regions(x)
    left, top, right, bottom = (regions.pad_regions(corners, cfg.pad_ratio) * cfg.scale).T[
        ..., None
    ]
    rows = [
        (image[:, None] * h + i, weight)
        for i, weight in compute_axis_taps(cfg, top, bottom, cfg.bins[0], h)
    ]
    return rows, compute_axis_taps(cfg, left, right, cfg.bins[1], w)


def iterate_tap_pairs(axis_taps: tuple[taps.Taps, taps.Taps], w: int) -> Iterator[Arrays]:
    """Each tap of the grid of points: (..., P, Q) pixels, and their (..., P, Q, 1) weights."""
    for (i, a), (j, b) in itertools.product(*axis_taps):
        yield i[..., None] * w + j[..., None, :], (a[..., None] * b[..., None, :])[..., None]


def sample_bins(
    cfg: Sampling, images: jax.Array, axis_taps: tuple[taps.Taps, taps.Taps]
) -> list[jax.Array]:
    """For each of a bin's points in turn, the (..., bins, bins, C) values of (N, H, W, C)."""
    pixels, s = jax.lax.collapse(images, 0, 3), cfg.samples
    grid: Any = sum(
        pixels.take(index, axis=0, mode="clip") * weight
        for index, weight in iterate_tap_pairs(axis_taps, images.shape[2])
    )
    return [grid[..., i::s, j::s, :] for i, j in np.ndindex(s, s)]


def resample_regions(cfg: Sampling, x: Arrays, channel_axis: int) -> jax.Array:
    """The top of any of the layers."""
    _, c, h, w = get_image_shape(x[0], channel_axis)
    images = jnp.moveaxis(promote_to_float32(x[0]), channel_axis, -1)

    def pool_region(axis_taps: Any) -> jax.Array:
        values = sample_bins(cfg, images, axis_taps)
        if cfg.fork != "frcnn":
            return jnp.stack(values).mean(axis=0)
        # Autodiff of `max` tests equality, which fails if XLA recomputes with other rounding.
        return functools.reduce(lambda best, other: jnp.where(other > best, other, best), values)

    y = map_over_batch(
        estimate_element_count(x[1].shape[0], *cfg.bins, c),
        pool_region,
        compute_region_taps(cfg, x, h, w),
    )
    return jnp.moveaxis(regions.mask_invalid_regions(y.astype(x[0].dtype), x), -1, channel_axis)


def backward(
    cfg: Sampling, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array, *, channel_axis: int = 1
) -> tuple[Blobs, tuple[jax.Array, None]]:
    (n, c, h, w), s = get_image_shape(x[0], channel_axis), cfg.samples
    axis_taps, dy = (
        compute_region_taps(cfg, x, h, w),
        jnp.moveaxis(promote_to_float32(dy), channel_axis, -1),
    )
    if cfg.fork == "frcnn":
        values = sample_bins(
            cfg, jnp.moveaxis(promote_to_float32(x[0]), channel_axis, -1), axis_taps
        )
        dvalues = jax.nn.one_hot(jnp.stack(values).argmax(axis=0), s * s, axis=0, dtype=dy.dtype)
    else:
        dvalues = jnp.full((s * s, 1, 1, 1, 1), 1 / s**2, dy.dtype)
    dgrid = (dvalues * dy).reshape(s, s, *dy.shape).transpose(2, 3, 0, 4, 1, 5)
    dgrid = dgrid.reshape(dy.shape[0], dy.shape[1] * s, dy.shape[2] * s, c)
    dx = jnp.zeros((n * h * w, c), dy.dtype)
    for index, weight in iterate_tap_pairs(axis_taps, w):
        dx = dx.at[index].add(weight * dgrid, mode="drop")
    return {}, (jnp.moveaxis(dx.reshape(n, h, w, c), -1, channel_axis), None)


def create_example(cfg: Sampling, key: jax.Array, x: Arrays) -> Arrays:
    return regions.create_example_regions(key, x, cfg.scale)


DECLARED: dict[str, Any] = {"bottoms": 2, "labels": (1,), "channels_last": True}
DECLARED |= {"backward": backward, "example": create_example, "pools_regions": True}
BLOCKS = (ROIAlignParameter, ROIPoolingParameter)


def select_engine(evidence: Evidence) -> str | None:
    """The fork's own fields identify it, or else the layers that propose its regions."""
    align_cfg, pooling = (
        evidence.spec.get_block(ROIAlignParameter),
        evidence.spec.get_block(ROIPoolingParameter),
    )
    if align_cfg.sampling_ratio is not None and pooling == ROIPoolingParameter():
        return None
    if pooling.has_frcnn_fields or evidence.net.has_type("FrcnnProposal"):
        return "frcnn"
    if evidence.net.has_type("BoxOutput", "DecodeBBox"):
        return "mscnn"
    raise evidence.create_ambiguity_error(
        "Detectron's has only roi_align_param, with a sampling_ratio",
        mscnn="MS-CNN and Cascade R-CNN",
        frcnn="makefile/frcnn",
    )


@layer("ROIAlign", config=BLOCKS, select_engine=select_engine, **DECLARED)
def roi_align(cfg: Sampling, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """(R, C, pooled_h, pooled_w): the mean of bilinear samples in each bin, as in Detectron.

    The bottoms are features (N, C, H, W) and regions (R, 5), whose corners are multiplied by
    ``spatial_scale``. A bin has ``sampling_ratio`` evenly spaced points along each axis. With
    ``roi_pooling_param``, the layer is one of the other engines.
    """
    return resample_regions(cfg, x, channel_axis)


@layer("ROIAlign", config=BLOCKS, engine="mscnn", **DECLARED)
def corner_roi_align(
    cfg: Sampling, params: Blobs, x: Arrays, *, channel_axis: int = 1
) -> jax.Array:
    """(R, C, pooled_h + 1, pooled_w + 1): MS-CNN's and Cascade R-CNN's samples at bins' corners."""
    return resample_regions(cfg, x, channel_axis)


@layer("ROIAlign", config=BLOCKS, engine="frcnn", **DECLARED)
def max_roi_align(cfg: Sampling, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """The GPU code of makefile/frcnn: the largest of four bicubic samples in each bin.

    ``bi_type: 0`` makes them bilinear, and ``is_multi_interpolate: false`` takes only one.
    """
    return resample_regions(cfg, x, channel_axis)


@layer("ROIAlignment", config=ROIAlignmentParameter, **DECLARED)
def roi_alignment(cfg: Sampling, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """(R, C, pooled_h, pooled_w): AffordanceNet's one bilinear sample in the middle of each bin.

    The bottoms are those of ROIAlign. A region extends one feature pixel beyond its corner.
    """
    return resample_regions(cfg, x, channel_axis)


def create_sampling(fork: Any, block: Any, **options: Any) -> Sampling:
    return Sampling(
        fork, regions.get_pooled_size(block), regions.get_spatial_scale(block), **options
    )


def get_pooling_block(cfg: ROIAlignConfig) -> ROIPoolingParameter:
    if cfg[0] != ROIAlignParameter():
        raise ValueError("this fork's ROIAlign takes roi_pooling_param, and no roi_align_param")
    return cfg[1]


@roi_align.def_setup
def detectron_setup(cfg: ROIAlignConfig, x: Arrays) -> Sampling:
    align_cfg = cfg[0]
    if align_cfg.sampling_ratio is None or not 0 < align_cfg.sampling_ratio <= MAX_SAMPLES:
        raise ValueError(
            f"sampling_ratio must be from 1 to {MAX_SAMPLES}: jcaffe does not adapt it to a region"
        )
    return create_sampling("detectron", align_cfg, samples=align_cfg.sampling_ratio)


@corner_roi_align.def_setup
def mscnn_setup(cfg: ROIAlignConfig, x: Arrays) -> Sampling:
    block = get_pooling_block(cfg)
    if block.has_frcnn_fields:
        raise ValueError('bi_type and is_multi_interpolate belong to the engine "frcnn"')
    return create_sampling("mscnn", block, pad_ratio=block.pad_ratio)


@max_roi_align.def_setup
def frcnn_setup(cfg: ROIAlignConfig, x: Arrays) -> Sampling:
    block = get_pooling_block(cfg)
    if block.bi_type not in (None, 0, 1):
        raise ValueError(f"bi_type must be 0 for bilinear or 1 for bicubic, not {block.bi_type}")
    points, cubic = 1 if block.is_multi_interpolate is False else 2, block.bi_type != 0
    return create_sampling("frcnn", block, samples=points, pad_ratio=block.pad_ratio, cubic=cubic)


@roi_alignment.def_setup
def affordance_setup(cfg: ROIAlignmentParameter, x: Arrays) -> Sampling:
    return create_sampling("affordance", cfg)
