"""Generates protobuf classes from declared classes, through a proto2 descriptor."""

import functools
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import MISSING
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_encoding

from jcaffe.schema.declare import FIRST_GENERATED_NUMBER, Field, get_fields
from jcaffe.schema.stored import BlobProto

_FieldProto = descriptor_pb2.FieldDescriptorProto


class ProtoFile:
    """A ``.proto`` file of the classes ``roots`` and the messages that they contain.

    ``extra`` maps a class to fields that are added to those it declares.
    """

    def __init__(
        self, package: str, roots: Iterable[type], extra: Mapping[type, list[Field]] | None = None
    ) -> None:
        self._file = descriptor_pb2.FileDescriptorProto(
            name=f"{package}.proto", package=package, syntax="proto2"
        )
        self._extra = extra or {}
        self.names: dict[type, str] = {}
        for cls in roots:
            self._add_message(cls)
        pool = descriptor_pool.DescriptorPool()
        self.descriptor = pool.AddSerializedFile(self._file.SerializeToString())
        self.dataclasses_by_name = {name: cls for cls, name in self.names.items()}
        self.classes: dict[str, Any] = {
            name: message_factory.GetMessageClass(descriptor)
            for name, descriptor in self.descriptor.message_types_by_name.items()
        }

    def _add_message(self, cls: type) -> str:
        if cls not in self.names:
            name = re.sub(r"\W", "_", cls.__name__, flags=re.ASCII)
            while name in ("Phase", "TRAIN", "TEST", *self.names.values()):
                name += "_"
            self.names[cls] = name
            proto = self._file.message_type.add(name=name)
            specs = [*get_fields(cls).values(), *self._extra.get(cls, ())]
            generated_numbers, used_numbers = itertools.count(FIRST_GENERATED_NUMBER), {None}
            for spec in specs:
                # Forks reuse field numbers. The first field with a number keeps it.
                number = next(generated_numbers) if spec.number in used_numbers else spec.number
                used_numbers.add(spec.number)  # type: ignore[arg-type]
                proto.field.add(name=spec.name, number=number, json_name=spec.name)
            for spec, field in zip(specs, proto.field, strict=True):
                self._fill_field(proto, field, spec)
        return f".{self._file.package}.{self.names[cls]}"

    def _fill_field(self, proto: Any, field: Any, spec: Field) -> None:
        label = "repeated" if spec.repeated else spec.label or "optional"
        field.label = _FieldProto.Label.Value(f"LABEL_{label.upper()}")
        if spec.label == "packed":
            field.options.packed = True
        if not isinstance(spec.kind, str):
            field.type = _FieldProto.TYPE_MESSAGE
            field.type_name = self._add_message(BlobProto if spec.kind is np.ndarray else spec.kind)
            return
        field.type = _FieldProto.Type.Value(f"TYPE_{spec.kind.upper()}")
        if spec.kind == "enum":
            field.type_name = self._add_enum(proto, spec)
        default = spec.default if spec.proto_default is None else spec.proto_default
        if default and default is not MISSING and not spec.repeated:
            field.default_value = _format_default(spec.kind, default)

    def _add_enum(self, proto: Any, spec: Field) -> str:
        enum = descriptor_pb2.EnumDescriptorProto(name=spec.enum.name)
        for name, number in zip(spec.values, spec.enum.numbers, strict=True):
            enum.value.add(name=name, number=number)
        scope, path = self._file, f".{self._file.package}"
        if not spec.enum.top_level:
            scope, path = proto, f"{path}.{proto.name}"
            sibling_values = (value for other in proto.enum_type for value in other.value)
            used_names = {item.name for item in (*proto.field, *proto.enum_type, *sibling_values)}
            if enum not in proto.enum_type and (
                enum.name in spec.values or used_names & {enum.name, *spec.values}
            ):
                # Sibling enums share a scope for their values, so a collision needs a new scope.
                scope = proto.nested_type.add(name=f"{spec.name}_scope")
                path, enum.name = f"{path}.{scope.name}", f"{spec.name}_values"
        if enum not in scope.enum_type:
            scope.enum_type.append(enum)
        return f"{path}.{enum.name}"


@functools.cache
def get_standalone_class(cls: type) -> Any:
    """Return the protobuf class of a message without blocks, which can therefore be cached."""
    return ProtoFile("standalone", [cls]).classes[cls.__name__]


def _format_default(kind: str, value: Any) -> str:
    if kind == "bytes":
        return text_encoding.CEscape(value, False)
    return "true" if kind == "bool" else str(value)
