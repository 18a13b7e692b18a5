"""Converts a layer's results to blobs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def is_floating(value: Any) -> bool:
    """Return whether an array, or anything else that has a ``dtype``, is floating-point."""
    return value.dtype.kind == "f" or jnp.issubdtype(value.dtype, jnp.floating)


def convert_exactly(array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return a copy of ``array`` in an integer or boolean dtype, which must hold every value."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype, "C")
    if array.dtype != dtype and (is_changed := converted != array).any():
        raise ValueError(f"{dtype} cannot represent the value {array[is_changed][0]}")
    return converted


def as_host_array(value: Any) -> np.ndarray:
    """A NumPy copy of ``value``, in a dtype of its kind. A host layer may reuse its own buffer."""
    array = np.asarray(value)
    return convert_exactly(array, array.dtype) if array.dtype.kind in "iu" else array.copy("K")


def as_array(value: Any) -> jax.Array:
    """``value`` as a JAX array. Integer and boolean values stay so."""
    if isinstance(value, np.ndarray):  # `jnp.array` would compile for each shape.
        return jax.device_put(as_host_array(value))
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def as_host_blob(value: Any) -> np.ndarray:
    """A floating-point NumPy copy of ``value``."""
    array = np.asarray(value)
    return array.astype(np.float32 if array.dtype.kind in "biu" else array.dtype)


def as_blob(value: Any) -> jax.Array:
    """Convert a value to a floating-point JAX array, as in Caffe, where labels are floats too.

    Args:
        value: An array or a scalar.

    Returns:
        An array of the same shape. Integer and boolean values become float32.
    """
    if isinstance(value, np.ndarray):
        return jax.device_put(as_host_blob(value))
    array = as_array(value)
    return array if is_floating(array) else array.astype(jnp.float32)
