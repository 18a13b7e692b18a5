"""MultiHeadAttention: self-attention and cross-attention, with their projections."""

import dataclasses

import jax
import jax.numpy as jnp

from jcaffe.fillers import fill
from jcaffe.kernels.attention import attend, compute_attention_vjp
from jcaffe.kernels.matmul import sum_outer_products
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import FillerParameter, UInt, config

PROJECTIONS = ("query", "key", "value")
# The key has no bias: it would add one constant to all scores of a query, which softmax cancels.
BLOB_NAMES = (
    *("query_weight", "key_weight", "value_weight", "output_weight"),
    *("query_bias", "value_bias", "output_bias"),
)


@config("multi_head_attention_param")
class MultiHeadAttentionParameter:
    num_heads: UInt = 1
    head_dim: UInt | None = None
    num_output: UInt | None = None
    causal: bool = False
    has_mask: bool | None = None
    padding_mask: bool = False
    bias_term: bool = True
    weight_filler: FillerParameter | None = None
    bias_filler: FillerParameter | None = None


Config = MultiHeadAttentionParameter


def detect_mask(cfg: Config, x: Arrays) -> bool:
    """Whether the last bottom is a mask: ``has_mask``, or else what its shape and dtype imply."""
    if cfg.has_mask is not None or len(x) == 1:
        return bool(cfg.has_mask)
    last = x[-1]
    if len(x) == 4 or last.ndim != 3 or not jnp.issubdtype(last.dtype, jnp.floating):
        return True
    if x[0].ndim != 3 or x[-2].ndim != 3:  # `get_source_indices` reports these.
        return False
    (n, t, _), s = x[0].shape, x[-2].shape[1]
    fits_mask = last.shape[0] in (1, n) and last.shape[1] in (1, t) and last.shape[2] == s
    fits_sequence = last.shape[0] == n and (len(x) == 2 or last.shape[1] == s)
    if fits_mask and fits_sequence:
        raise ValueError(
            f"the last bottom, {last.shape}, could be a mask or a sequence; set has_mask to true "
            "or false"
        )
    return fits_mask


def get_source_indices(cfg: Config, x: Arrays) -> list[int]:
    """The indices of the bottoms from which the query, the key and the value are projected."""
    sequence_count = len(x) - detect_mask(cfg, x)
    if not 1 <= sequence_count <= 3:
        raise ValueError(
            f"takes 1 to 3 sequences and an optional mask, but has_mask={cfg.has_mask} leaves "
            f"{sequence_count} sequences"
        )
    indices = [min(i, sequence_count - 1) for i in range(3)]
    query, key, value = (x[i].shape for i in indices)
    for i in indices:
        if x[i].ndim != 3:
            raise ValueError(f"bottom {i} must be (batch, length, features), not {x[i].shape}")
    if query[0] != key[0] or key[:2] != value[:2]:
        raise ValueError(
            f"the query {query}, key {key} and value {value} need one batch size, and the key and "
            "value one length"
        )
    return indices


def get_mask_axes(ndim: int) -> tuple[int, ...]:
    """The axes of the scores, (N, heads, T, S), that a mask with ``ndim`` axes lacks."""
    return {2: (1, 2), 3: (1,)}.get(ndim, ())


def parse_mask(cfg: Config, x: Arrays) -> jax.Array | None:
    """The mask as booleans with 4 axes, or None if there is none."""
    if not detect_mask(cfg, x):
        return None
    mask, (n, t, _), s = x[-1], x[0].shape, x[-2].shape[1]
    allowed = jnp.expand_dims(mask > 0.5, get_mask_axes(mask.ndim))
    sizes = zip(allowed.shape, (n, cfg.num_heads, t, s), strict=False)
    if allowed.ndim != 4 or any(actual not in (1, expected) for actual, expected in sizes):
        raise ValueError(
            f"the mask {mask.shape} must broadcast to (batch, keys) = {(n, s)}, (batch, queries, "
            f"keys) = {(n, t, s)} or (batch, heads, queries, keys) = {(n, cfg.num_heads, t, s)}"
        )
    return allowed


def apply_projection(params: Blobs, name: str, x: jax.Array) -> jax.Array:
    """``x @ weight.T + bias`` on the last axis, with the blobs of the projection ``name``."""
    weight = params[f"{name}_weight"]
    if weight.shape[1] != x.shape[-1]:
        raise ValueError(f"{name}_weight expects {weight.shape[1]} features, not {x.shape[-1]}")
    y = jax.lax.collapse(x, 0, 2) @ weight.T
    y = y + params[f"{name}_bias"] if f"{name}_bias" in params else y
    return y.reshape(*x.shape[:2], len(weight))


