"""Reads and writes ``.solverstate`` files, as protobuf or HDF5."""

import dataclasses
import functools
import os
from typing import Any

import h5py
import numpy as np

from jcaffe.formats import file_types, hdf5
from jcaffe.formats.blob_parser import BlobParser
from jcaffe.formats.blob_writer import encode_blob_field
from jcaffe.formats.files import (
    FilePath,
    annotate_read_errors,
    get_file_type,
    read_bytes,
    write_atomically,
)
from jcaffe.schema import field, message
from jcaffe.schema.blobs import PackedBlob, StoredBlob
from jcaffe.schema.descriptors import get_standalone_class
from jcaffe.schema.limits import MAX_BINARY_BYTES


@dataclasses.dataclass
class SolverState:
    """The state that a solver needs to resume, excluding the weights.

    Attributes:
        iter: The number of completed iterations.
        learned_net: The path of the weights file.
        history: The update rule's accumulators, in Caffe's order, each with its parameter's shape.
        current_step: The number of steps that a ``step`` or ``multistep`` policy has taken.
        extra: Serialised state that only jcaffe uses. Caffe ignores it.
    """

    iter: int = 0
    learned_net: str = ""
    history: list[StoredBlob] = dataclasses.field(default_factory=list)
    current_step: int = 0
    extra: bytes = b""


@message
class _StateMessage:
    iter: int | None = field(None, number=1)
    learned_net: bytes = field(b"", number=2)
    history: tuple[PackedBlob, ...] = field((), number=3)
    current_step: int = field(0, number=4)
    jcaffe_extra: bytes = field(b"", number=10000)


def read_solver_state(path: FilePath) -> SolverState:
    """Read a solver state. Protobuf or HDF5 is detected from the content.

    Args:
        path: The file to read.

    Returns:
        The state. Its arrays may be read-only.

    Raises:
        FormatError: If the file is unreadable, corrupt or of another type.
    """
    with annotate_read_errors(path, file_types.STATE):
        if get_file_type(path) == file_types.HDF5:
            return _read_hdf5(path)
        parser = BlobParser(_StateMessage, read_bytes(path, MAX_BINARY_BYTES))
        state = parser.message
        if not state.HasField("iter") or get_file_type(path) == file_types.BLOB:
            raise ValueError("the file has no iteration count")
        history = [parser.unpack_blob(blob) for blob in state.history]
        learned_net = os.fsdecode(state.learned_net)
        return SolverState(state.iter, learned_net, history, state.current_step, state.jcaffe_extra)


def write_solver_state(path: FilePath, state: SolverState) -> None:
    """Write, atomically, a solver state that Caffe can resume from.

    Args:
        path: The destination. The format is HDF5 if it ends in ``.h5``, and protobuf otherwise.
        state: The state to write.

    Raises:
        FormatError: If the write fails, or a protobuf file would exceed 2 GiB.
    """
    if hdf5.is_hdf5_name(path):
        _write_hdf5(path, state)
        return
    cls = get_standalone_class(_StateMessage)
    with write_atomically(path) as temporary, open(temporary, "wb") as file:
        header = cls(iter=state.iter, learned_net=os.fsencode(state.learned_net))
        file.write(header.SerializeToString())
        for blob in state.history:
            file.writelines(
                encode_blob_field(cls.DESCRIPTOR.fields_by_name["history"].number, blob)
            )
        trailer = cls(current_step=state.current_step, jcaffe_extra=state.extra or None)
        file.write(trailer.SerializeToString())
        if file.tell() > MAX_BINARY_BYTES:
            raise ValueError("the file exceeds protobuf's 2 GiB limit; set snapshot_format: HDF5")


def _read_hdf5(path: FilePath) -> SolverState:
    with hdf5.open_file(path) as file:
        root = hdf5.get_members(file)
        if "iter" not in root or not isinstance(root.get("history"), h5py.Group):
            is_weights = isinstance(root.get("data"), h5py.Group)
            file_type = file_types.WEIGHTS if is_weights else "HDF5 with no /iter and /history"
            raise ValueError(file_types.format_file_type_error(file_type, file_types.STATE))

        def read_value(name: str, default: Any) -> np.ndarray:
            return hdf5.read_dataset(root[name]) if name in root else np.asarray(default)

        return SolverState(
            int(read_value("iter", 0).item()),
            os.fsdecode(read_value("learned_net", b"").item()),
            hdf5.read_numbered_blobs(root["history"]),
            int(read_value("current_step", 0).item()),
            read_value("jcaffe_extra", []).tobytes(),
        )


def _write_hdf5(path: FilePath, state: SolverState) -> None:
    name = os.fsencode(state.learned_net)
    # Caffe reads the name as a C string, so the size includes the terminating NUL.
    c_string = h5py.h5t.C_S1.copy()
    c_string.set_size(len(name) + 1)
    with hdf5.create_file(path) as file:
        create_dataset = functools.partial(file.create_dataset, track_times=False)
        create_dataset("iter", data=np.array([state.iter], np.int32))
        create_dataset("current_step", data=np.array([state.current_step], np.int32))
        create_dataset("learned_net", (), h5py.Datatype(c_string))[()] = np.bytes_(name)
        if state.extra:
            create_dataset("jcaffe_extra", data=np.frombuffer(state.extra, np.uint8))
        history = file.create_group("history")
        for index, blob in enumerate(state.history):
            hdf5.write_dataset(history, index, blob.data)
