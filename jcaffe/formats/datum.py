"""Encodes and decodes Datum, the record of one example in an LMDB or LevelDB."""

import collections
import math
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from jcaffe.errors import FormatError
from jcaffe.schema import stored
from jcaffe.schema.declare import field, get_fields, message
from jcaffe.schema.descriptors import get_standalone_class

_FIELD_NAMES = {spec.number: spec.name for spec in get_fields(stored.Datum).values()}
_FORK_ADVICE = "It was probably written by a fork of Caffe, and needs a custom data layer"


@message
class RepeatedDatum:
    """Datum with every field repeated. Protobuf keeps only the last value of a singular field."""

    channels: tuple[int, ...] = field((), number=1)
    height: tuple[int, ...] = field((), number=2)
    width: tuple[int, ...] = field((), number=3)
    data: tuple[bytes, ...] = field((), number=4)
    label: tuple[int, ...] = field((), number=5)
    float_data: tuple[float, ...] = field((), number=6)
    encoded: tuple[bool, ...] = field((), number=7)


def decode_datum(
    record: bytes | memoryview, *, read_label: bool = True
) -> tuple[np.ndarray | bytes, int]:
    """Decode a serialised Datum.

    Args:
        record: The serialised record.
        read_label: If False, the label is not validated and is returned as 0.

    Returns:
        The content and the label. The content is a (C, H, W) array, either read-only uint8 or
        float32, or the bytes of an image file if the record is encoded.

    Raises:
        FormatError: If the record is corrupt or has several images, or if it has several labels and
            ``read_label`` is True.
    """
    try:
        datum = get_standalone_class(RepeatedDatum).FromString(record)
    except DecodeError as error:
        raise FormatError(f"the record's {len(record):,} bytes are not a Datum") from error
    shape = tuple(_get_single_value(datum, name, 0) for name in ("channels", "height", "width"))
    content = data = _get_single_value(datum, "data", b"")
    if not _get_single_value(datum, "encoded", False):
        values = np.frombuffer(data, np.uint8) if data else np.array(datum.float_data, np.float32)
        if min(shape) < 1 or values.size != math.prod(shape):
            _check_field_types(datum)
            raise FormatError(f"the record has the shape {shape} but {values.size:,} values")
        content = values.reshape(shape)
    return content, _get_label(datum, has_bytes=bool(data)) if read_label else 0


def _get_single_value(datum: Any, name: str, default: Any) -> Any:
    values = getattr(datum, name)
    if len(values) > 1:
        # SSD's AnnotatedDatum has a nested Datum as field 1, which parses as packed integers.
        raise FormatError(
            f'the record has {len(values):,} values for "{name}", but a Datum has one. '
            + _FORK_ADVICE
        )
    return values[0] if values else default


def _list_unknown_field_numbers(datum: Any) -> list[int]:
    fields = UnknownFieldSet(datum)
    return [fields[index].field_number for index in range(len(fields))]


def _check_field_types(datum: Any) -> None:
    """Reject a field with the wrong wire type, such as a float label, which protobuf skips."""
    for number in _list_unknown_field_numbers(datum):
        if name := _FIELD_NAMES.get(number):
            raise FormatError(
                f'the record\'s field {number} does not have the type of "{name}" '
                f"in a Datum. {_FORK_ADVICE}"
            )


def _get_label(datum: Any, has_bytes: bool) -> int:
    """Return the label, or raise if a fork appears to have stored labels in another field."""
    if numbers := _list_unknown_field_numbers(datum):
        _check_field_types(datum)
        number, count = collections.Counter(numbers).most_common()[0]
        if count > 1 or not datum.label:
            description = f"{count:,} values" if count > 1 else 'no "label", but a value'
            raise FormatError(
                f"the record has {description} in field {number}, which a Datum lacks. "
                + _FORK_ADVICE
            )
    if has_bytes and datum.float_data and not datum.label:
        raise FormatError(
            f'the record has no "label", but {len(datum.float_data):,} values in "float_data" '
            f'in addition to the image in "data". {_FORK_ADVICE}'
        )
    return _get_single_value(datum, "label", 0)


def encode_datum(content: np.ndarray | bytes, label: int | None = None) -> bytes:
    """Serialise an example as a Datum.

    Args:
        content: A (C, H, W) array, or the bytes of an image file. uint8 is stored as bytes and any
            other dtype as float32.
        label: The class index, or None to leave the field unset.

    Returns:
        The serialised record.

    Raises:
        FormatError: If ``content`` is an array that is not 3-D.
    """
    if isinstance(content, bytes):
        return get_standalone_class(stored.Datum)(
            data=content, label=label, encoded=True
        ).SerializeToString()
    if content.ndim != 3:
        raise FormatError(f"content must have shape (C, H, W), got {content.shape}")
    channels, height, width = content.shape
    datum = get_standalone_class(stored.Datum)(
        channels=channels, height=height, width=width, label=label
    )
    if content.dtype == np.uint8:
        datum.data, datum.encoded = content.tobytes(), False
    else:
        datum.float_data.extend(content.astype(np.float32).ravel().tolist())
    return datum.SerializeToString()
