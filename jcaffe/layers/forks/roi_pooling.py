"""ROIPooling, from Fast R-CNN: max pooling of each region to one size."""

import jax
import jax.numpy as jnp

from jcaffe.kernels.dispatch import estimate_element_count, map_over_batch
from jcaffe.layers.forks import regions
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config


@config("roi_pooling_param")
class ROIPoolingParameter:
    pooled_h: UInt = 0
    pooled_w: UInt = 0
    spatial_scale: float = 1.0
    pad_ratio: float = 0.0  # MS-CNN's field.
    # Only for ROIAlign, which shares this block in makefile/frcnn.
    bi_type: UInt | None = None
    is_multi_interpolate: bool | None = None

    @property
    def has_frcnn_fields(self) -> bool:
        return (self.bi_type, self.is_multi_interpolate) != (None, None)


def compute_bins(cfg: ROIPoolingParameter, corners: jax.Array, h: int, w: int) -> list[jax.Array]:
    """The bins' first and end rows, each (R, pooled_h), then their first and end columns."""
    (row_bins, column_bins), corners = (
        regions.get_pooled_size(cfg),
        regions.pad_regions(corners, cfg.pad_ratio),
    )
    if cfg.has_frcnn_fields:
        raise ValueError("bi_type and is_multi_interpolate are only for ROIAlign")
    scaled = corners * regions.get_spatial_scale(cfg)
    left, top, right, bottom = regions.round_half_away(scaled).T[..., None]
    return [
        (first + edge).clip(0, size).astype(jnp.int32)
        for first, last, bin_count, size in (
            (top, bottom, row_bins, h),
            (left, right, column_bins, w),
        )
        for edge in regions.compute_bin_edges(0, jnp.maximum(last - first + 1, 1), bin_count)
    ]


def find_bin_maxima(cfg: ROIPoolingParameter, images: jax.Array, x: Arrays) -> Arrays:
    """Each bin's first maximum, (R, pooled_h, pooled_w, C), and its pixel index in (N, H, W, C).

    An empty bin gets 0, and an out-of-range index.
    """
    n, h, w, c = images.shape
    image, corners = regions.read_regions(x)
    pixels = jax.lax.stop_gradient(images).reshape(n * h * w, c)

    def search_region(region: Arrays) -> Arrays:
        image, top, bottom, left, right = region
        max_height, max_width = (bottom - top).max(), (right - left).max()

        def update_maximum(i: jax.Array, best: Arrays) -> Arrays:
            # Smaller bins stay on their last row or column while the larger ones finish.
            row = jnp.minimum(top + i // max_width, bottom - 1)
            index = (image * h + row[:, None]) * w + jnp.minimum(left + i % max_width, right - 1)
            value = pixels.take(index, axis=0, mode="clip")
            is_greater = value > best[0]
            return jnp.where(is_greater, value, best[0]), jnp.where(
                is_greater, index[..., None], best[1]
            )

        first = ((image * h + top[:, None]) * w + left)[..., None]
        start = pixels.take(first[..., 0], axis=0, mode="clip")
        best = (start, jnp.broadcast_to(first, start.shape))
        value, argmax = jax.lax.fori_loop(1, max_height * max_width, update_maximum, best)
        is_nonempty = ((bottom > top)[:, None] & (right > left))[..., None]
        return jnp.where(is_nonempty, value, 0), jnp.where(is_nonempty, argmax, n * h * w)

    element_count = estimate_element_count(image.shape[0], cfg.pooled_h, cfg.pooled_w, c)
    return map_over_batch(element_count, search_region, (image, *compute_bins(cfg, corners, h, w)))


@jax.custom_jvp
def select_maxima(pixels: jax.Array, argmax: jax.Array, maxima: jax.Array) -> jax.Array:
    """Return ``maxima``, which equals ``pixels[argmax[..., c], c]``."""
    return maxima


@select_maxima.defjvp
def select_maxima_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    # Autodiff cannot go through the search, whose length depends on the data.
    pixels, argmax, _ = primals
    tangent = tangents[0].at[argmax, jnp.arange(pixels.shape[1])].get(mode="fill", fill_value=0)
    return select_maxima(*primals), tangent


@layer(
    "ROIPooling",
    config=ROIPoolingParameter,
    bottoms=2,
    labels=(1,),
    residuals=True,
    channels_last=True,
    pools_regions=True,
)
def roi_pooling(
    cfg: ROIPoolingParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1
) -> tuple[jax.Array, jax.Array]:
    """(R, C, pooled_h, pooled_w): the maximum in each bin of each region, or 0 in an empty bin.

    The bottoms are features (N, C, H, W) and regions (R, 5), whose corners are multiplied by
    ``spatial_scale`` and rounded. Before that, ``pad_ratio`` extends each side by that fraction
    of the region. The argmax indices are saved for backward.
    """
    n, c, h, w = get_image_shape(x[0], channel_axis)
    images = jnp.moveaxis(x[0], channel_axis, -1)
    maxima, argmax = find_bin_maxima(cfg, images, x)
    y = select_maxima(images.reshape(n * h * w, c), argmax, maxima)
    return jnp.moveaxis(regions.mask_invalid_regions(y, x), -1, channel_axis), argmax


@roi_pooling.def_backward
def backward(
    cfg: ROIPoolingParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    residuals: jax.Array,
    channel_axis: int = 1,
) -> tuple[Blobs, tuple[jax.Array, None]]:
    n, c, h, w = get_image_shape(x[0], channel_axis)
    dy = promote_to_float32(jnp.moveaxis(dy, channel_axis, -1))
    dx = jnp.zeros((n * h * w, c), dy.dtype).at[residuals, jnp.arange(c)].add(dy, mode="drop")
    return {}, (jnp.moveaxis(dx.reshape(n, h, w, c), -1, channel_axis), None)


@roi_pooling.def_example
def create_example(cfg: ROIPoolingParameter, key: jax.Array, x: Arrays) -> Arrays:
    return regions.create_example_regions(key, x, cfg.spatial_scale)
