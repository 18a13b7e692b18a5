"""Embed and BatchReindex: layers that gather rows by index."""

import jax
import jax.numpy as jnp

from jcaffe.fillers import fill
from jcaffe.layers.labels import randomize_labels
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, Indices, layer
from jcaffe.schema import FillerParameter, UInt, config, field


def take_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """``table[indices]``, with a row of NaN for an index that is out of range."""
    rows, _, is_invalid = Indices(0, table.shape[0]).decode_values(indices)
    return jnp.where(
        is_invalid.reshape(is_invalid.shape + (1,) * (table.ndim - 1)), jnp.nan, table[rows]
    )


def scatter_add_rows(table: jax.Array, indices: jax.Array, dy: jax.Array) -> jax.Array:
    """The gradient of ``table``: each row sums the ``dy`` of the positions that indexed it."""
    rows, _, is_invalid = Indices(0, table.shape[0]).decode_values(indices)
    dy = jnp.where(is_invalid.any(), jnp.nan, promote_to_float32(dy))
    return jnp.zeros(table.shape, dy.dtype).at[rows].add(dy)


@config("embed_param", 137)
class EmbedParameter:
    num_output: UInt = field(0, number=1)
    input_dim: UInt = field(0, number=2)
    bias_term: bool = field(True, number=3)
    weight_filler: FillerParameter | None = field(None, number=4)
    bias_filler: FillerParameter | None = field(None, number=5)


@layer("Embed", config=EmbedParameter, params=("weight", "bias"), labels=(0,))
def embed(cfg: EmbedParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """``y = weight[x] + bias``, with ``weight`` of shape (input_dim, num_output).

    ``x`` holds indices in any shape, and ``y`` has one more axis. The bias is on by default.
    """
    y = take_rows(params["weight"], x)
    return y + params["bias"] if cfg.bias_term else y


@embed.def_init
def init(cfg: EmbedParameter, key: jax.Array, x: jax.Array) -> Blobs:
    for name in ("num_output", "input_dim"):
        if getattr(cfg, name) < 1:
            raise ValueError(f"{name} must be given, and positive")
    weight_key, bias_key = jax.random.split(key)
    shape = (cfg.input_dim, cfg.num_output)
    blobs = {"weight": fill(cfg.weight_filler, weight_key, shape, x.dtype, transposed=True)}
    if cfg.bias_term:
        blobs["bias"] = fill(cfg.bias_filler, bias_key, shape[1:], x.dtype)
    return blobs


@embed.def_backward
def embed_backward(
    cfg: EmbedParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, None]:
    dbias = promote_to_float32(dy).sum(axis=tuple(range(x.ndim)))
    return {"weight": scatter_add_rows(params["weight"], x, dy), "bias": dbias}, None


@embed.def_indices
def get_embed_index_range(cfg: EmbedParameter, x: jax.Array) -> Indices:
    return Indices(0, cfg.input_dim, what="index", of="rows (input_dim)")


@embed.def_example
def make_embed_example(cfg: EmbedParameter, key: jax.Array, x: jax.Array) -> jax.Array:
    return randomize_labels(key, (x,), get_embed_index_range(cfg, x))[0]


@layer("BatchReindex", bottoms=2, labels=(1,))
def batch_reindex(cfg: None, params: Blobs, x: Arrays, *, channel_axis: int = 1) -> jax.Array:
    """``y = items[indices]``, for the bottoms ``items`` (N, ...) and ``indices`` (M,).

    An index may repeat, and then its gradients are summed.
    """
    items, indices = x
    if items.ndim == 0 or indices.ndim != 1:
        raise ValueError("bottom 0 needs a batch axis, and the indices in bottom 1 just one axis")
    return take_rows(items, indices)


@batch_reindex.def_backward
def batch_reindex_backward(
    cfg: None, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, tuple[jax.Array, None]]:
    return {}, (scatter_add_rows(x[0], x[1], dy), None)


@batch_reindex.def_indices
def get_batch_index_range(cfg: None, x: Arrays) -> Indices:
    return Indices(1, x[0].shape[0], what="index", of="items")


@batch_reindex.def_example
def make_batch_reindex_example(cfg: None, key: jax.Array, x: Arrays) -> Arrays:
    return randomize_labels(key, x, get_batch_index_range(cfg, x))


@embed.def_mixed_axes
def get_mixed_axes(cfg: EmbedParameter, x: jax.Array) -> tuple[()]:
    return ()
