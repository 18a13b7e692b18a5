"""Aligned host buffers, which JAX's CPU device uses without copying."""

import numpy as np
from numpy.typing import DTypeLike

ALIGNMENT_BYTES = 64


def copy_aligned(value: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return a contiguous copy of ``value`` as ``dtype``, aligned to `ALIGNMENT_BYTES`."""
    buffer = np.empty(value.size * np.dtype(dtype).itemsize + ALIGNMENT_BYTES, np.uint8)
    result: np.ndarray = np.ndarray(
        value.shape, dtype, buffer, -buffer.ctypes.data % ALIGNMENT_BYTES
    )
    result[...] = value
    return result
