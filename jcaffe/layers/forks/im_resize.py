"""ImResize, from the realtime pose nets that became OpenPose. It follows their GPU code."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels.cpu.scheduling import materialize_on_cpu
from jcaffe.kernels.window import sum_terms
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, layer
from jcaffe.schema import UInt, config

# The Catmull-Rom spline: the weights of four pixels are ``[1, t, t², t³]`` times this matrix,
# where ``t`` is the distance from the second pixel.
SPLINE_COEFFICIENTS = (
    np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]], np.float32) / 2
)
MAX_UNROLLED_ITEMS = 4  # These are summed in one loop, which writes the top once.


@config("imresize_param")
class ImResizeParameter:
    target_spatial_width: UInt = 368
    target_spatial_height: UInt = 368
    factor: float = 0.0
    start_scale: float = 1.0
    scale_gap: float = 0.1


def compute_output_size(cfg: ImResizeParameter, size: tuple[int, ...]) -> tuple[int, ...]:
    """The top's height and width, given the bottom's."""
    output_size: tuple[int, ...] = (cfg.target_spatial_height, cfg.target_spatial_width)
    if not np.isfinite([cfg.factor, cfg.start_scale, cfg.scale_gap]).all():
        raise ValueError("factor, start_scale and scale_gap must be finite")
    if cfg.factor:
        output_size = tuple(int(np.float32(extent) * np.float32(cfg.factor)) for extent in size)
    if min(output_size) < 1:
        raise ValueError(f"factor or the target size must yield a positive size, not {output_size}")
    return output_size


def compute_taps(
    cfg: ImResizeParameter, item_count: int, input_size: int, output_size: int
) -> tuple[jax.Array, jax.Array]:
    """Along one axis, the pixels that each output reads and their weights: (N, output_size, 4)."""
    cropped = (
        1
        - np.float32(cfg.start_scale)
        + np.arange(item_count, dtype="f") * np.float32(cfg.scale_gap)
    )
    margins = np.floor(input_size // 2 * cropped)[:, None, None]
    extents = input_size - 2 * margins
    if extents.min() < 1 or extents.max() > input_size:
        raise ValueError(
            f"start_scale and scale_gap must yield {item_count} scales above 0 and at "
            f"most 1, but these run from {1 - cropped[0]:g} to {1 - cropped[-1]:g}"
        )
    position = (jnp.arange(output_size, dtype=jnp.float32)[:, None] + 0.5) * (
        extents / output_size
    ) - 0.5
    second = jnp.maximum(jnp.floor(position), 0)  # Before pixel 0, the spline extrapolates.
    pixels = margins + jnp.clip(second + np.arange(-1, 3, dtype="f"), 0, extents - 1)
    t = position - second
    return pixels.astype(jnp.int32), (
        (SPLINE_COEFFICIENTS[3] * t + SPLINE_COEFFICIENTS[2]) * t + SPLINE_COEFFICIENTS[1]
    ) * t + SPLINE_COEFFICIENTS[0]


def _resize_rows(x: jax.Array, axis_taps: tuple[jax.Array, jax.Array]) -> jax.Array:
    """Resize (..., H, W) along H, by one item's `compute_taps`."""
    x, (pixels, weights) = jax.tree.map(materialize_on_cpu, (x, axis_taps))
    weights = weights.astype(x.dtype)
    return sum_terms(x.take(pixels[:, i], -2, mode="clip") * weights[:, i, None] for i in range(4))


@layer("ImResize", config=ImResizeParameter)
def im_resize(cfg: ImResizeParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """Resizes by Catmull-Rom splines and averages the batch: (N, C, H, W) to (1, C, H', W').

    The size is ``factor`` times the bottom's, or else the target size. The items are one image at
    several scales: of item ``n``, only the central ``start_scale - n * scale_gap`` of the
    height and width is read.
    """
    n, c, h, w = get_image_shape(x)
    height, width = compute_output_size(cfg, (h, w))
    items = promote_to_float32(x), compute_taps(cfg, n, h, height), compute_taps(cfg, n, w, width)

    def accumulate_item(total: jax.Array, item: Any) -> tuple[jax.Array, None]:
        maps, rows, columns = item
        # Columns are resized as the rows of the transpose, because a gather of rows is vectorized.
        widened = materialize_on_cpu(_resize_rows(maps.reshape(c * h, w).T / n, columns))
        return total + _resize_rows(widened.T.reshape(c, h, width), rows), None

    zeros = jnp.zeros((c, height, width), items[0].dtype)
    y, _ = jax.lax.scan(accumulate_item, zeros, items, unroll=min(n, MAX_UNROLLED_ITEMS))
    return y[None].astype(x.dtype)


@im_resize.def_backward
def backward(
    cfg: ImResizeParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    n, dy = x.shape[0], promote_to_float32(dy)

    def build_weight_matrix(axis: int) -> jax.Array:
        pixels, weights = compute_taps(cfg, n, x.shape[axis], y.shape[axis])
        one_hot = jax.nn.one_hot(pixels, x.shape[axis], dtype=dy.dtype)
        return (one_hot * weights[..., None]).sum(axis=2)

    return {}, jnp.einsum(
        "cij,nih,njw->nchw", dy[0] / n, build_weight_matrix(2), build_weight_matrix(3)
    )
