"""Batches of rows from HDF5 files of any size.

A file is read in *strips*: contiguous row ranges, aligned to its chunks so that each chunk is
decompressed once. A *window* is a set of strips, and only one window is in memory. Shuffling
assigns strips to windows at random, then permutes the rows of each window.
"""

import functools
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from jcaffe import formats
from jcaffe.data import hdf5_checks
from jcaffe.data.order import Batch, Shard, iterate_batch_positions, make_rng
from jcaffe.data.text import reraise_as_data_error
from jcaffe.errors import DataError, add_error_location
from jcaffe.formats import hdf5
from jcaffe.formats.files import FilePath

MIN_STRIP_BYTES = 2**14  # Call overhead dominates smaller reads.
WINDOW_BYTES = 2**25
MIN_SHUFFLED_STRIPS = 16  # Per window. With fewer, a sorted file would be poorly shuffled.


class FileMetadata(NamedTuple):
    """One file's metadata. ``shapes`` has the shape of one row of each dataset."""

    path: Path
    row_count: int
    shapes: tuple[tuple[int, ...], ...]
    strip_length: int  # In rows.
    strips_per_window: int


def from_hdf5(
    files: FilePath | Sequence[FilePath],
    batch_size: int,
    datasets: Sequence[str] = ("data", "label"),
    *,
    shuffle: bool = False,
    seed: int = 0,
    start: int = 0,
    shard: Shard = (0, 1),
) -> Iterator[Batch]:
    """Iterate over batches of rows from HDF5 files, as an HDF5Data layer does.

    Batches continue across files, and wrap around after the last one.

    Args:
        files: The path of an HDF5 file, or a sequence of paths.
        batch_size: The number of rows per batch, N.
        datasets: The names of the datasets to read, each of shape (row_count, ...).
        shuffle: Whether to permute the files, and the rows within each file, in each epoch.
        seed: The seed for ``shuffle``.
        start: The number of batches to skip.
        shard: ``(index, count)``: yield every ``count``-th batch, starting at ``index``.

    Returns:
        An infinite iterator of tuples, with a float32 (N, ...) array for each dataset.

    Raises:
        DataError: If a file or a dataset is missing or invalid, or the shapes are inconsistent.

    >>> from jcaffe import sample
    >>> images, labels = next(from_hdf5(sample.TRAIN, 64, shuffle=True))
    >>> images.shape, labels.shape
    ((64, 1, 28, 28), (64,))
    """
    paths = [files] if isinstance(files, str | os.PathLike) else files
    names = [datasets] if isinstance(datasets, str) else datasets
    file_metadata = [read_metadata(Path(path).absolute(), names, shuffle) for path in paths]
    for metadata in file_metadata:
        for name, shape, first_shape in zip(
            names, metadata.shapes, file_metadata[0].shapes, strict=True
        ):
            if not _is_same_layout(shape, first_shape):
                raise DataError(
                    f'{metadata.path}: a row of "{name}" has the shape {shape}, '
                    f"but {first_shape} in {file_metadata[0].path}"
                )
    if not any(metadata.row_count for metadata in file_metadata):
        raise DataError(f"there are no rows in {', '.join(map(str, paths)) or 'an empty list'}")
    nonempty_files = [metadata for metadata in file_metadata if metadata.row_count]
    reader = _RowReader(nonempty_files, names, file_metadata[0].shapes, seed if shuffle else None)
    return (
        reader.read_batch(position, batch_size)
        for position in iterate_batch_positions(batch_size, start, shard)
    )


def _is_same_layout(*shapes: tuple[int, ...]) -> bool:
    """Whether rows differ only by axes of size 1 or by flattening, which Caffe allows."""
    squeezed = {tuple(size for size in shape if size != 1) for shape in shapes}
    multi_axis_count = sum(len(shape) > 1 for shape in squeezed)
    return len(set(map(math.prod, shapes))) == 1 and multi_axis_count <= 1


def read_file_list(source: Path, root: Path) -> list[Path]:
    """Read the whitespace-separated paths in an HDF5Data layer's ``source`` file."""
    if source.is_file() and h5py.is_hdf5(source):
        raise DataError(
            f"{source}: source must be a text file that lists HDF5 files, not an HDF5 file"
        )
    with reraise_as_data_error():
        # As in Caffe, names are bytes in any locale, and only ASCII whitespace separates them.
        names = formats.read_text(source).encode(errors="surrogateescape").split()
    if not names:
        raise DataError(f"{source}: the list contains no paths")
    return [root / os.fsdecode(name) for name in names]


