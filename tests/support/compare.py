"""Array comparison with a tolerance relative to the array's scale."""

import jax
import numpy as np


def assert_close(actual, expected, tolerance=1e-4, label="array"):
    """Assert equal trees and shapes, and ``|actual - expected| <= tolerance * max|expected|``."""
    actual_leaves, actual_tree = jax.tree.flatten_with_path(actual)
    expected_leaves, expected_tree = jax.tree.flatten(expected)
    assert actual_tree == expected_tree, label
    for (path, a), b in zip(actual_leaves, expected_leaves, strict=True):
        a, b, name = np.asarray(a, float), np.asarray(b, float), label + jax.tree_util.keystr(path)
        assert a.shape == b.shape, f"{name}: shape {a.shape}, not {b.shape}"
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=name)