def compute_projection_vjp(
    params: Blobs, name: str, x: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    """The gradients of the blobs and the ``x`` of `apply_projection`."""
    rows, dy = jax.lax.collapse(x, 0, 2), jax.lax.collapse(dy, 0, 2)
    grads = {
        f"{name}_weight": sum_outer_products(dy, rows),
        f"{name}_bias": promote_to_float32(dy).sum(axis=0),
    }
    return grads, (dy @ params[f"{name}_weight"]).reshape(x.shape)


def split_heads(cfg: Config, x: jax.Array) -> jax.Array:
    """Reshape (N, T, heads * head_dim) to (N, T, heads, head_dim)."""
    return x.reshape(*x.shape[:2], cfg.num_heads, x.shape[2] // cfg.num_heads)


@layer("MultiHeadAttention", config=Config, bottoms=(1, 4), params=BLOB_NAMES, residuals=True)
def multi_head_attention(cfg: Config, params: Blobs, x: Arrays) -> tuple[jax.Array, Arrays]:
    """``softmax(query @ key.T / sqrt(head_dim)) @ value`` for each head, between projections.

    The bottoms are ``x`` (N, T, C) for self-attention, ``x`` and a memory (N, S, D) for
    cross-attention, or the three sources of the query, key and value. ``y`` is (N, T, num_output).
    ``num_output`` defaults to C, and ``head_dim`` to C / ``num_heads``. Each weight is (outputs,
    inputs), and its default filler is ``xavier``. The key has no bias, which softmax would cancel.

    A further bottom is a [mask](transformers.md#masks) of (N, S), (N, T, S) or (N, heads, T, S), in
    which any size may be 1. It is true or 1 where a query attends to a key, and otherwise 0. With
    ``causal``, query ``i`` attends to no later key. A query with no key yields ``output_bias``.
    If N equals T, a mask of two axes requires ``padding_mask``, which confirms that it is (N, S).
    """
    query, key, value = (
        split_heads(cfg, apply_projection(params, name, x[i]))
        for name, i in zip(PROJECTIONS, get_source_indices(cfg, x), strict=True)
    )
    mask = parse_mask(cfg, x)
    if mask is not None:
        # Otherwise an additive mask, of 0 and -inf, would silently hide every key.
        value = jnp.where((x[-1] < -0.5).any(), jnp.nan, value)
    heads = attend(query, key, value, mask, cfg.causal)
    y = apply_projection(params, "output", jax.lax.collapse(heads, 2))
    return y, (query, key, value, heads)


@multi_head_attention.def_setup
def setup(cfg: Config, x: Arrays) -> Config:
    # The build's shapes decide, so that the bottoms keep their roles at every other size.
    has_mask = detect_mask(cfg, x)
    if has_mask and not cfg.padding_mask and x[-1].ndim == 2:
        row_count, key_count = x[-1].shape
        if row_count > 1 and x[0].shape[:2] == (row_count, row_count):
            raise ValueError(
                f"the mask {x[-1].shape} could be (batch, keys) or (queries, keys); for the first, "
                f"set padding_mask to true, and for the second, give it the shape "
                f"{(1, row_count, key_count)}"
            )
    return dataclasses.replace(cfg, has_mask=has_mask)


@multi_head_attention.def_init
def init(cfg: Config, key: jax.Array, x: Arrays) -> Blobs:
    for name in ("num_heads", "head_dim", "num_output"):
        if getattr(cfg, name) == 0:
            raise ValueError(f"{name} must be positive")
    feature_counts = [x[i].shape[2] for i in get_source_indices(cfg, x)]
    if cfg.head_dim is None and feature_counts[0] % cfg.num_heads:
        raise ValueError(
            f"num_heads {cfg.num_heads} must divide the {feature_counts[0]} features of bottom 0, "
            "unless head_dim is set"
        )
    width = cfg.num_heads * cfg.head_dim if cfg.head_dim else feature_counts[0]
    output_count = cfg.num_output or feature_counts[0]
    shapes: list[tuple[int, ...]] = [(width, count) for count in feature_counts]
    shapes.append((output_count, width))
    if cfg.bias_term:
        shapes += [(width,), (width,), (output_count,)]
    fillers = {2: cfg.weight_filler or FillerParameter(type="xavier"), 1: cfg.bias_filler}
    return {
        BLOB_NAMES[i]: fill(fillers[len(shape)], jax.random.fold_in(key, i), shape, x[0].dtype)
        for i, shape in enumerate(shapes)
    }


@multi_head_attention.def_backward
def backward(
    cfg: Config, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array, *, residuals: Arrays
) -> tuple[Blobs, tuple[jax.Array | None, ...]]:
    query, key, value, heads = residuals
    grads, dheads = compute_projection_vjp(params, "output", jax.lax.collapse(heads, 2), dy)
    dprojections = compute_attention_vjp(
        query, key, value, parse_mask(cfg, x), cfg.causal, split_heads(cfg, dheads)
    )
    dx: dict[int, jax.Array] = {}
    for name, i, dz in zip(PROJECTIONS, get_source_indices(cfg, x), dprojections, strict=True):
        blob_grads, dsource = compute_projection_vjp(params, name, x[i], jax.lax.collapse(dz, 2))
        grads |= blob_grads
        dx[i] = dx[i] + dsource if i in dx else dsource
    return {name: grads[name] for name in params}, tuple(map(dx.get, range(len(x))))


@multi_head_attention.def_example
def make_example(cfg: Config, key: jax.Array, x: Arrays) -> Arrays:
    return (*x[:-1], x[-1] > -0.5) if detect_mask(cfg, x) else x


@multi_head_attention.def_mixed_axes
def get_mixed_axes(cfg: Config, x: Arrays) -> tuple[int, int] | None:
    # A mask may be shared by all items, and then cannot be split with the batch.
    return None if detect_mask(cfg, x) else (1, 2)
