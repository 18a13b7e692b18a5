"""DataAugmentation, from FlowNet, as deploy nets use it: a central crop and mean subtraction."""

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.forks.interpolation import (
    Taps,
    apply_taps,
    apply_taps_transposed,
    compute_taps,
    validate_extents,
)
from jcaffe.registry import Blobs, layer
from jcaffe.schema import UInt, config

EDGE_MARGIN = 0.05  # Minimum distance of FlowNet's samples from the last row and column.


@config("augmentation_param")
class AugmentationParameter:
    crop_width: UInt | None = None
    crop_height: UInt | None = None
    recompute_mean: UInt = 0
    mean_per_pixel: bool = True
    mean: tuple[float, ...] = ()
    # These affect only random augmentation, whose fields are rejected.
    augment_during_test: bool = False
    max_multiplier: float = 255.0
    chromatic_eigvec: tuple[float, ...] = ()


def get_crop_size(cfg: AugmentationParameter) -> tuple[int, ...]:
    """The height and width to crop to, if any."""
    return tuple(extent for extent in (cfg.crop_height, cfg.crop_width) if extent is not None)


def compute_crop_taps(cfg: AugmentationParameter, x: jax.Array) -> list[Taps]:
    extents = get_image_shape(x)[2:]
    validate_extents(*extents)
    if not get_crop_size(cfg):
        return [compute_taps(np.arange(n), n) for n in extents]
    pairs = list(zip(extents, get_crop_size(cfg), strict=True))
    if not all(0 < count <= n for n, count in pairs):
        raise ValueError("crop_height and crop_width must be positive, and fit in the bottom")
    return [
        compute_taps(np.minimum(np.arange(count) + (n - count) / 2, max(n - 1 - EDGE_MARGIN, 0)), n)
        for n, count in pairs
    ]


def compute_batch_weight(cfg: AugmentationParameter, state: Blobs) -> jax.Array:
    """The weight of this batch in the running mean."""
    count = jnp.floor(state["count"]) + 1
    return jnp.where(count <= float(cfg.recompute_mean), 1 / count, 0)


def compute_batch_mean(cfg: AugmentationParameter, x: jax.Array) -> jax.Array:
    return x.mean(0 if cfg.mean_per_pixel else (0, 2, 3), keepdims=True)


@layer(
    "DataAugmentation",
    config=AugmentationParameter,
    state=("count", "pixel_mean", "channel_mean"),
)
def augmentation(
    cfg: AugmentationParameter, params: Blobs, x: jax.Array, *, state: Blobs
) -> tuple[jax.Array, Blobs]:
    """Crops the centre, and subtracts a mean. The fields for random augmentation are rejected.

    The mean is that of the first ``recompute_mean`` batches, in either phase; in trained weights
    the stored count exceeds it. Otherwise it is ``mean``, if set, and there are no blobs. As in
    FlowNet, a crop that includes the last row or column blends it with 5% of the preceding one.
    """
    y = apply_taps(x, compute_crop_taps(cfg, x), 1)
    if not cfg.recompute_mean:
        return (y - jnp.array(cfg.mean or 0, y.dtype).reshape(-1, 1, 1)).astype(x.dtype), state
    name, weight = (
        "pixel_mean" if cfg.mean_per_pixel else "channel_mean",
        compute_batch_weight(cfg, state),
    )
    old, new = state[name], compute_batch_mean(cfg, y)
    if old.shape != new.shape:
        raise ValueError(f"{name} is {old.shape}, but this bottom needs {new.shape}")
    mean = jnp.where(weight == 0, old, old + weight * (new - old))
    return (y - mean).astype(x.dtype), {
        "count": jnp.floor(state["count"]) + 1,
        "pixel_mean": mean.astype(old.dtype),
        "channel_mean": mean.mean((2, 3), keepdims=True).astype(old.dtype),
    }


@augmentation.def_setup
def validate_config(cfg: AugmentationParameter, x: jax.Array) -> None:
    if len(get_crop_size(cfg)) == 1:
        raise ValueError("crop_height and crop_width must be given together")
    if cfg.mean and (cfg.recompute_mean or cfg.mean_per_pixel):
        raise ValueError("mean needs mean_per_pixel: false, and no recompute_mean")
    if cfg.mean and not len(cfg.mean) == get_image_shape(x)[1] == 3:
        raise ValueError("mean needs 3 values, and a bottom with 3 channels")


@augmentation.def_init
def init(cfg: AugmentationParameter, key: jax.Array, x: jax.Array) -> Blobs:
    _, c, *extents = get_image_shape(x)
    size = (get_crop_size(cfg) or extents) if cfg.mean_per_pixel else (1, 1)
    shapes = {"count": (1, 1, 1, 1), "pixel_mean": (1, c, *size), "channel_mean": (1, c, 1, 1)}
    return {name: jnp.zeros(shape, x.dtype) for name, shape in shapes.items() if cfg.recompute_mean}


@augmentation.def_load
def adapt_stored_blob(name: str, stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Replace a ``pixel_mean`` of another size, that of training, with its per-channel mean."""
    if name != "pixel_mean" or stored.ndim != 4 or stored.shape[:2] != shape[:2]:
        return stored
    return np.broadcast_to(stored.mean((2, 3), np.float64, keepdims=True), shape)


@augmentation.def_backward
def backward(
    cfg: AugmentationParameter,
    params: Blobs,
    x: jax.Array,
    y: jax.Array,
    dy: jax.Array,
    *,
    state: Blobs,
) -> tuple[Blobs, jax.Array]:
    if cfg.recompute_mean:
        dy = dy - compute_batch_weight(cfg, state) * compute_batch_mean(cfg, dy)
    return {}, apply_taps_transposed(dy, compute_crop_taps(cfg, x), 1)