def read_metadata(path: Path, names: Sequence[str], shuffle: bool = False) -> FileMetadata:
    """Validate the datasets ``names`` in a file, and choose its strip and window sizes."""
    hdf5_checks.check_file(path)
    with add_error_location(path, DataError), hdf5.open_file(path) as file:
        datasets = [hdf5_checks.get_dataset(file, name) for name in names]
        for name, dataset in zip(names, datasets, strict=True):
            if len(dataset) != len(datasets[0]):
                raise DataError(
                    f'"{name}" has {len(dataset):,} rows, but "{names[0]}" has {len(datasets[0]):,}'
                )
        shapes = tuple(dataset.shape[1:] for dataset in datasets)
        sizes = [4 * math.prod(shape) for shape in shapes]  # As float32.
        row_bytes, chunks = max(1, sum(sizes)), datasets[int(np.argmax(sizes))].chunks
        chunk_length = chunks[0] if chunks else 1
        strip_length = chunk_length * math.ceil(MIN_STRIP_BYTES / (chunk_length * row_bytes))
        strip_length = max(1, min(strip_length, WINDOW_BYTES // row_bytes))
        strip_count = max(
            WINDOW_BYTES // (strip_length * row_bytes), MIN_SHUFFLED_STRIPS if shuffle else 1
        )
        return FileMetadata(path, len(datasets[0]), shapes, strip_length, strip_count)


class _RowReader:
    """Reads rows by position, wrapping around. A ``seed`` of None keeps the stored order."""

    def __init__(
        self,
        file_metadata: list[FileMetadata],
        names: Sequence[str],
        shapes: Sequence[tuple[int, ...]],
        seed: int | None,
    ) -> None:
        self.file_metadata, self.names, self.shapes, self.seed = file_metadata, names, shapes, seed
        self.row_count = sum(metadata.row_count for metadata in file_metadata)
        self.window_positions = range(0)  # The positions that the current window covers.
        self.window_order = np.arange(0)  # The window's row index for each position.
        self.loaded_window: tuple[Path, list[int]] | None = None
        self.arrays: list[np.ndarray] = []
        self.checked_paths: set[Path] = set()

    def read_batch(self, position: int, count: int) -> Batch:
        batch = tuple(np.empty((count, *shape), np.float32) for shape in self.shapes)
        filled_count = 0
        while filled_count < count:
            if position + filled_count not in self.window_positions:
                self._seek_window(position + filled_count)
            rows = self.window_order[position + filled_count - self.window_positions.start :][
                : count - filled_count
            ]
            for i, out in enumerate(batch):
                # With "clip", NumPy writes directly to `out`.
                self.arrays[i].take(
                    rows, 0, out[filled_count : filled_count + len(rows)], mode="clip"
                )
            filled_count += len(rows)
        return batch

    def _seek_window(self, position: int) -> None:
        epoch, offset = divmod(position, self.row_count)
        file_order = _get_permutation(self.seed, len(self.file_metadata), epoch)
        file_index, offset = _locate_offset(
            [self.file_metadata[i].row_count for i in file_order], offset
        )
        metadata = self.file_metadata[file_order[file_index]]
        strip_starts = metadata.strip_length * _get_permutation(
            self.seed, -(-metadata.row_count // metadata.strip_length), epoch, file_index
        )
        lengths, strip_count = (
            np.minimum(metadata.strip_length, metadata.row_count - strip_starts),
            metadata.strips_per_window,
        )
        sizes = np.add.reduceat(lengths, np.arange(0, len(strip_starts), strip_count))
        window, offset = _locate_offset(sizes, offset)
        self._load_window(
            metadata,
            sorted(strip_starts[window * strip_count :][:strip_count].tolist()),
            int(sizes[window]),
        )
        self.window_order = _get_permutation(
            self.seed, int(sizes[window]), epoch, file_index, window
        )
        self.window_positions = range(position - offset, position - offset + len(self.window_order))

    def _load_window(self, metadata: FileMetadata, strip_starts: list[int], row_count: int) -> None:
        if self.loaded_window == (metadata.path, strip_starts):
            return  # A small data set is read once.
        self.loaded_window, self.arrays = None, []
        with add_error_location(metadata.path, DataError), hdf5.open_file(metadata.path) as file:
            for name, shape, first_shape in zip(
                self.names, metadata.shapes, self.shapes, strict=True
            ):
                dataset = file[name]
                if dataset.shape[1:] != shape or len(dataset) != metadata.row_count:
                    raise DataError(f'"{name}" changed its shape while it was being read')
                if metadata.path not in self.checked_paths:
                    hdf5_checks.check_chunk_index(dataset)
                array = np.empty((row_count, *shape), np.float32)
                with hdf5_checks.explain_missing_filter(dataset):
                    for i, strip_start in enumerate(strip_starts):
                        rows = slice(i * metadata.strip_length, (i + 1) * metadata.strip_length)
                        array[rows] = dataset[strip_start : strip_start + metadata.strip_length]
                self.arrays.append(array.reshape(row_count, *first_shape))
        self.loaded_window = (metadata.path, strip_starts)
        self.checked_paths.add(metadata.path)


@functools.lru_cache(maxsize=8)
def _get_permutation(seed: int | None, size: int, *counters: int) -> np.ndarray:
    if seed is None:
        return np.arange(size)
    return make_rng(seed, "rows", len(counters), *counters).permutation(size)


def _locate_offset(sizes: Sequence[int] | np.ndarray, offset: int) -> tuple[int, int]:
    """Return the index of the consecutive segment containing ``offset``, and the offset in it."""
    ends = np.cumsum(sizes)
    index = int(np.searchsorted(ends, offset, side="right"))
    return index, offset - int(ends[index] - sizes[index])
