"""Random arrays that are valid for a layer, and avoid its non-differentiable points."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jcaffe.graph import Node, Shape
from jcaffe.registry import invoke_hook
from jcaffe.registry.values import is_floating


def draw_random_bottoms(
    node: Node, shapes: Sequence[Shape], rng: np.random.Generator, dtype: DTypeLike
) -> tuple[np.ndarray, ...]:
    """Return normally distributed bottoms that are valid for ``node``."""
    return make_valid_bottoms(
        node, [rng.standard_normal(shape).astype(dtype) for shape in shapes], rng
    )


def make_valid_bottoms(
    node: Node, bottoms: Sequence[Any], rng: np.random.Generator
) -> tuple[Any, ...]:
    """Return ``bottoms`` with in-range random labels, passed through the layer's ``example``."""
    layer, xs = node.layer, list(bottoms)
    if layer.indices:
        rule = invoke_hook(
            layer.indices, node.cfg, layer.pack_bottoms(tuple(xs)), **node.call.keywords
        )
        xs[rule.bottom] = rng.integers(rule.size, size=xs[rule.bottom].shape, dtype=np.int32)
    if layer.example:
        key = jax.random.key(rng.integers(2**31))
        groups = [[x] for x in xs] if layer.pairwise else [xs]
        xs = [
            valid
            for group in groups
            for valid in layer.unpack_bottoms(
                invoke_hook(
                    layer.example,
                    node.cfg,
                    key,
                    layer.pack_bottoms(tuple(group)),
                    **node.call.keywords,
                )
            )
        ]
    for index, _ in node.call.bottom_dtypes:
        if np.any(xs[index] != np.round(np.asarray(xs[index], float))):
            xs[index] = xs[index] > 0  # 0 and 1 are valid both as indices and as a mask.
    return tuple(np.asarray(x, old.dtype) for x, old in zip(xs, bottoms, strict=True))


def draw_unit_noise(rng: np.random.Generator, shape: Shape) -> np.ndarray:
    """Return samples with mean 0 and variance 1 from a uniform distribution, which is fastest."""
    return rng.uniform(-(3**0.5), 3**0.5, shape)


def convert_to_numpy(array: Any) -> np.ndarray:
    """Return a NumPy, JAX or PyTorch array as a NumPy array."""
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array)


def cast_bottoms(node: Node, xs: Sequence[Any], dtype: DTypeLike) -> tuple[np.ndarray, ...]:
    """Return ``xs`` in ``dtype``, except for those that the layer takes as integers or booleans."""
    dtypes = dict(node.call.bottom_dtypes)
    return tuple(np.asarray(x, dtypes.get(i, dtype)) for i, x in enumerate(xs))


def cast_floats(tree: Any, dtype: DTypeLike) -> Any:
    """Return ``tree`` as NumPy arrays, with the floating-point ones in ``dtype``."""
    return jax.tree.map(lambda x: np.asarray(x, dtype if is_floating(x) else None), tree)


def is_constant(blob: np.ndarray) -> bool:
    """Return whether ``blob`` is non-empty and all of its elements are equal."""
    return bool(blob.size and blob.min() == blob.max())


def randomize_constants(tree: Any, rng: np.random.Generator) -> Any:
    """Replace each constant float blob by positive noise, since zeros hide a wrong gradient."""

    def randomize_blob(blob: np.ndarray) -> np.ndarray:
        if is_floating(blob) and is_constant(blob):
            return np.asarray(rng.uniform(0.2, 1.2, blob.shape), blob.dtype)
        return blob

    return jax.tree.map(lambda blob: randomize_blob(np.asarray(blob)), tree)


def get_magnitude(x: np.ndarray) -> float:
    """Return the mean absolute value of ``x``, or 1 where that is zero or ``x`` is empty."""
    return (float(np.abs(x).mean()) if x.size else 0) or 1.0


def break_ties(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ``x`` plus positive noise of about 0.5%. After a ReLU, half of the values are 0."""
    return np.asarray(x + 1e-2 * get_magnitude(x) * rng.random(x.shape), x.dtype)
