"""Converts between protobuf messages and dataclasses."""

import dataclasses
from typing import Any

import numpy as np

from jcaffe.schema.blobs import StoredBlob, blob_to_array, encode_blob
from jcaffe.schema.declare import (
    FIRST_GENERATED_NUMBER,
    Field,
    get_block_name,
    get_fields,
    list_registered_blocks,
)
from jcaffe.schema.messages import LayerParameter, instantiate_message
from jcaffe.schema.proto import get_schema


def from_proto(message: Any) -> Any:
    """Convert a protobuf message in the current format to a dataclass.

    `jcaffe.formats.net_from_proto` and `jcaffe.formats.solver_from_proto` also accept the legacy
    formats.

    Args:
        message: An instance of a class that `get_message_class` returns.

    Returns:
        An instance of the dataclass with the message's name.

    Raises:
        ValueError: If a legacy field is set, or a required field is missing.
    """
    name = message.DESCRIPTOR.name
    return _read_message(get_schema().dataclasses_by_name[name], message, name)


def to_proto(value: Any, *, numbered_only: bool = False) -> Any:
    """Convert a dataclass to a protobuf message.

    Args:
        value: A net, a solver, a layer or a block.
        numbered_only: Whether to omit blocks and fields that have no number in ``caffe.proto``.

    Returns:
        The message. Fields that have their default value are left unset.
    """
    proto, cls = get_schema(), type(value)
    message = proto.classes[proto.names.get(cls, cls.__name__)]()
    _write_fields(value, message, numbered_only)
    return message


def _read_message(cls: type, message: Any, name: str) -> Any:
    specs, values, undeclared = get_fields(cls), {}, {}
    for descriptor, value in message.ListFields():
        spec = specs.get(descriptor.name)
        if spec is None:
            undeclared[descriptor.name] = value
        elif spec.repeated:
            values[spec.name] = tuple(_read_value(spec, item) for item in value)
        else:
            values[spec.name] = _read_value(spec, value)
    if undeclared and cls is LayerParameter:
        try:
            values["blocks"] = _read_blocks(undeclared)
        except ValueError as error:
            return dataclasses.replace(
                instantiate_message(cls, values, name), parse_error=str(error)
            )
    elif undeclared:
        raise ValueError(f"{name} has no field {', '.join(undeclared)} in the current format")
    return instantiate_message(cls, values, name)


def _read_blocks(messages: dict[str, Any]) -> tuple[Any, ...]:
    classes = {block.name: block.cls for block in list_registered_blocks()}
    return tuple(_read_message(classes[name], message, name) for name, message in messages.items())


def _read_value(spec: Field, value: Any) -> Any:
    if spec.kind == "float":  # The shortest decimal that rounds to this float32, such as 0.1.
        return float(np.format_float_scientific(np.float32(value)))
    if spec.kind == "enum":
        return spec.values[spec.enum.numbers.index(value)]
    if spec.kind == "string" and isinstance(value, bytes):
        raise ValueError(f"{spec.name} is not UTF-8 text")
    if spec.kind is np.ndarray:
        return blob_to_array(value)
    return value if isinstance(spec.kind, str) else _read_message(spec.kind, value, spec.name)


def _write_fields(value: Any, message: Any, numbered_only: bool) -> None:
    message.SetInParent()
    entries = [(spec, getattr(value, spec.name)) for spec in get_fields(type(value)).values()]
    if isinstance(value, LayerParameter):
        entries += [(Field(get_block_name(type(b)), type(b)), b) for b in value.blocks]
    for spec, item in entries:
        if numbered_only and (
            message.DESCRIPTOR.fields_by_name[spec.name].number >= FIRST_GENERATED_NUMBER
        ):
            continue
        if spec.repeated:
            _write_repeated(spec, item or (), getattr(message, spec.name), numbered_only)
        elif item is None or (spec.default is not dataclasses.MISSING and _is_default(spec, item)):
            continue
        elif isinstance(spec.kind, str):
            setattr(message, spec.name, _encode_scalar(spec, item))
        else:
            _write_message(item, getattr(message, spec.name), numbered_only)


def _is_default(spec: Field, item: Any) -> bool:
    return spec.kind is not np.ndarray and item == spec.default and spec.proto_default is None


def _write_repeated(spec: Field, items: Any, target: Any, numbered_only: bool) -> None:
    for item in items:
        if isinstance(spec.kind, str):
            target.append(_encode_scalar(spec, item))
        else:
            _write_message(item, target.add(), numbered_only)


def _write_message(item: Any, target: Any, numbered_only: bool) -> None:
    if dataclasses.is_dataclass(item):
        _write_fields(item, target, numbered_only)
    else:
        target.MergeFromString(encode_blob(StoredBlob(np.asarray(item))))


def _encode_scalar(spec: Field, item: Any) -> Any:
    return spec.enum.numbers[spec.values.index(item)] if spec.kind == "enum" else item
