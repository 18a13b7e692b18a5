import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from jcaffe.errors import FormatError
from jcaffe.formats import decode_datum, encode_datum


@given(hnp.arrays(st.sampled_from(["u1", "f4"]), hnp.array_shapes(min_dims=3, max_dims=3)))
def test_array_round_trips(array):
    decoded, label = decode_datum(encode_datum(array, -3))
    np.testing.assert_array_equal(decoded, array, strict=True)
    assert label == -3


def test_wire_format():
    record = bytes.fromhex("0801 1001 1802 22020506 2807 3800")
    assert encode_datum(np.uint8([[[5, 6]]]), 7) == record
    assert decode_datum(bytes.fromhex("2203") + b"PNG" + bytes.fromhex("2807 3801")) == (b"PNG", 7)
    assert decode_datum(encode_datum(b"PNG", 7)) == (b"PNG", 7)


@pytest.mark.parametrize("record", ["", "2205", "0801 1001 1803 22020506"])
def test_corrupt_record_is_rejected(record):
    with pytest.raises(FormatError, match="the record"):
        decode_datum(bytes.fromhex(record))


IMAGE = "0801 1001 1802 22020506"


@pytest.mark.parametrize(
    "fields, message",
    [
        ("2803 2801 2804", '3 values for "label"'),
        ("2803 2803", '2 values for "label"'),
        ("2a03030104", '3 values for "label"'),
        ("2d0000c03f", 'field 5 does not have the type of "label"'),
        ("2d0000c03f 2d00000040", 'field 5 does not have the type of "label"'),
        ("350000c03f 3500000040", 'no "label", but 2 values in "float_data"'),
        ("450000c03f", 'no "label", but a value in field 8'),
        ("2803 4003 4001", "2 values in field 8"),
    ],
    ids=["repeated", "equal", "packed", "float", "floats", "float_data", "moved", "added"],
)
def test_unsupported_labels_raise_only_with_read_label(fields, message):
    record = bytes.fromhex(IMAGE + fields)
    with pytest.raises(FormatError, match=message):
        decode_datum(record)
    assert decode_datum(record, read_label=False)[0].tolist() == [[[5, 6]]]


@pytest.mark.parametrize("fields", ["2807 4005", "2807 4a03616263", "2a0107", "2807 350000c03f"])
def test_single_label_is_read_with_extra_fields(fields):
    content, label = decode_datum(bytes.fromhex(IMAGE + fields))
    assert (content.tolist(), label) == ([[[5, 6]]], 7)


@pytest.mark.parametrize(
    "record, message",
    [
        (IMAGE + "22020708", '2 values for "data"'),
        (IMAGE + "1802", '2 values for "width"'),
        ("0a0a" + IMAGE + "1000", "fork of Caffe"),
        ("0801 1001 1801 2002 2a020506 3007", "fork of Caffe"),
    ],
    ids=["two images", "two widths", "AnnotatedDatum", "VolumeDatum"],
)
def test_record_with_fork_structure_is_rejected(record, message):
    with pytest.raises(FormatError, match=message):
        decode_datum(bytes.fromhex(record), read_label=False)
