"""Converts between a layer's pytree of arrays and a flat dict, which is keyed by leaf path.

Users see the pytree. Plans, files and `BoundLayer` use flat names, such as ``mlp/0/weight``.
"""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from jax.tree_util import PyTreeDef


def format_path(path: jax.tree_util.KeyPath) -> str:
    """Return the flat name of the leaf at ``path``."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_flat(tree: Any) -> bool:
    """Return whether ``tree`` is a dict of arrays by name."""
    return isinstance(tree, dict) and all(
        isinstance(name, str) and hasattr(value, "dtype") for name, value in tree.items()
    )


def flatten_blobs(tree: Any, *, keep_none: bool = False) -> dict[str, Any]:
    """Flatten one layer's parameters or state.

    >>> flatten_blobs({"mlp": [{"w": 1, "b": 2}]})
    {'mlp/0/b': 2, 'mlp/0/w': 1}

    Args:
        tree: Any pytree.
        keep_none: Whether None is a leaf.

    Returns:
        The leaves by path. A dict of arrays is returned as it is.
    """
    if is_flat(tree):
        return tree
    leaves = jax.tree.leaves_with_path(tree, lambda node: keep_none and node is None)
    return {format_path(path): leaf for path, leaf in leaves}


def replace_blobs(tree: Any, blobs: Mapping[Any, Any]) -> Any:
    """Replace some leaves of one layer's parameters or state.

    Args:
        tree: Any pytree. It is not modified.
        blobs: The new leaves, by path.

    Returns:
        A pytree with the structure of ``tree``.
    """
    if not blobs:
        return tree
    if isinstance(tree, dict) and blobs.keys() <= tree.keys():
        return {**tree, **blobs}
    return jax.tree.map_with_path(lambda path, leaf: blobs.get(format_path(path), leaf), tree)


def nest_blobs(structure: PyTreeDef | None, blobs: Mapping[str, Any]) -> Any:
    """Invert `flatten_blobs`. ``structure`` is None for a flat dict. A missing leaf is None."""
    if structure is None:
        return blobs
    return structure.unflatten(map(blobs.get, _list_paths(structure)))


@functools.lru_cache(maxsize=1024)
def _list_paths(structure: PyTreeDef) -> tuple[str, ...]:
    return tuple(flatten_blobs(structure.unflatten(range(structure.num_leaves))))
