"""Caffe's protobuf messages, under the names that ``protoc`` generates.

Names are resolved on each access, so the messages include every block registered so far.
"""

from typing import Any

from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from jcaffe.schema import get_file_descriptor, get_message_class

TRAIN, TEST = 0, 1


def __getattr__(name: str) -> Any:
    descriptor = get_file_descriptor()
    if name in descriptor.message_types_by_name:
        return get_message_class(name)
    if name in descriptor.enum_types_by_name:
        return EnumTypeWrapper(descriptor.enum_types_by_name[name])
    if name == "DESCRIPTOR":
        return descriptor
    if name == "__all__":
        return [*descriptor.message_types_by_name, *descriptor.enum_types_by_name, "TRAIN", "TEST"]
    raise AttributeError(f"module 'caffe_pb2' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__getattr__("__all__"), "DESCRIPTOR"})
