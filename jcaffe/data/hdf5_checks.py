"""Detects HDF5 corruption that the library reads as zeros, or reports without a cause."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from jcaffe.errors import DataError
from jcaffe.formats import file_types, files


def check_file(path: Path) -> None:
    """Raise `DataError` if ``path`` is missing or is not an HDF5 file."""
    if not path.is_file():
        raise DataError(f"{path}: no such file")
    file_type = files.get_file_type(path)
    # A user block may precede the HDF5 signature.
    if file_type not in (None, file_types.HDF5) and not h5py.is_hdf5(path):
        raise DataError(
            f"{path}: {file_types.format_file_type_error(str(file_type), file_types.HDF5)}"
        )


def get_dataset(file: Any, name: str) -> Any:
    """Return the dataset ``name``, which must be numeric and have at least one axis."""
    link = file.get(name, getlink=True)
    if isinstance(link, h5py.ExternalLink) and file.get(name) is None:
        raise DataError(
            f'"{name}" is a link to "{link.path}" in {link.filename}, which cannot be opened'
        )
    # Unlike `get`, indexing raises for a corrupt object header.
    dataset = None if link is None else file[name]
    if not isinstance(dataset, h5py.Dataset):
        raise DataError(f'there is no dataset "{name}"; the file has: {", ".join(file) or "none"}')
    if not dataset.shape:
        raise DataError(f'the dataset "{name}" is a scalar, with no row axis')
    if dataset.dtype.kind not in "fiub":
        raise DataError(f'the dataset "{name}" has the non-numeric dtype {dataset.dtype}')
    if dataset.is_virtual:
        _check_virtual_sources(dataset)
    return dataset


def _check_virtual_sources(dataset: Any) -> None:
    """HDF5 reads the fill value for a source file that it cannot find."""
    directory = Path(dataset.file.filename).parent
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(directory))
    search_path = [directory, *map(Path, prefixes.split(os.pathsep)), Path()]
    for name in {source.file_name for source in dataset.virtual_sources()}:
        candidates = (root / suffix for root in search_path for suffix in (name, Path(name).name))
        if "%" not in name and not any(map(Path.exists, candidates)):  # "%b" is a pattern.
            raise DataError(f'"{dataset.name}" has the source {name}, which does not exist')


def check_chunk_index(dataset: Any) -> None:
    """Raise `DataError` for a zeroed index entry, which reads as the fill value.

    The default file format has no checksum on the index. A chunk that was never written has no
    entry, and is valid.
    """
    previous_offset: tuple[int, ...] | None = None

    def is_entry_corrupt(entry: Any) -> bool | None:  # Any result but None ends the iteration.
        nonlocal previous_offset
        is_valid = entry.size and entry.byte_offset and entry.chunk_offset != previous_offset
        previous_offset = entry.chunk_offset
        return None if is_valid else True

    if dataset.chunks and dataset.id.chunk_iter(is_entry_corrupt):
        raise DataError(f'the chunk index of "{dataset.name}" is corrupt')


@contextlib.contextmanager
def explain_missing_filter(dataset: Any) -> Iterator[None]:
    """Name the compression plugin whose absence made a read inside the block fail."""
    try:
        yield
    except OSError as error:
        properties = dataset.id.get_create_plist()
        for index in range(properties.get_nfilters()):
            if not h5py.h5z.filter_avail(filter_id := properties.get_filter(index)[0]):
                raise DataError(
                    f'"{dataset.name}" needs the HDF5 filter {filter_id}, which is not installed; '
                    "set HDF5_PLUGIN_PATH to its directory"
                ) from error
        raise
