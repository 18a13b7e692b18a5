"""DeformableConvolution: a convolution whose taps are displaced by predicted offsets."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.cpu.scheduling import choose_chunk_size, materialize_array
from jcaffe.kernels.dispatch import dispatch_by_platform, estimate_element_count
from jcaffe.kernels.window import Window
from jcaffe.layers.convolution import convolution_init, get_window_rule
from jcaffe.layers.forks import taps
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32
from jcaffe.layers.windows import ConvolutionParameter, check_kernel_fits, make_convolution_window
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config


@config("deformable_convolution_param")
class DeformableConvolutionParameter(ConvolutionParameter):
    deformable_group: UInt = 4


def compute_base_positions(window: Window, size: tuple[int, int]) -> list[np.ndarray]:
    """The row and the column that each output's K taps read with no offset.

    They broadcast to (H', W', K, 1).
    """
    outputs, kernel = (
        np.indices(window.compute_output_size(size), sparse=True),
        np.indices(window.kernel),
    )
    axes = zip(outputs, kernel, window.stride, window.dilation, window.pad, strict=True)
    return [
        np.add.outer(p * stride - pad, q.ravel() * dilation)[..., None].astype(np.float32)
        for p, q, stride, dilation, (pad, _) in axes
    ]


def reshape_bottoms(cfg: DeformableConvolutionParameter, x: Arrays, channel_axis: int) -> Arrays:
    """The bottoms as (N, H, W, G, C / G) and (N, H', W', K, G, 2), for G deformable groups."""
    (n, c, h, w), window = get_image_shape(x[0], channel_axis), make_convolution_window(cfg, 2)
    groups, size, k = (
        cfg.deformable_group,
        window.compute_output_size((h, w)),
        int(np.prod(window.kernel)),
    )
    check_kernel_fits(window, (h, w))
    if cfg.axis not in (1, -3):
        raise ValueError(f"axis must be 1, not {cfg.axis}")
    if groups < 1 or c % groups:
        raise ValueError(f"deformable_group {groups} must divide the {c} channels")
    if get_image_shape(x[1], channel_axis) != (expected := (n, groups * k * 2, *size)):
        raise ValueError(f"with deformable_group {groups}, the offsets must be {expected}")
    images, offsets = (jnp.moveaxis(bottom, channel_axis, -1) for bottom in x)
    offsets = promote_to_float32(offsets).reshape(n, *size, groups, k, 2).swapaxes(3, 4)
    return images.reshape(n, h, w, groups, c // groups), offsets


def iterate_corners(
    cfg: DeformableConvolutionParameter, images: jax.Array, offsets: jax.Array
) -> Iterator[Arrays]:
    """For each of the 4 pixels around a tap: its index, its weight, and the weight's derivatives.

    The index is (N, H', W', K, G), flattened over all but the last axis of ``images``.
    """
    n, h, w, groups, _ = images.shape
    base = compute_base_positions(make_convolution_window(cfg, 2), (h, w))
    row, column = base[0] + offsets[..., 0], base[1] + offsets[..., 1]
    # The last row and column are replicated for one pixel; any negative coordinate samples 0.
    inside = (row >= 0) & (row < h) & (column >= 0) & (column < w)
    rows, columns = (
        zip(taps.mask_taps(inside, taps.compute_linear_taps(points, size)), (-1, 1), strict=True)
        for points, size in ((row, h), (column, w))
    )
    item = jnp.arange(n).reshape(-1, 1, 1, 1, 1)
    for ((i, a), row_sign), ((j, b), column_sign) in itertools.product(rows, columns):
        index = ((item * h + i) * w + j) * groups + np.arange(groups)
        yield index, (a * b)[..., None], jnp.stack([row_sign * b, column_sign * a], axis=-1)


def gather_pixels(images: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.collapse(images, 0, 4).take(index, axis=0, mode="clip")


def sample_patches(
    cfg: DeformableConvolutionParameter, images: jax.Array, corner_taps: Any
) -> jax.Array:
    """(..., K, group, C / group): the value of each tap, from the results of `iterate_corners`."""
    samples: Any = sum(
        gather_pixels(images, pixel_index) * weight for pixel_index, weight, *_ in corner_taps
    )
    group_channels = images.shape[3] * images.shape[4] // cfg.group
    return samples.astype(images.dtype).reshape(*samples.shape[:-2], cfg.group, group_channels)


def reshape_filters(cfg: DeformableConvolutionParameter, weight: jax.Array) -> jax.Array:
    """(group, O / group, K, C / group)."""
    return weight.reshape(cfg.group, -1, weight.shape[1], weight[0, 0].size).swapaxes(2, 3)


@layer(
    "DeformableConvolution",
    config=DeformableConvolutionParameter,
    params=("weight", "bias"),
    bottoms=2,
    window=get_window_rule,  # That of zero offsets, by which AutoCrop aligns its bottoms.
    channels_last=True,
)
def deformable_convolution(
    cfg: DeformableConvolutionParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1
) -> jax.Array:
    """Convolution of the first bottom, sampled bilinearly at each tap's position plus its offset.

    The second bottom is (N, G K 2, H', W'): at each output, a row's and a column's offset for each
    of the K taps, in each of G ``deformable_group`` sets of channels. A tap outside
    ``[0, H) x [0, W)`` reads 0.
    """
    (images, offsets), weight = (
        reshape_bottoms(cfg, x, channel_axis),
        reshape_filters(cfg, params["weight"]),
    )
    n, h, w, k = offsets.shape[:4]
    row_size = w * k * images.shape[3] * images.shape[4]

    def convolve_rows(images: jax.Array, weight: jax.Array, corner_taps: Any) -> jax.Array:
        return jnp.einsum("rwkgc,gokc->rwgo", sample_patches(cfg, images, corner_taps), weight)

    def convolve_in_chunks(images: jax.Array, weight: jax.Array, corner_taps: Any) -> jax.Array:
        rows = choose_chunk_size(n * h, row_size)  # Sized to fit a CPU's cache.
        chunks = jax.tree.map(lambda part: part.reshape(-1, rows, *part.shape[1:]), corner_taps)
        images, filters, chunks = jax.tree.map(
            materialize_array, (images, jax.lax.collapse(weight, 2), chunks)
        )

        def convolve_chunk(chunk_taps: Any) -> jax.Array:
            patches = jnp.moveaxis(sample_patches(cfg, images, chunk_taps), 3, 0)
            patches = materialize_array(patches.reshape(cfg.group, rows * w, filters.shape[2]))
            # XLA repacks the right-hand operand of each product, so that must not be the filters.
            y = materialize_array(filters @ patches.swapaxes(1, 2))
            return jnp.moveaxis(y, 2, 0).reshape(rows, w, *filters.shape[:2])

        return jax.lax.collapse(jax.lax.map(convolve_chunk, chunks), 0, 2)

    corner_taps = [
        [jax.lax.collapse(a, 0, 2) for a in c[:2]] for c in iterate_corners(cfg, images, offsets)
    ]
    y = dispatch_by_platform(
        estimate_element_count(n, h, row_size),
        convolve_in_chunks,
        convolve_rows,
        images,
        weight,
        corner_taps,
    )
    y = y.reshape(n, h, w, cfg.num_output)
    return jnp.moveaxis(y + params["bias"] if cfg.bias_term else y, -1, channel_axis)


@deformable_convolution.def_init
def init(cfg: DeformableConvolutionParameter, key: jax.Array, x: Arrays) -> Blobs:
    get_image_shape(x[0])
    return convolution_init(cfg, key, x[0])


@deformable_convolution.def_backward
def backward(
    cfg: DeformableConvolutionParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, Arrays]:
    (images, offsets), weight = reshape_bottoms(cfg, x, channel_axis), params["weight"]
    dy = jnp.moveaxis(dy, channel_axis, -1)
    grouped = dy.reshape(*dy.shape[:3], cfg.group, cfg.num_output // cfg.group)
    corner_taps = list(iterate_corners(cfg, images, offsets))
    dweight = jnp.einsum("nhwgo,nhwkgc->gock", grouped, sample_patches(cfg, images, corner_taps))
    dsamples = jnp.einsum("nhwgo,gokc->nhwkgc", grouped, reshape_filters(cfg, weight))
    dsamples = promote_to_float32(dsamples).reshape(*offsets.shape[:5], images.shape[4])

    dpixels = jnp.zeros_like(jax.lax.collapse(images, 0, 4), dsamples.dtype)
    doffsets = jnp.zeros_like(offsets)
    for pixel_index, corner_weight, derivatives in corner_taps:
        dpixels = dpixels.at[pixel_index].add(corner_weight * dsamples)
        doffsets += derivatives * (dsamples * gather_pixels(images, pixel_index)).sum(
            axis=-1, keepdims=True
        )
    dx = (dpixels.reshape(images.shape), doffsets.swapaxes(3, 4))
    grads = {"weight": dweight.reshape(weight.shape), "bias": dy.sum(axis=(0, 1, 2))}
    return grads, tuple(jnp.moveaxis(jax.lax.collapse(d, 3), -1, channel_axis) for d in dx)
