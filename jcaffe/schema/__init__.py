"""Caffe's messages as frozen dataclasses, and the protobuf classes generated from them."""

from jcaffe.schema.convert import from_proto, to_proto
from jcaffe.schema.declare import Enum, Int64, UInt, field, get_block_name, message
from jcaffe.schema.messages import (
    BlobShape,
    Engine,
    FillerParameter,
    LayerParameter,
    NetParameter,
    NetState,
    NetStateRule,
    ParamSpec,
    Phase,
    SolverParameter,
)
from jcaffe.schema.proto import get_file_descriptor, get_message_class
from jcaffe.schema.register import config

__all__ = [
    "BlobShape",
    "Engine",
    "Enum",
    "FillerParameter",
    "Int64",
    "LayerParameter",
    "NetParameter",
    "NetState",
    "NetStateRule",
    "ParamSpec",
    "Phase",
    "SolverParameter",
    "UInt",
    "config",
    "field",
    "from_proto",
    "get_block_name",
    "get_file_descriptor",
    "get_message_class",
    "message",
    "to_proto",
]
