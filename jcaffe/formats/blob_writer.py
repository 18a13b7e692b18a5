"""Serializes messages of blobs as lists of buffers, which refer to float32 arrays without a copy.

Protobuf would copy an array into a message and out of it, at each level of nesting.
"""

from collections.abc import Sequence

import numpy as np

from jcaffe.schema.blobs import PackedBlob, StoredBlob, encode_blob
from jcaffe.schema.descriptors import get_standalone_class

Buffers = list[bytes | memoryview]


def encode_field(number: int, body: Sequence[bytes | memoryview]) -> Buffers:
    """Return the length-delimited field ``number``, whose content is the buffers of ``body``."""
    return [_encode_varint(number << 3 | 2) + _encode_varint(sum(map(len, body))), *body]


def encode_blob_field(number: int, blob: StoredBlob) -> Buffers:
    """Return the field ``number``, whose content equals ``encode_blob(blob)``."""
    data = np.asarray(blob.data)
    if blob.legacy or data.dtype != np.float32 or data.size <= 1:
        return encode_field(number, [encode_blob(blob)])
    packed, body = get_standalone_class(PackedBlob)(), Buffers()
    for name, values in (("data", data), ("diff", blob.diff)):
        if values is not None:
            content = np.ascontiguousarray(values, "<f4").ravel().view(np.uint8).data
            body += encode_field(packed.DESCRIPTOR.fields_by_name[name].number, [content])
    packed.shape.dim.extend(data.shape)
    return encode_field(number, [*body, packed.SerializeToString()])


def _encode_varint(value: int) -> bytes:
    groups = [value >> shift & 127 for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([group | 128 for group in groups[:-1]] + groups[-1:])
