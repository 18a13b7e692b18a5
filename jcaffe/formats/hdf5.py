"""HDF5 utilities shared by weights files and solver states."""

import contextlib
import errno
import io
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from jcaffe.formats.files import FilePath, Source, write_atomically
from jcaffe.schema.blobs import StoredBlob, get_storage_dtype
from jcaffe.schema.limits import MAX_COMPRESSION_RATIO, check_shape


def is_hdf5_name(path: FilePath) -> bool:
    """Return whether the extension of ``path`` selects HDF5 for writing."""
    return os.fspath(path).endswith(".h5")


@contextlib.contextmanager
def open_file(source: Source) -> Iterator[Any]:
    """Open an HDF5 file for reading, converting h5py's errors to `ValueError`."""
    try:
        with h5py.File(io.BytesIO(source) if isinstance(source, bytes) else source, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, AttributeError) as error:
        error_code = getattr(error, "errno", None)
        if error_code == errno.EAGAIN:
            raise ValueError("another process has the HDF5 file open for writing") from error
        if error_code in (errno.EACCES, errno.EIO, errno.ENOLCK, errno.EMFILE):
            raise ValueError(os.strerror(error_code)) from error
        raise ValueError(f"the HDF5 file is truncated or damaged: {error}") from error


@contextlib.contextmanager
def create_file(path: FilePath) -> Iterator[Any]:
    """Create an HDF5 file, which is written atomically to ``path`` on success."""
    # The HDF5 library does not recover from a full disk, so it writes to memory.
    buffer = io.BytesIO()
    with write_atomically(path) as temporary:
        with h5py.File(buffer, "w") as file:
            yield file
        temporary.write_bytes(buffer.getvalue())


def get_members(group: Any) -> dict[str, Any]:
    """Return a group's members by name. Links are rejected: they can refer to other files."""
    for name in group:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f'"{name}" in {group.name} is a link, which is not followed')
    return {name: group[name] for name in group}


def read_dataset(dataset: Any) -> np.ndarray:
    """Read a dataset, rejecting external storage and shapes too large for the stored size."""
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise ValueError(f"{dataset.name} is not an array")
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name} is stored in another file, which is not supported")
    check_shape(dataset.shape)
    stored_bytes = min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
    if dataset.nbytes > MAX_COMPRESSION_RATIO * stored_bytes:
        raise ValueError(f"{dataset.name} has the shape {dataset.shape} but {stored_bytes:,} bytes")
    return np.asarray(dataset[()])


def read_numbered_blobs(group: Any, diffs: Any = None) -> list[StoredBlob]:
    """Read the datasets "0", "1", ... of ``group``, with the same-named gradients in ``diffs``."""
    blobs, gradients = {}, {} if diffs is None else get_members(diffs)
    for name, member in get_members(group).items():
        if name.isdecimal() and isinstance(member, h5py.Dataset):
            diff = _read_floats(gradients[name]) if name in gradients else None
            blobs[int(name)] = StoredBlob(_read_floats(member), diff=diff)
    return [blobs[index] for index in sorted(blobs)]


def write_dataset(group: Any, name: object, values: Any) -> None:
    """Store an array as Caffe does, without a timestamp so that the file is reproducible."""
    values = np.asarray(values)
    group.create_dataset(
        str(name), data=values.astype(get_storage_dtype(values)), track_times=False
    )


def _read_floats(dataset: Any) -> np.ndarray:
    values = read_dataset(dataset)
    if values.dtype.kind not in "fiu":
        raise ValueError(f"{dataset.name} has the non-numeric dtype {values.dtype}")
    return values.astype(get_storage_dtype(values), copy=False)
