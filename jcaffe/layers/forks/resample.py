"""Resample and Downsample, from FlowNet: resizing with antialiasing."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.forks.interpolation import (
    Taps,
    apply_taps,
    apply_taps_transposed,
    compute_taps,
    evaluate_cubic_kernel,
    evaluate_linear_kernel,
    validate_extents,
)
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config


@config("resample_param")
class ResampleParameter:
    width: UInt = 0
    height: UInt = 0
    type: Literal["NEAREST", "LINEAR", "CUBIC"] = "LINEAR"
    antialias: bool = True
    factor: float | None = None


@config("downsample_param")
class DownsampleParameter:
    top_height: UInt = 0
    top_width: UInt = 0


def get_input_and_output_sizes(
    x: Arrays, configured: tuple[int, ...], fields: str, channel_axis: int
) -> np.ndarray:
    """Two rows of (height, width): the bottom's, then the second bottom's or ``configured``."""
    input_size = get_image_shape(x[0], channel_axis)[2:]
    output_size = get_image_shape(x[1], channel_axis)[2:] if len(x) == 2 else configured
    if min(output_size) < 1:
        raise ValueError(f"give a positive {fields}, or a second bottom")
    validate_extents(*input_size, *output_size)
    return np.array([input_size, output_size])


def compute_configured_size(
    cfg: ResampleParameter, x: Arrays, channel_axis: int = 1
) -> tuple[int, ...]:
    """The height and width that the fields specify."""
    if cfg.factor is None or cfg.height or cfg.width or len(x) == 2:
        return cfg.height, cfg.width
    size = [extent * cfg.factor for extent in get_image_shape(x[0], channel_axis)[2:]]
    if not all(math.isfinite(n) and math.isclose(n, round(n), rel_tol=2e-7) for n in size):
        raise ValueError(f"factor must yield integer sizes, not {size[0]:g} by {size[1]:g}")
    return tuple(map(round, size))


def compute_resample_taps(cfg: ResampleParameter, x: Arrays, channel_axis: int) -> list[Taps]:
    size = compute_configured_size(cfg, x, channel_axis)
    input_size, output_size = get_input_and_output_sizes(
        x, size, "height and width, a factor", channel_axis
    )
    steps = input_size.astype(np.float32) / output_size.astype(np.float32)
    is_antialiased, taps = cfg.antialias and steps.max() > 1, []
    # FlowNet offsets each axis by half of the other axis's step.
    for n, count, step, other in zip(input_size, output_size, steps, steps[::-1], strict=True):
        positions = np.arange(count, dtype=np.float32) * step + other / 2 - 0.5
        if cfg.type == "NEAREST":
            taps.append(compute_taps(np.minimum(np.floor(positions.astype(float) + 0.5), n - 1), n))
        else:
            kernel = evaluate_cubic_kernel if cfg.type == "CUBIC" else evaluate_linear_kernel
            taps.append(compute_taps(positions, n, kernel, step if is_antialiased else 1))
    return taps


@layer("Resample", config=ResampleParameter, bottoms=(1, 2), labels=(1,))
def resample(
    cfg: ResampleParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1
) -> jax.Array:
    """Resizes to a second bottom's size, or else to ``height`` and ``width``, or by ``factor``.

    With steps ``s = H / height`` and ``t = W / width``, pixel ``(i, j)`` of the top is read at
    ``(s * i + (t - 1) / 2, t * j + (s - 1) / 2)``. If either axis shrinks, ``antialias`` scales
    the LINEAR or CUBIC kernel by the steps. The weights inside the image are scaled to sum to 1.
    """
    return apply_taps(x[0], compute_resample_taps(cfg, x, channel_axis), channel_axis).astype(
        x[0].dtype
    )


@resample.def_backward
def resample_backward(
    cfg: ResampleParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    return {}, (
        apply_taps_transposed(dy, compute_resample_taps(cfg, x, channel_axis), channel_axis),
        None,
    )[: len(x)]


def compute_downsample_taps(cfg: DownsampleParameter, x: Arrays, channel_axis: int) -> list[Taps]:
    size, taps = (cfg.top_height, cfg.top_width), []
    for n, count in get_input_and_output_sizes(x, size, "top_height and top_width", channel_axis).T:
        if not (count == n or 1 < count < n):
            raise ValueError(f"a size must be kept or shrink to 2 or more, but {n} becomes {count}")
        step = 1 if count == n else (n - 1) / (count - 1)
        taps.append(compute_taps(np.arange(count) * step, n, evaluate_linear_kernel, step))
    return taps


@layer("Downsample", config=DownsampleParameter, bottoms=(1, 2), labels=(1,))
def downsample(
    cfg: DownsampleParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1
) -> jax.Array:
    """Shrinks to a second bottom's size, or to ``top_height`` and ``top_width``, corners aligned.

    Each pixel of the top is a mean, with weights that fall linearly to 0 at its neighbours. NaN
    marks unknown flow: it is excluded, unless it has over a third of the weight.
    """
    taps, is_valid = compute_downsample_taps(cfg, x, channel_axis), ~jnp.isnan(x[0])
    total = apply_taps(jnp.where(is_valid, x[0], 0), taps, channel_axis)
    valid_weight = apply_taps(is_valid.astype(total.dtype), taps, channel_axis)
    return jnp.where(valid_weight < 2 / 3, jnp.nan, total / valid_weight.clip(0.5)).astype(
        x[0].dtype
    )


@downsample.def_backward
def downsample_backward(
    cfg: DownsampleParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    taps, is_valid = compute_downsample_taps(cfg, x, channel_axis), ~jnp.isnan(x[0])
    valid_weight = apply_taps(is_valid.astype(dy.dtype), taps, channel_axis)
    dx = apply_taps_transposed(jnp.where(jnp.isnan(y), 0, dy / valid_weight), taps, channel_axis)
    return {}, (jnp.where(is_valid, dx, 0), None)[: len(x)]
