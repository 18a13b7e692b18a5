"""SpatialTransformer: resamples each image through an affine map that the net computes."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import config


@config("st_param")
class SpatialTransformerParameter:
    transform_type: str = "affine"
    sampler_type: str = "bilinear"
    output_H: int | None = None
    output_W: int | None = None
    to_compute_dU: bool = True
    theta_1_1: float | None = None
    theta_1_2: float | None = None
    theta_1_3: float | None = None
    theta_2_1: float | None = None
    theta_2_2: float | None = None
    theta_2_3: float | None = None


def get_fixed_entries(cfg: SpatialTransformerParameter) -> list[float | None]:
    """The matrix, row by row, with None for each entry that the second bottom supplies."""
    return [getattr(cfg, f"theta_{row}_{column}") for row in "12" for column in "123"]


def get_output_size(cfg: SpatialTransformerParameter, size: Any) -> tuple[Any, Any]:
    """The top's height and width, for an image of ``size``."""
    height, width = cfg.output_H, cfg.output_W
    return size[0] if height is None else height, size[1] if width is None else width


def compute_target_grid(cfg: SpatialTransformerParameter, x: Arrays) -> jax.Array:
    """(3, P): each pixel of the top as (row, column, 1), the first two from -1 to just under 1."""
    extents = get_output_size(cfg, x[0].shape[2:])
    axes = (
        jnp.arange(extent, dtype=promote_to_float32(x[1]).dtype) * 2 / extent - 1
        for extent in extents
    )
    rows, columns = jnp.meshgrid(*axes, indexing="ij")
    return jnp.stack([rows, columns, jnp.ones_like(rows)]).reshape(3, -1)


def iterate_corners(cfg: SpatialTransformerParameter, x: Arrays) -> Iterator[Arrays]:
    """For each of the 4 pixels around a sampled point: its index, weight and weight derivatives.

    The first two are (N, 1, P), and the derivatives by row and column are (N, 2, P). A
    pixel outside the image gets an index past the end.
    """
    (n, _, h, w), predicted = x[0].shape, iter(promote_to_float32(x[1]).reshape(len(x[1]), -1).T)
    grid = compute_target_grid(cfg, x)
    entries = [
        next(predicted) if v is None else jnp.full(n, v, grid.dtype) for v in get_fixed_entries(cfg)
    ]
    points = (jnp.stack(entries, axis=1).reshape(n, 2, 3, 1) * grid).sum(axis=2)
    row, column = (points[:, :1] + 1) * (h / 2), (points[:, 1:] + 1) * (w / 2)
    for row_step, column_step in itertools.product((0, 1), repeat=2):
        i, j = jnp.floor(row) + row_step, jnp.floor(column) + column_step
        row_sign, column_sign = 2 * row_step - 1, 2 * column_step - 1
        a, b = 1 + row_sign * (row - i), 1 + column_sign * (column - j)
        inside = (i >= 0) & (i < h) & (j >= 0) & (j < w)
        index = jnp.where(inside, i.astype(jnp.int32) * w + j.astype(jnp.int32), h * w)
        yield index, a * b, jnp.hstack([row_sign * b * (h / 2), column_sign * a * (w / 2)])


def gather_pixels(image: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(jax.lax.collapse(promote_to_float32(image), 2), index, 2, "fill", 0)


@layer("SpatialTransformer", config=SpatialTransformerParameter, bottoms=2)
def spatial_transformer(cfg: SpatialTransformerParameter, params: Blobs, x: Arrays) -> jax.Array:
    """The top at ``(row, column)`` is the image at ``theta @ (row, column, 1)``, read bilinearly.

    Pixel ``i`` of ``n`` lies at ``2 * i / n - 1``, and the image is 0 beyond its edges. For each
    item, the second bottom holds those entries of the 2 by 3 ``theta`` that no field fixes. Without
    ``to_compute_dU``, the image gets no gradient.
    """
    y = jnp.asarray(
        sum(weight * gather_pixels(x[0], index) for index, weight, _ in iterate_corners(cfg, x))
    )
    return y.reshape(*y.shape[:2], *get_output_size(cfg, x[0].shape[2:])).astype(x[0].dtype)


@spatial_transformer.def_setup
def validate_config(cfg: SpatialTransformerParameter, x: Arrays) -> None:
    (n, _, *size), free = get_image_shape(x[0]), get_fixed_entries(cfg).count(None)
    if (cfg.transform_type, cfg.sampler_type) != ("affine", "bilinear"):
        raise ValueError('transform_type must be "affine", and sampler_type "bilinear"')
    if min(get_output_size(cfg, size)) < 1:
        raise ValueError("output_H and output_W must be positive")
    if x[1].shape[:1] != (n,) or math.prod(x[1].shape[1:]) != free:
        raise ValueError(f"the second bottom must hold {free} entries of theta for each image")


@spatial_transformer.def_backward
def backward(
    cfg: SpatialTransformerParameter, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, Arrays]:
    (n, c, h, w), dy = x[0].shape, jax.lax.collapse(promote_to_float32(dy), 2)
    item, channel, _ = jnp.indices(dy.shape, sparse=True)
    dimage, dpoints = jnp.zeros((n, c, h * w), dy.dtype), jnp.zeros((), dy.dtype)
    for index, weight, derivatives in iterate_corners(cfg, x):
        if cfg.to_compute_dU:
            dimage = dimage.at[item, channel, index].add(weight * dy, mode="drop")
        dpoints += derivatives * (dy * gather_pixels(x[0], index)).sum(axis=1, keepdims=True)
    dtheta = (dpoints[:, :, None] * compute_target_grid(cfg, x)).sum(axis=3).reshape(n, 6)
    free = np.flatnonzero([entry is None for entry in get_fixed_entries(cfg)])
    return {}, (dimage.reshape(x[0].shape), dtheta[:, free].reshape(x[1].shape))
