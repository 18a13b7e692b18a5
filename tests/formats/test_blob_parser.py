"""`BlobParser` bypasses protobuf for large arrays, and must return the same results."""

import random

import numpy as np
import pytest

from jcaffe.errors import FormatError
from jcaffe.formats import StoredBlob, StoredLayer, blob_parser, read_weights, write_weights
from jcaffe.schema import LayerParameter
from jcaffe.schema.blobs import encode_blob

LARGE_ARRAY = np.arange(blob_parser.MIN_LARGE_FIELD_BYTES // 4 + 3, dtype="f4")


def encode_field(number, body):
    header = b""
    for value in (number << 3 | 2, len(body)):
        while value > 127:
            header, value = header + bytes([value & 127 | 128]), value >> 7
        header += bytes([value])
    return header + body


def read_or_get_error(content):
    try:
        layers = read_weights(content)
    except FormatError as error:
        return str(error)
    return [(layer.name, [b.data.tobytes() for b in layer.blobs]) for layer in layers]


def test_arrays_from_mapped_file_survive_its_truncation(tmp_path):
    blobs = [
        StoredBlob(a, diff=-a)
        for a in (np.tile(LARGE_ARRAY, (33, 1)), LARGE_ARRAY[:2], LARGE_ARRAY + 1)
    ]
    definition = LayerParameter(loss_weight=(1.0,), phase="TEST")
    write_weights(
        tmp_path / "w", [StoredLayer("a", blobs, definition), StoredLayer("b", blobs[1:])]
    )
    a, b = read_weights(tmp_path / "w")
    (tmp_path / "w").write_bytes(b"")
    for read, written in zip(a.blobs + b.blobs, blobs + blobs[1:], strict=True):
        np.testing.assert_array_equal([read.data, read.diff], [written.data, written.diff])
    assert a.blobs[0].data.ctypes.data % 64 == 0


@pytest.mark.parametrize("split_index", [0, 1, len(LARGE_ARRAY), 2 * len(LARGE_ARRAY) - 1])
def test_legacy_layers_with_data_split_across_fields(split_index):
    values = np.concatenate([LARGE_ARRAY, -LARGE_ARRAY])
    shape = encode_blob(StoredBlob(values))[-7:]
    blob = b"".join(
        encode_field(5, part.tobytes()) for part in np.split(values, [split_index]) if part.size
    )
    v0 = encode_field(2, encode_field(1, encode_field(1, b"v0") + encode_field(50, shape + blob)))
    v1 = encode_field(2, encode_field(6, blob + shape) + encode_field(4, b"v1"))
    assert read_or_get_error(v0 + v1) == [(name, [values.tobytes()]) for name in ("v0", "v1")]


def test_corrupt_file_matches_plain_protobuf_parse(monkeypatch):
    content = encode_field(
        100, encode_field(1, b"a") + encode_field(7, encode_blob(StoredBlob(LARGE_ARRAY)))
    )
    rng, mutants = random.Random(0), []
    for _ in range(100):
        offset = rng.choice([*range(20), *range(len(content) - 10, len(content))])
        mutants.append(content[:offset] + rng.randbytes(rng.randrange(3)) + content[offset + 1 :])
    results = [read_or_get_error(mutant) for mutant in mutants]
    monkeypatch.setattr(blob_parser, "MIN_LARGE_FIELD_BYTES", len(content) + 2)
    assert results == [read_or_get_error(mutant) for mutant in mutants]
