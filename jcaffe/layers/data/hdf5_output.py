"""HDF5Output: writes its two bottoms to a file."""

from pathlib import Path

import h5py
import numpy as np

from jcaffe import formats
from jcaffe.data.disk import check_disk_space
from jcaffe.errors import DataError, add_error_location
from jcaffe.layers.data.writer import Writer
from jcaffe.registry import Blobs, layer
from jcaffe.schema import config, field
from jcaffe.schema.blobs import get_storage_dtype

CHUNK_BYTES = 2**14
RESERVED_BYTES = 2**18  # For partially filled chunks, and their index.


@config("hdf5_output_param", 113)
class HDF5OutputParameter:
    file_name: str = field("", number=1)


class HDF5Writer(Writer):
    """One net's file. ``position`` counts rows, and ``batch_size`` is the declared size."""

    def __init__(self, path: Path, batch_size: int) -> None:
        super().__init__(path)
        self.batch_size, self._is_estimate = batch_size, False

    def estimate_position(self, pass_count: int) -> int:
        return pass_count * self.batch_size

    def seek(self, position: int, *, is_estimate: bool = False) -> None:
        self.position, self._is_estimate = position, is_estimate

    def get_first_row(self, row_count: int) -> int:
        """The index at which a batch of ``row_count`` rows is to be written."""
        if self._is_estimate and row_count > self.batch_size > 0:
            return self.position // self.batch_size * row_count
        return self.position


@layer(
    "HDF5Output",
    config=HDF5OutputParameter,
    bottoms=2,
    tops=0,
    labels=(1,),
    host=True,
    differentiable=False,
)
def hdf5_output(cfg: HDF5Writer, params: Blobs, x: tuple[np.ndarray, np.ndarray]) -> None:
    """Append to the datasets ``data`` and ``label``, padded to four axes with trailing 1s.

    The file is replaced by the first pass, so that loading a net overwrites nothing. A resumed
    run keeps the rows from before its snapshot.
    """
    blobs = {
        name: blob.reshape(blob.shape + (1,) * (4 - blob.ndim))
        for name, blob in zip(("data", "label"), x, strict=True)
    }
    with add_error_location(cfg.path, DataError):
        # The HDF5 library cannot recover from a full disk.
        check_disk_space(cfg.path.parent, RESERVED_BYTES + sum(blob.nbytes for blob in x))
        first_row = cfg.get_first_row(len(blobs["data"]))
        if not (first_row and cfg.path.exists()):
            _create_file(cfg.path, blobs)
        with h5py.File(cfg.path, "r+") as file:
            for name, blob in blobs.items():
                if getattr(file.get(name), "maxshape", ())[:1] != (None,):
                    raise DataError(f'there is no resizable dataset "{name}" to append to')
                if (row_shape := file[name].shape[1:]) != blob.shape[1:]:
                    raise DataError(f'"{name}" has rows of {row_shape}, not of {blob.shape[1:]}')
                first_row = min(first_row, len(file[name]))
            for name, blob in blobs.items():
                dataset = file[name]
                dataset.resize(first_row + len(blob), axis=0)
                dataset[first_row:] = blob.astype(dataset.dtype)
        cfg.seek(first_row + len(blobs["data"]))


def _create_file(path: Path, blobs: dict[str, np.ndarray]) -> None:
    with formats.create_atomic_path(path) as temporary, h5py.File(temporary, "w") as file:
        for name, blob in blobs.items():
            row, dtype = blob.shape[1:], np.dtype(get_storage_dtype(blob))
            rows = max(1, CHUNK_BYTES // (dtype.itemsize * int(np.prod(row))))
            file.create_dataset(name, (0, *row), dtype, maxshape=(None, *row), chunks=(rows, *row))


@hdf5_output.def_setup
def setup(cfg: HDF5OutputParameter, x: tuple[np.ndarray, np.ndarray], *, root: Path) -> HDF5Writer:
    if not cfg.file_name:
        raise ValueError("hdf5_output_param needs a file_name")
    if (x[0].shape[:1] or (1,)) != (x[1].shape[:1] or (1,)):
        raise ValueError("the two bottoms must have equally many rows")
    return HDF5Writer(root / cfg.file_name, (*x[0].shape, 1)[0])


@hdf5_output.def_shapes
def infer_shapes(cfg: HDF5Writer, x: tuple[np.ndarray, np.ndarray]) -> list[tuple[int, ...]]:
    return []
