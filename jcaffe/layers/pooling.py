"""Pooling: the maximum, the mean or a random sample of each window."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.kernels import pooling as pool
from jcaffe.kernels.window import Sizes, Window, extract_shifted_slices, get_spatial_shape
from jcaffe.layers.axes import get_item_axes
from jcaffe.layers.precision import promote_to_float32
from jcaffe.layers.windows import PoolingParameter, compute_window_areas, make_pooling_window
from jcaffe.registry import Arrays, Blobs, WindowRule, layer
from jcaffe.schema import LayerParameter


def to_channels_last(x: jax.Array, channel_axis: int) -> jax.Array:
    """A blob as (N, H, W, C), or as (N, D, H, W, C) for the forks that pool volumes."""
    if x.ndim not in (4, 5):
        raise ValueError(f"needs a blob with 4 axes, or 5 for a volume, not {x.ndim}")
    return jnp.moveaxis(x, channel_axis, -1)


def _compute_divisors(window: Window, x: jax.Array) -> np.ndarray:
    return compute_window_areas(window, get_spatial_shape(x)).astype(x.dtype)[..., None]


def _sample_windows(x: jax.Array, window: Window, key: jax.Array) -> jax.Array:
    """Each window's sample, as a one-hot mask over its offsets: (offsets, N, H', W', C)."""
    cumulative = jnp.cumsum(
        jnp.stack(extract_shifted_slices(promote_to_float32(x), window)), axis=0
    )
    is_above_threshold = (
        cumulative >= jax.random.uniform(key, cumulative.shape[1:], np.float32) * cumulative[-1]
    )
    return jax.nn.one_hot(is_above_threshold.argmax(axis=0), len(cumulative), axis=0, dtype=bool)


def _divide_by_window_sums(values: jax.Array, x: jax.Array, window: Window) -> jax.Array:
    """``values / sum(x)`` for each window, or 0 where that sum is not positive."""
    sums = pool.sum_pool(x, window)
    return jnp.where(sums > 0, values / jnp.where(sums > 0, sums, 1), 0)


def pool_images(
    cfg: PoolingParameter, x: jax.Array, key: Any = None, train: bool = False
) -> jax.Array:
    """Pool (N, H, W, C)."""
    window = make_pooling_window(cfg, get_spatial_shape(x))
    if cfg.pool == "MAX":
        return pool.max_pool(x, window)
    if cfg.pool == "AVE":
        return pool.sum_pool(x, window) / _compute_divisors(window, x)
    if train:
        return jnp.where(
            _sample_windows(x, window, key), jnp.stack(extract_shifted_slices(x, window)), 0
        ).sum(axis=0)
    return _divide_by_window_sums(pool.sum_pool(x * x, window), x, window)


def compute_pooling_gradient(
    cfg: PoolingParameter,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    key: Any = None,
    train: bool = False,
) -> jax.Array:
    """``dx`` for `pool_images`."""
    size = get_spatial_shape(x)
    window = make_pooling_window(cfg, size)
    if cfg.pool == "MAX":
        return pool.compute_max_gradient(x, dy, window)
    if cfg.pool == "AVE":
        return pool.compute_sum_gradient(dy / _compute_divisors(window, x), window, size)
    if train:
        return pool.route_gradient(_sample_windows(x, window, key).argmax(axis=0), dy, window, size)
    dy = _divide_by_window_sums(dy, x, window)
    return 2 * x * pool.compute_sum_gradient(dy, window, size) - pool.compute_sum_gradient(
        dy * y, window, size
    )


def is_stochastic(spec: LayerParameter) -> bool:
    return spec.get_block(PoolingParameter).pool == "STOCHASTIC"


def is_max_or_average(spec: LayerParameter) -> bool:
    return not is_stochastic(spec)


# A separate layer, so that MAX and AVE pooling require no PRNG key.
@layer("Pooling", config=PoolingParameter, channels_last=True, when=is_stochastic)
def stochastic_pooling(
    cfg: PoolingParameter,
    params: Blobs,
    x: jax.Array,
    *,
    key: Any = None,
    train: bool = False,
    channel_axis: int = 1,
) -> jax.Array:
    """For ``x >= 0``: in training, one value of each window, sampled in proportion to its value.

    Otherwise that sample's expectation, ``sum(x ** 2) / sum(x)``.
    """
    return jnp.moveaxis(
        pool_images(cfg, to_channels_last(x, channel_axis), key, train), -1, channel_axis
    )


@stochastic_pooling.def_backward
def stochastic_backward(
    cfg: PoolingParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    key: Any = None,
    train: bool = False,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    x, y, dy = (to_channels_last(blob, channel_axis) for blob in (x, y, dy))
    return {}, jnp.moveaxis(compute_pooling_gradient(cfg, x, y, dy, key, train), -1, channel_axis)


@layer(
    "Pooling",
    config=PoolingParameter,
    tops=(1, 2),
    channels_last=True,
    when=is_max_or_average,
    mixed_axes=get_item_axes,
)
def pooling(
    cfg: PoolingParameter, params: Blobs, x: jax.Array, *, num_tops: int = 1, channel_axis: int = 1
) -> Arrays:
    """The maximum or the mean of each window of (N, C, H, W), or of a volume (N, C, D, H, W).

    MAX ignores NaN and the padding, and selects the first of equal maxima. Its second top holds
    that element's index, ``h * W + w``. AVE counts the padding as zeros.
    """
    x = to_channels_last(x, channel_axis)
    tops = [pool_images(cfg, x)]
    if num_tops == 2:
        if cfg.pool != "MAX":
            raise ValueError(f"only MAX pooling has a second top, not {cfg.pool}")
        indices = pool.find_max_indices(x, make_pooling_window(cfg, get_spatial_shape(x)))
        tops.append(indices.astype(jnp.promote_types(x.dtype, jnp.float32)))
    return tuple(jnp.moveaxis(top, -1, channel_axis) for top in tops)


@pooling.def_backward
def pooling_backward(
    cfg: PoolingParameter,
    params: Blobs,
    x: jax.Array,
    y: Arrays,
    dy: Arrays,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, jax.Array]:
    images = (to_channels_last(blob, channel_axis) for blob in (x, y[0], dy[0]))
    return {}, jnp.moveaxis(compute_pooling_gradient(cfg, *images), -1, channel_axis)  # type: ignore[arg-type]


@stochastic_pooling.def_example
def make_pooling_example(cfg: Any, key: jax.Array, x: jax.Array) -> jax.Array:
    """Stochastic pooling uses its bottom's values as weights, so they must be positive."""
    return jnp.exp(x) if cfg.pool == "STOCHASTIC" else x


@pooling.def_window
@stochastic_pooling.def_window
def get_window_rule(cfg: PoolingParameter, size: Sizes) -> WindowRule:
    return WindowRule(
        make_pooling_window(cfg, size),
        kind="global" if cfg.global_pooling else "sliding",
        fill=-np.inf if cfg.pool == "MAX" else 0.0,
        is_average=cfg.pool == "AVE",
    )
