"""Permute, from SSD, and Transpose, the text readers' name for it."""

import jax

from jcaffe.registry import Blobs, layer
from jcaffe.schema import UInt, config


@config("permute_param")
class PermuteParameter:
    order: tuple[UInt, ...] = ()


def complete_order(cfg: PermuteParameter, ndim: int) -> tuple[int, ...]:
    """``order``, followed by the axes that it omits."""
    if len(set(cfg.order)) < len(cfg.order) or any(axis >= ndim for axis in cfg.order):
        raise ValueError(f"order {list(cfg.order)} must name different axes, each below {ndim}")
    return (*cfg.order, *(axis for axis in range(ndim) if axis not in cfg.order))


@layer("Permute", config=PermuteParameter)
def permute(cfg: PermuteParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """Transpose: axis ``i`` of ``y`` is axis ``order[i]`` of ``x``."""
    return x.transpose(complete_order(cfg, x.ndim))


@permute.def_backward
def backward(
    cfg: PermuteParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    order = complete_order(cfg, x.ndim)
    return {}, dy.transpose([order.index(axis) for axis in range(x.ndim)])


@permute.def_mixed_axes
def get_mixed_axes(cfg: PermuteParameter, x: jax.Array) -> range:
    return range(int(cfg.order[:1] in ((), (0,))), x.ndim)


permute.def_numpy_forward(permute.forward)


@config("transpose_param")
class TransposeParameter:
    dim: tuple[UInt, ...] = ()


@layer("Transpose", config=TransposeParameter)
def transpose(cfg: TransposeParameter, params: Blobs, x: jax.Array) -> jax.Array:
    """Axis ``i`` of ``y`` is axis ``dim[i]`` of ``x``."""
    if sorted(cfg.dim) != list(range(x.ndim)):
        raise ValueError(f"dim {list(cfg.dim)} must name each of the {x.ndim} axes once")
    return x.transpose(cfg.dim)


@transpose.def_backward
def transpose_backward(
    cfg: TransposeParameter, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, jax.Array]:
    return backward(PermuteParameter(order=cfg.dim), params, x, y, dy)
