"""MatMul: the batched matrix product of two blobs."""

import jax

from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import config


@config("matmul_param")
class MatMulParameter:
    transpose_a: bool = False
    transpose_b: bool = False


def orient_matrices(cfg: MatMulParameter, x: Arrays) -> tuple[jax.Array, jax.Array]:
    """Swap the last two axes of each array in ``x`` whose ``transpose`` field is set."""
    a, b = x
    return a.mT if cfg.transpose_a else a, b.mT if cfg.transpose_b else b


def sum_broadcast_axes(gradient: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The gradient of an array of ``shape``, from the gradient of its broadcast."""
    aligned = (1,) * (gradient.ndim - len(shape)) + shape
    return gradient.sum([axis for axis, size in enumerate(aligned) if size == 1]).reshape(shape)


@layer("MatMul", config=MatMulParameter, bottoms=2)
def matmul(cfg: MatMulParameter, params: Blobs, x: Arrays) -> jax.Array:
    """``y = a @ b``, for the bottoms ``a`` (..., M, K) and ``b`` (..., K, N).

    The leading axes broadcast as in NumPy. ``transpose_a`` and ``transpose_b`` first swap the last
    two axes of their bottom.
    """
    shapes = f"{x[0].shape} and {x[1].shape}"
    if min(x[0].ndim, x[1].ndim) < 2:
        raise ValueError(f"both bottoms need at least 2 axes, but they are {shapes}")
    a, b = orient_matrices(cfg, x)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"the bottoms {shapes} have the inner sizes {a.shape[-1]} and {b.shape[-2]}, with "
            f"transpose_a={cfg.transpose_a} and transpose_b={cfg.transpose_b}"
        )
    if any(
        m != n and 1 not in (m, n) for m, n in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False)
    ):
        raise ValueError(f"the leading axes of the bottoms {shapes} do not broadcast")
    return a @ b


@matmul.def_backward
def backward(
    cfg: MatMulParameter, params: Blobs, x: Arrays, y: jax.Array, dy: jax.Array
) -> tuple[Blobs, Arrays]:
    a, b = orient_matrices(cfg, x)
    da = sum_broadcast_axes(dy @ b.mT, a.shape)
    if b.ndim == 2:  # One product over all rows avoids a (K, N) temporary for each batch item.
        db = jax.lax.collapse(a, 0, -1).T @ jax.lax.collapse(dy, 0, -1)
    else:
        db = sum_broadcast_axes(a.mT @ dy, b.shape)
    return {}, orient_matrices(cfg, (da, db))
