"""SpatialDropout, which many forks have, and one calls ChannelDropout."""

import jax
import jax.numpy as jnp

from jcaffe.layers import dropout
from jcaffe.layers.dropout import DropoutParameter
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config


@config("spatial_dropout_param")
class SpatialDropoutParameter:
    dropout_ratio: float | None = None


@layer(
    "SpatialDropout",
    "ChannelDropout",
    config=(DropoutParameter, SpatialDropoutParameter),
    residuals=True,
    backward=dropout.backward,
)
def spatial_dropout(
    cfg: DropoutParameter,
    params: Blobs,
    x: jax.Array,
    *,
    key: jax.Array,
    train: bool,
    channel_axis: int = 1,
) -> tuple[jax.Array, jax.Array | None]:
    """Dropout with one mask value per channel of each item. Either block may hold the ratio."""
    if x.ndim < 2:
        raise ValueError("needs a bottom with at least 2 axes")
    planes = jnp.zeros((x.shape[0], x.shape[channel_axis]), x.dtype)
    _, mask = dropout.dropout(cfg, params, planes, key=key, train=train)
    if mask is not None:
        mask = jnp.moveaxis(jnp.expand_dims(mask, tuple(range(2, x.ndim))), 1, channel_axis)
    return dropout.apply_dropout_mask(cfg, x, mask), mask


@spatial_dropout.def_setup
def setup(cfg: tuple[DropoutParameter, SpatialDropoutParameter], x: jax.Array) -> DropoutParameter:
    stock, spatial = cfg
    if spatial.dropout_ratio is None:
        return stock
    if stock != DropoutParameter():
        raise ValueError("give dropout_param or spatial_dropout_param, but not both")
    return DropoutParameter(dropout_ratio=spatial.dropout_ratio)
