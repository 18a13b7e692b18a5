"""Blobs are serialized to the bytes that protobuf produces, without a copy of their arrays."""

import tracemalloc

import numpy as np
import pytest

from jcaffe import formats
from jcaffe.formats.blob_writer import encode_blob_field
from jcaffe.schema import get_message_class
from jcaffe.schema.blobs import StoredBlob, encode_blob

VALUES = np.random.default_rng(0).standard_normal((70, 3, 40), np.float32)


@pytest.mark.parametrize(
    "blob",
    [
        StoredBlob(VALUES),
        StoredBlob(VALUES.T, diff=np.float64(VALUES.T) + 1),
        StoredBlob(VALUES[0, 0, :32]),
        StoredBlob(VALUES, legacy=True),
        StoredBlob(np.float64(VALUES)),
        StoredBlob(np.float32(3)),
    ],
)
def test_a_blob_field_equals_protobufs(blob):
    expected = get_message_class("LayerParameter")()
    expected.blobs.add().MergeFromString(encode_blob(blob))
    assert b"".join(encode_blob_field(7, blob)) == expected.SerializeToString()


def test_writing_weights_copies_no_array(tmp_path):
    path, values = tmp_path / "net.caffemodel", np.arange(2**21, dtype=np.float32)
    layers = [formats.StoredLayer("fc", [StoredBlob(values)])]
    formats.write_weights(path, layers)  # Creates the message classes.
    tracemalloc.start()
    try:
        formats.write_weights(path, layers)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < values.nbytes / 4
    np.testing.assert_array_equal(formats.read_weights(path)[0].blobs[0].data, values)
