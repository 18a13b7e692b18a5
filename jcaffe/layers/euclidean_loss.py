"""EuclideanLoss: half the squared distance between two blobs."""

import jax
import jax.numpy as jnp

from jcaffe.layers.labels import RowMask, count_rows, flatten_bottom_pair
from jcaffe.registry import Arrays, Blobs, layer


@layer("EuclideanLoss", bottoms=2, loss=True)
def euclidean_loss(cfg: None, params: Blobs, x: Arrays, *, row_mask: RowMask = None) -> jax.Array:
    """``loss = sum((a - b) ** 2) / (2 * N)``, for the bottoms ``a`` and ``b`` of shape (N, ...)."""
    a, b = flatten_bottom_pair(x)
    return jnp.square(a - b).sum() / (2 * count_rows(a, row_mask))


@euclidean_loss.def_backward
def backward(
    cfg: None, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array, *, row_mask: RowMask = None
) -> tuple[Blobs, Arrays]:
    a, b = flatten_bottom_pair(x)
    da = (a - b) * (dy / count_rows(a, row_mask))
    return {}, (da.reshape(x[0].shape), -da.reshape(x[1].shape))
