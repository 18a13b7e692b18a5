"""Parses a protobuf file of blobs, copying each large array only once.

Protobuf copies an array into the message and out of it, before the copy to the device. Large arrays
are therefore read directly from the file's buffer, and protobuf parses the other fields.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jcaffe._utils import aligned_memory
from jcaffe.schema.blobs import StoredBlob, unpack_blob
from jcaffe.schema.descriptors import get_standalone_class

MIN_LARGE_FIELD_BYTES = 2**18


class BlobParser:
    """Parses ``content`` as ``cls``, a message class that contains `PackedBlob` at any depth."""

    def __init__(self, cls: type, content: memoryview) -> None:
        self.message = get_standalone_class(cls)()
        # Keyed by the blob's id. The entry references the blob so that the id stays valid.
        self._buffers: dict[int, tuple[Any, memoryview]] = {}
        self._merge_fields(self.message, content)

    def unpack_blob(self, packed: Any) -> StoredBlob:
        """Return the arrays of ``packed``, one of the blobs in ``self.message``."""
        if id(packed) not in self._buffers:
            return unpack_blob(packed)
        _, buffer = self._buffers[id(packed)]
        return unpack_blob(
            packed,
            aligned_memory.copy_aligned(np.frombuffer(buffer, np.uint8), np.uint8).view("<f4"),
        )

    def _merge_fields(self, message: Any, content: memoryview) -> None:
        offset, buffers = 0, []
        for number, start, body_start, end in _find_large_fields(content):
            field = message.DESCRIPTOR.fields_by_number.get(number)
            if field is None or not (field.message_type or field.name == "data"):
                continue
            message.MergeFromString(content[offset:start])
            offset = end
            if field.message_type:
                child = getattr(message, field.name)
                self._merge_fields(
                    child.add() if hasattr(child, "add") else child, content[body_start:end]
                )
            else:
                buffers.append(content[body_start:end])
        message.MergeFromString(content[offset:])
        if len(buffers) == 1 and not (message.data or message.double_data):
            self._buffers[id(message)] = message, buffers[0]
        elif buffers:
            message.ParseFromString(content)


def _find_large_fields(content: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Yield the number and the start, body and end offsets of each large field.

    Stops at a malformed field or an unsupported wire type, and leaves the remainder to protobuf.
    """
    end = 0
    for _ in range(len(content) // 1024):  # Protobuf is faster for many small fields.
        start = end
        tag, body_start = _read_varint(content, start)
        if tag & 7 == 2:
            length, body_start = _read_varint(content, body_start)
        elif tag & 7 in (0, 5):
            length = 4 if tag & 7 else _read_varint(content, body_start)[1] - body_start
        else:
            return
        end = body_start + length
        if not start < end <= len(content):
            return
        if length >= MIN_LARGE_FIELD_BYTES:
            yield tag >> 3, start, body_start, end


def _read_varint(content: memoryview, start: int) -> tuple[int, int]:
    """Return the varint at ``start`` and its end offset, which is out of range if malformed."""
    value = 0
    for count, byte in enumerate(content[start : start + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    return 0, len(content) + 1
