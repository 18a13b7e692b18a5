"""PSROIPooling, from R-FCN: each bin of a region averages channels of its own."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.cpu.scheduling import materialize_array
from jcaffe.kernels.dispatch import dispatch_by_platform, estimate_element_count, map_over_batch
from jcaffe.kernels.window import gather_in_bounds, sum_terms
from jcaffe.layers.forks import regions
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import config

MAX_WINDOW_EXTENT = 16  # The rows and the columns of a window are unrolled.


@config("psroi_pooling_param")
class PSROIPoolingParameter:
    spatial_scale: float
    output_dim: int
    group_size: int


class Bins(NamedTuple):
    """Along one axis, the first and the end pixel of each region's bins, both (G, R)."""

    begin: jax.Array
    end: jax.Array

    def compute_weights(self, pixels: jax.Array, dtype: np.dtype) -> jax.Array:
        """(G, R, P): the weights in each bin's mean of ``pixels``, (P,) or (G, R, P)."""
        begin, end = self.begin[..., None], self.end[..., None]
        inside = (pixels >= begin) & (pixels < end)
        return inside / jnp.maximum(end - begin, 1).astype(dtype)


def compute_bins(cfg: PSROIPoolingParameter, x: Arrays) -> tuple[jax.Array, Bins, Bins]:
    """Return each region's image, (R,), then the bins of the rows and of the columns."""
    _, c, h, w = get_image_shape(x[0])
    if min(cfg.output_dim, cfg.group_size) < 1 or c != cfg.output_dim * cfg.group_size**2:
        raise ValueError(
            f"output_dim {cfg.output_dim} times the square of group_size {cfg.group_size} must "
            f"equal the {c} channels"
        )
    image, corners = regions.read_regions(x)
    left, top, right, bottom = regions.round_half_away(corners).T[..., None]

    def compute_axis_bins(first: jax.Array, last: jax.Array, size: int) -> Bins:
        start = first * regions.get_spatial_scale(cfg)
        length = jnp.maximum((last + 1) * cfg.spatial_scale - start, 0.1)
        begin, end = regions.compute_bin_edges(start, length, cfg.group_size)
        return Bins(*(edge.T.clip(0, size).astype(jnp.int32) for edge in (begin, end)))

    return image, compute_axis_bins(top, bottom, h), compute_axis_bins(left, right, w)


def compute_bin_weights(x: jax.Array, image: jax.Array, rows: Bins, columns: Bins) -> Arrays:
    """Return the row weights, (B, R, N H), and column weights, (B, R, W), of the B bins."""
    (n, _, h, w), group_size = x.shape, len(rows.begin)
    image_mask = (image[:, None] == jnp.arange(n))[..., None]
    row_weights = rows.compute_weights(jnp.arange(h), x.dtype)[:, :, None] * image_mask
    i, j = np.divmod(np.arange(group_size**2), group_size)
    return jax.lax.collapse(row_weights, 2)[i], columns.compute_weights(jnp.arange(w), x.dtype)[j]


