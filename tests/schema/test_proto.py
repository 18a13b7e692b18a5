import csv

import numpy as np
from google.protobuf import descriptor_pb2

from jcaffe.schema import get_file_descriptor
from jcaffe.schema.descriptors import FIRST_GENERATED_NUMBER

Field = descriptor_pb2.FieldDescriptorProto


def list_declared_fields():
    """Return ``{(message, field): (number, label, type, default)}`` for the numbered fields."""
    file = descriptor_pb2.FileDescriptorProto.FromString(get_file_descriptor().serialized_pb)
    enums = {enum.name: enum for enum in file.enum_type}
    enums |= {f"{m.name}.{enum.name}": enum for m in file.message_type for enum in m.enum_type}
    rows = {
        (name, value.name): (value.number, "enum", "", "")
        for name, enum in enums.items()
        for value in enum.value
    }
    for message in file.message_type:
        for field in message.field:
            label = Field.Label.Name(field.label)[6:].lower() + " packed" * field.options.packed
            field_type = (
                field.type_name.removeprefix(".caffe.") or Field.Type.Name(field.type)[5:].lower()
            )
            if field.number < FIRST_GENERATED_NUMBER:
                rows[message.name, field.name] = (
                    field.number,
                    label,
                    field_type,
                    field.default_value,
                )
    return rows


def test_stock_schema_matches_caffe(shared):
    with open(shared / "caffe/schema.tsv") as file:
        _, *table = csv.reader(file, delimiter="\t")
    stock = {(message, name): (int(number), *rest) for message, name, number, *rest in table}
    enum_defaults = {row[0]: row[1] for row in reversed(table) if row[3] == "enum"}

    def normalize_field(number, label, field_type, default):
        if field_type in enum_defaults:
            return number, label, field_type, default or enum_defaults[field_type]
        if field_type in ("string", "bool"):
            return number, label, field_type, "" if default == "false" else default
        return number, label, field_type, float(np.float32(default or 0))

    messages = {message for message, _ in stock}
    actual = {
        key: normalize_field(*row)
        for key, row in list_declared_fields().items()
        if key[0] in messages
    }
    assert actual == {key: normalize_field(*row) for key, row in stock.items()}
