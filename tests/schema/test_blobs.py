import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from jcaffe.schema import get_message_class
from jcaffe.schema.blobs import StoredBlob, blob_to_array, decode_blob, encode_blob
from jcaffe.schema.limits import check_shape


def serialize_blob(**fields):
    return get_message_class("BlobProto")(**fields).SerializeToString()


@given(hnp.arrays(st.sampled_from(["f4", "f8"]), hnp.array_shapes(min_dims=0, min_side=0)))
def test_array_round_trips(array):
    decoded = blob_to_array(
        get_message_class("BlobProto").FromString(encode_blob(StoredBlob(array)))
    )
    np.testing.assert_array_equal(decoded, array, strict=array.size > 0)  # Empty: no stored dtype.
    assert decoded.flags.writeable


def test_encoding_matches_protobuf():
    blob = StoredBlob(np.float32([[1, 2]]), diff=np.float32([[3, 4]]))
    assert encode_blob(blob) == serialize_blob(shape={"dim": [1, 2]}, data=[1, 2], diff=[3, 4])
    assert encode_blob(StoredBlob(np.float32(5))) == serialize_blob(data=[5])


def test_legacy_dimensions_override_shape_and_are_left_padded():
    blob = decode_blob(
        serialize_blob(num=1, channels=1, height=2, width=3, shape={}, data=range(6))
    )
    assert [
        blob.matches_shape(s) for s in [(2, 3), (1, 1, 2, 3), (6,), (2, 3, 1, 1), (1, 1, 1, 2, 3)]
    ] == [
        *[True] * 2,
        *[False] * 3,
    ]
    assert not StoredBlob(blob.data).matches_shape((2, 3))


def test_double_data_overrides_data():
    assert decode_blob(serialize_blob(data=[1], double_data=[0.1])).data == np.float64(0.1)


@pytest.mark.parametrize(("code", "dtype"), [(0, "<f8"), (1, "<f4"), (2, "<f2")])
def test_nvcaffe_raw_data(code, dtype):
    raw = np.array([0.5, -3], dtype).tobytes()
    blob = decode_blob(
        serialize_blob(shape={"dim": [2]}) + bytes([0x50, code, 0x62, len(raw)]) + raw
    )
    assert blob.data.tolist() == [0.5, -3]
    assert blob.data.itemsize >= 4


def test_unpacked_repeated_values_are_read():
    values = b"".join(b"\x2d" + struct.pack("<f", value) for value in (1, 2))
    assert decode_blob(serialize_blob(shape={"dim": [2]}) + values).data.tolist() == [1, 2]


def test_c3d_blob_has_five_axes():
    sizes = bytes([0x08, 1, 0x10, 2, 0x18, 1, 0x20, 1, 0x28, 3])
    blob = decode_blob(sizes + serialize_blob(diff=range(6)))
    np.testing.assert_array_equal(blob.data, np.arange(6).reshape(1, 2, 1, 1, 3))


def test_size_mismatch_error_has_both_counts():
    with pytest.raises(ValueError, match=r"\(2, 3\) has 1 values, expected 6"):
        decode_blob(serialize_blob(shape={"dim": [2, 3]}, data=[1]))


@pytest.mark.parametrize("shape", [(2**31,), (2**40, 2**40), (0, 2**62), (-1, -1), (1,) * 33])
def test_invalid_shape_is_rejected(shape):
    with pytest.raises(ValueError, match=r"limit|negative"):
        check_shape(shape)
    with pytest.raises(ValueError, match=r"limit|negative"):
        decode_blob(serialize_blob(shape={"dim": shape}))
