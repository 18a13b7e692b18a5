"""Nms, from the realtime pose nets that became OpenPose. It follows their GPU code."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Blobs, layer
from jcaffe.schema import UInt, config

NEIGHBOUR_OFFSETS = [step for step in itertools.product((-1, 0, 1), repeat=2) if any(step)]
# A peak's position is refined over these rows and columns. JAX caches its conversion of a NumPy
# constant, so an int64 one would keep its first dtype when `jax_enable_x64` changes.
WINDOW_OFFSETS = np.arange(-3, 4, dtype=np.int32)


@config("nms_param")
class NmsParameter:
    threshold: float = 0.5
    max_peaks: UInt = 20
    num_parts: UInt = 15


def _find_peaks(cfg: NmsParameter, scores: jax.Array) -> jax.Array:
    """The rows for one map, (H, W)."""
    height, width = scores.shape
    padded = jnp.pad(scores, 1, constant_values=jnp.inf)  # So no pixel on the border is a peak.
    is_peak = scores > np.float32(cfg.threshold)
    for i, j in NEIGHBOUR_OFFSETS:
        is_peak &= scores > padded[1 + i : 1 + i + height, 1 + j : 1 + j + width]
    row_counts = is_peak.sum(axis=1, dtype=jnp.int32)
    cumulative_counts = jnp.cumsum(row_counts)

    def locate_peak(rank: jax.Array) -> jax.Array:
        row = (cumulative_counts <= rank).sum()
        rank_in_row = rank - (cumulative_counts - row_counts)[row]
        column = (jnp.cumsum(is_peak[row], dtype=jnp.int32) <= rank_in_row).sum()
        rows, columns = row + WINDOW_OFFSETS[:, None], column + WINDOW_OFFSETS
        # The fork excludes row 0 and column 0.
        inside = (rows > 0) & (rows < height) & (columns > 0) & (columns < width)
        mass = jnp.where(inside, jnp.maximum(scores[rows, columns], 0), 0)
        centre = [(mass * positions).sum() / mass.sum() for positions in (columns, rows)]
        return jnp.where(rank < cumulative_counts[-1], jnp.stack([*centre, scores[row, column]]), 0)

    count = jnp.zeros((1, 3), scores.dtype).at[0, 0].set(cumulative_counts[-1])
    return jnp.concatenate([count, jax.vmap(locate_peak)(jnp.arange(cfg.max_peaks))])


@layer("Nms", config=NmsParameter, labels=(0,), differentiable=False)
def nms(cfg: NmsParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """The peaks of the first ``num_parts`` channels: (N, num_parts, 1 + max_peaks, 3).

    A peak is above ``threshold`` and above all of its 8 neighbours. Row 0 starts with the number
    of peaks, which may exceed ``max_peaks``. The next rows hold ``(x, y, score)`` in row-major
    order, and then zeros. ``(x, y)`` is the centre of mass of the positive scores in the 7 x 7
    pixels around the peak.
    """
    if not 0 < cfg.num_parts <= get_image_shape(x)[1]:
        raise ValueError(
            f"num_parts is {cfg.num_parts}, but must be from 1 to {x.shape[1]} channels"
        )
    return jax.vmap(jax.vmap(lambda plane: _find_peaks(cfg, plane)))(
        promote_to_float32(x[:, : cfg.num_parts])
    )