def map_over_bins(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """``function`` over the bins, given their `compute_bin_weights` and one more array."""
    element_count = estimate_element_count(*arrays[0].shape, arrays[1].shape[-1])
    return map_over_batch(element_count, lambda arguments: function(*arguments), arrays)


def group_by_bin(x: jax.Array, group_size: int) -> jax.Array:
    """(N, D B, H, W) as (B, N, H, W, D), for B bins."""
    n, c, h, w = x.shape
    return x.reshape(n, c // group_size**2, group_size**2, h, w).transpose(2, 0, 3, 4, 1)


def average_by_products(x: jax.Array, image: jax.Array, rows: Bins, columns: Bins) -> jax.Array:
    """(B, R, D): each bin's mean, as a weighted sum over all pixels."""

    def average_bin(rows: jax.Array, columns: jax.Array, features: jax.Array) -> jax.Array:
        n, h, w, d = features.shape
        strips = rows @ features.reshape(n * h, w * d)
        return (strips.reshape(-1, w, d) * columns[..., None]).sum(axis=1)

    weights = compute_bin_weights(x, image, rows, columns)
    return map_over_bins(average_bin, *weights, group_by_bin(x, len(rows.begin)))


def average_in_windows(
    window: tuple[int, int], x: jax.Array, image: jax.Array, rows: Bins, columns: Bins
) -> jax.Array:
    """`average_by_products` for bins no larger than ``window``, which is all that each reads."""
    (n, _, h, w), (height, width), group_size = x.shape, window, len(rows.begin)
    features = materialize_array(group_by_bin(x, group_size))
    d, values = features.shape[-1], features.ravel()
    top, left = jnp.minimum(rows.begin, h - height), jnp.minimum(columns.begin, w - width)
    plane = jnp.arange(group_size**2).reshape(group_size, group_size, 1) * n + image.clip(0, n - 1)
    starts, row_weights, column_weights = jax.tree.map(
        materialize_array,
        (
            ((plane * h + top[:, None]) * w + left) * d,
            rows.compute_weights(top[..., None] + np.arange(height), x.dtype),
            columns.compute_weights(left[..., None] + np.arange(width), x.dtype),
        ),
    )

    def average_bin_row(arguments: Arrays) -> jax.Array:
        starts, row_weights = arguments
        strips = sum_terms(
            gather_in_bounds(values, starts + i * w * d, width * d) * row_weights[:, i, None]
            for i in range(height)
        )
        strips = materialize_array(strips).reshape(*starts.shape, width, d)
        return sum_terms(strips[:, :, j] * column_weights[..., j, None] for j in range(width))

    return jax.lax.collapse(jax.lax.map(average_bin_row, (starts, row_weights)), 0, 2)


def average_on_cpu(x: jax.Array, image: jax.Array, rows: Bins, columns: Bins) -> jax.Array:
    """Use `average_in_windows`, unless a region that exceeds the image has a larger bin."""
    height, width = (min(size, size // len(rows.begin) + 2) for size in x.shape[2:])
    if max(height, width) > MAX_WINDOW_EXTENT:
        return average_by_products(x, image, rows, columns)
    fits = (rows.end - rows.begin <= height) & (columns.end - columns.begin <= width)
    in_windows = functools.partial(average_in_windows, (height, width))
    return jax.lax.cond(fits.all(), in_windows, average_by_products, x, image, rows, columns)


@layer("PSROIPooling", config=PSROIPoolingParameter, bottoms=2, labels=(1,), pools_regions=True)
def psroi_pooling(cfg: PSROIPoolingParameter, params: Blobs, x: Arrays) -> jax.Array:
    """(R, D, G, G): the mean of channel ``(d, i, j)`` in bin ``(i, j)`` of each region.

    The bottoms are features (N, D G G, H, W) and regions (R, 5), with D the ``output_dim`` and G
    the ``group_size``. An empty bin is 0.
    """
    bins, features = compute_bins(cfg, x), promote_to_float32(x[0])
    flops = estimate_element_count(x[1].shape[0], *features.shape)
    y = dispatch_by_platform(flops, average_on_cpu, average_by_products, features, *bins)
    y = y.transpose(1, 2, 0).reshape(-1, cfg.output_dim, cfg.group_size, cfg.group_size)
    return regions.mask_invalid_regions(y.astype(x[0].dtype), x)


@psroi_pooling.def_backward
def backward(
    cfg: PSROIPoolingParameter, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, tuple[jax.Array, None]]:
    rows, columns = compute_bin_weights(promote_to_float32(x[0]), *compute_bins(cfg, x))
    n, _, h, w = x[0].shape

    def scatter_bin(rows: jax.Array, columns: jax.Array, dy: jax.Array) -> jax.Array:
        return rows.T @ jax.lax.collapse(columns[..., None] * dy[:, None], 1)

    dx = map_over_bins(scatter_bin, rows, columns, jax.lax.collapse(dy, 2).transpose(2, 0, 1))
    dx = dx.reshape(-1, n, h, w, cfg.output_dim).transpose(1, 4, 0, 2, 3)
    return {}, (dx.reshape(x[0].shape), None)


@psroi_pooling.def_example
def create_example(cfg: PSROIPoolingParameter, key: jax.Array, x: Arrays) -> Arrays:
    return regions.create_example_regions(key, x, cfg.spatial_scale)
