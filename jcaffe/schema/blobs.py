"""Converts between BlobProto and NumPy without a Python loop over the values."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jcaffe.schema.declare import field, message
from jcaffe.schema.descriptors import get_standalone_class
from jcaffe.schema.limits import check_shape
from jcaffe.schema.messages import BlobShape
from jcaffe.schema.stored import BlobProto

_LEGACY_SHAPE_FIELDS = ("num", "channels", "height", "width")
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}  # NVCaffe's DOUBLE, FLOAT and FLOAT16.


@dataclasses.dataclass(frozen=True, eq=False)
class StoredBlob:
    """An array in a file.

    Attributes:
        data: The values, with the stored shape.
        legacy: Whether the shape is stored as ``num``, ``channels``, ``height`` and ``width``,
            which pads it to four axes with leading 1s.
        diff: The gradient, with the shape of ``data``, or None.
    """

    data: np.ndarray
    legacy: bool = False
    diff: np.ndarray | None = None

    def matches_shape(self, shape: Sequence[int]) -> bool:
        """Test the stored shape by Caffe's rule for loading a blob.

        Args:
            shape: The shape of the destination blob.

        Returns:
            Whether the shapes are equal, after padding ``shape`` to four axes for a legacy blob.
        """
        padding = (1,) * (4 - len(shape)) if self.legacy else ()
        return self.data.shape == (*padding, *shape)

    def is_loadable_as(self, shape: Sequence[int]) -> bool:
        """Test the stored shape as `matches_shape` does, but accept any rank for a single element.

        Files differ in whether they store a scalar with an axis.

        Args:
            shape: The shape of the destination blob.

        Returns:
            Whether the data can be reshaped and loaded into that blob.
        """
        return self.matches_shape(shape) or self.data.size == math.prod(shape) == 1


@message
class PackedBlob:
    """BlobProto's wire format, in which a packed array is one byte string."""

    num: int | None = field(None, number=1)
    channels: int | None = field(None, number=2)
    height: int | None = field(None, number=3)
    width: int | None = field(None, number=4)
    data: tuple[bytes, ...] = field((), number=5)
    diff: tuple[bytes, ...] = field((), number=6)
    shape: BlobShape | None = field(None, number=7)
    double_data: tuple[bytes, ...] = field((), number=8)
    double_diff: tuple[bytes, ...] = field((), number=9)
    raw_data_type: int = field(0, number=10)
    raw_data: bytes = field(b"", number=12)


def unpack_blob(packed: Any, data: np.ndarray | None = None) -> StoredBlob:
    """Return the arrays of a `PackedBlob` message. ``data`` is its data, if read separately."""
    legacy = any(packed.HasField(name) for name in _LEGACY_SHAPE_FIELDS)
    shape = (
        tuple(getattr(packed, n) for n in _LEGACY_SHAPE_FIELDS)
        if legacy
        else tuple(packed.shape.dim)
    )
    check_shape(shape)
    element_count = math.prod(shape)
    data, diff = (
        _read_values(packed, "data") if data is None else data,
        _read_values(packed, "diff"),
    )
    if packed.HasField("raw_data") and not data.size:
        data = _read_raw_values(packed)
    if element_count and not data.size:
        # Some writers do not pack repeated fields. A round trip through protobuf packs them.
        repacked = get_standalone_class(BlobProto).FromString(packed.SerializeToString())
        data = _read_values(
            get_standalone_class(PackedBlob).FromString(repacked.SerializeToString()), "data"
        )
    if legacy and element_count and diff.size and not data.size and diff.size % element_count == 0:
        # C3D adds a fifth dimension field, which moves its data to the field number of `diff`.
        return StoredBlob(diff.reshape(*shape, -1))
    if data.size != element_count:
        raise ValueError(
            f"a blob of shape {shape} has {data.size:,} values, expected {element_count:,}"
        )
    has_diff = element_count and diff.size == element_count
    return StoredBlob(data.reshape(shape), legacy, diff.reshape(shape) if has_diff else None)


def _read_values(packed: Any, name: str) -> np.ndarray:
    if doubles := getattr(packed, f"double_{name}"):
        return np.frombuffer(b"".join(doubles), "<f8")
    return np.frombuffer(b"".join(getattr(packed, name)), "<f4")


def _read_raw_values(packed: Any) -> np.ndarray:
    if packed.raw_data_type not in _RAW_TYPES:
        raise ValueError(f"a blob's raw_data_type is {packed.raw_data_type}, not a float type")
    values = np.frombuffer(packed.raw_data, _RAW_TYPES[packed.raw_data_type])
    return values.astype(np.promote_types(values.dtype, np.float32), copy=False)


def decode_blob(encoded: bytes | memoryview) -> StoredBlob:
    """Decode a serialised BlobProto."""
    return unpack_blob(get_standalone_class(PackedBlob).FromString(encoded))


def get_storage_dtype(values: np.ndarray) -> np.dtype:
    """Return the dtype that files use for ``values``: float64 if it is that, else float32."""
    return np.dtype("<f8" if values.dtype.kind == "f" and values.itemsize >= 8 else "<f4")


def encode_blob(blob: StoredBlob) -> bytes:
    """Serialise ``blob`` as a BlobProto."""
    data, packed = np.asarray(blob.data), get_standalone_class(PackedBlob)()
    if blob.legacy:
        if data.ndim > 4:
            raise ValueError(f"a legacy blob has at most four axes, not the shape {data.shape}")
        packed.num, packed.channels, packed.height, packed.width = (1, 1, 1, 1, *data.shape)[-4:]
    elif data.ndim:
        packed.shape.dim.extend(data.shape)
    dtype = get_storage_dtype(data)
    prefix = "double_" if dtype.itemsize == 8 else ""
    for name, values in (("data", data), ("diff", blob.diff)):
        if values is not None:
            getattr(packed, prefix + name).append(np.asarray(values, dtype).tobytes())
    return packed.SerializeToString()


def blob_to_array(blob: Any) -> np.ndarray:
    """Return a copy of the data of a BlobProto message."""
    return decode_blob(blob.SerializeToString()).data.copy()
