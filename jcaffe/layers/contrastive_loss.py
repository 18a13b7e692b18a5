"""ContrastiveLoss: penalizes distant similar pairs and close dissimilar pairs."""

import jax
import jax.numpy as jnp

from jcaffe.layers.labels import RowMask, average_rows, count_rows, flatten_bottom_pair
from jcaffe.layers.precision import safe_sqrt
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import config, field


@config("contrastive_loss_param", 105)
class ContrastiveLossParameter:
    margin: float = field(1.0, number=1)
    legacy_version: bool = field(False, number=2)


def compute_pair_distances(x: Arrays) -> tuple[jax.Array, jax.Array, jax.Array]:
    """``a - b`` as (N, C), and as (N, 1) its squared length and whether the pair is similar."""
    a, b = flatten_bottom_pair(x)
    if x[2].size != a.shape[0]:
        raise ValueError(f"{a.shape[0]} pairs need as many values in bottom 2, not {x[2].size}")
    squared_distance = jnp.square(a - b).sum(axis=1, keepdims=True)
    return a - b, squared_distance, jnp.trunc(x[2]).reshape(squared_distance.shape) != 0


@layer("ContrastiveLoss", config=ContrastiveLossParameter, bottoms=3, labels=(2,), loss=True)
def contrastive_loss(
    cfg: ContrastiveLossParameter, params: Blobs, x: Arrays, *, row_mask: RowMask = None
) -> jax.Array:
    """Half the mean of ``d ** 2`` for a similar pair, and ``max(margin - d, 0) ** 2`` for another.

    The bottoms are ``a`` and ``b`` (N, C), whose distance is ``d``, and N flags: not 0 for a
    similar pair. ``legacy_version`` has ``max(margin - d ** 2, 0)`` for the others.
    """
    _, squared_distance, is_similar = compute_pair_distances(x)
    if cfg.legacy_version:
        dissimilar_loss = jax.nn.relu(cfg.margin - squared_distance)
    else:
        dissimilar_loss = jax.nn.relu(cfg.margin - safe_sqrt(squared_distance)) ** 2
    return average_rows(jnp.where(is_similar, squared_distance, dissimilar_loss), row_mask) / 2


@contrastive_loss.def_backward
def backward(
    cfg: ContrastiveLossParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    row_mask: RowMask = None,
) -> tuple[Blobs, tuple[jax.Array, jax.Array, None]]:
    difference, squared_distance, is_similar = compute_pair_distances(x)
    if cfg.legacy_version:
        repulsion = (squared_distance < cfg.margin).astype(squared_distance.dtype)
    else:
        # A pair at distance 0 has no gradient direction. Caffe adds 1e-4 to this divisor.
        d = safe_sqrt(squared_distance)
        repulsion = jax.nn.relu(cfg.margin - d) / jnp.where(d > 0, d, 1)
    da = difference * jnp.where(is_similar, 1, -repulsion) * (dy / count_rows(difference, row_mask))
    return {}, (da.reshape(x[0].shape), -da.reshape(x[1].shape), None)


@contrastive_loss.def_example
def make_example(cfg: ContrastiveLossParameter, key: jax.Array, x: Arrays) -> Arrays:
    # About half of the pairs then lie inside the margin.
    scale = cfg.margin / (2 * flatten_bottom_pair(x)[0].shape[1]) ** 0.5
    return x[0] * scale, x[1] * scale, (x[2] > 0).astype(x[2].dtype)
