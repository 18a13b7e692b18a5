"""Reads and writes files that contain one blob, such as mean images."""

import numpy as np
from numpy.typing import ArrayLike

from jcaffe.formats import file_types
from jcaffe.formats.files import (
    FilePath,
    Source,
    annotate_read_errors,
    read_bytes,
    write_atomically,
)
from jcaffe.schema.blobs import StoredBlob, decode_blob, encode_blob
from jcaffe.schema.limits import MAX_BINARY_BYTES


def read_blob(path: Source) -> np.ndarray:
    """Read a ``.binaryproto`` file.

    Args:
        path: The file's path, or its content as bytes.

    Returns:
        A writable array with the stored shape, which is (1, C, H, W) for Caffe's means.

    Raises:
        FormatError: If the file is unreadable, corrupt or of another type.
    """
    with annotate_read_errors(path, file_types.BLOB):
        values = decode_blob(read_bytes(path, MAX_BINARY_BYTES)).data
        if not values.size:
            raise ValueError("the blob has no values; the file may be truncated")
        return values.copy()


def write_blob(path: FilePath, array: ArrayLike, *, legacy: bool = False) -> None:
    """Write a ``.binaryproto`` file atomically.

    Args:
        path: The destination.
        array: The values. float64 is preserved, and any other dtype is stored as float32.
        legacy: Whether to store ``num``, ``channels``, ``height`` and ``width`` instead of
            ``shape``, as Caffe's means do. ``array`` must then have at most four axes.
    """
    with write_atomically(path) as temporary:
        temporary.write_bytes(encode_blob(StoredBlob(np.asarray(array), legacy)))
