"""Builds ``caffe.proto`` with the currently registered blocks."""

import functools
from typing import Any

from jcaffe.schema import legacy, messages, stored
from jcaffe.schema.declare import Block, Field, get_fields, list_registered_blocks
from jcaffe.schema.descriptors import ProtoFile


def get_schema() -> ProtoFile:
    """Return the current schema. It is rebuilt after a block is registered."""
    return build_schema(list_registered_blocks())


def get_message_class(name: str) -> Any:
    """Look up a protobuf class in the current schema.

    Args:
        name: The message's name, such as ``"NetParameter"``.

    Returns:
        The class. Registering a block creates new classes.
    """
    return get_schema().classes[name]


def get_file_descriptor() -> Any:
    """Return the descriptor of the current schema.

    Returns:
        The protobuf ``FileDescriptor`` of the package ``caffe``.
    """
    return get_schema().descriptor


@functools.lru_cache(maxsize=1)
def build_schema(blocks: tuple[Block, ...]) -> ProtoFile:
    """Build Caffe's messages, with ``blocks`` as fields of a layer's definition."""
    v0, v1 = legacy.V0_BLOCK_NUMBERS, legacy.V1_BLOCK_NUMBERS
    extra: dict[type, list[Field]] = {
        messages.LayerParameter: [Field(b.name, b.cls, b.number) for b in blocks],
        legacy.V1LayerParameter: [Field(b.name, b.cls, v1.get(b.name)) for b in blocks],
        legacy.V0LayerParameter: [Field(b.name, b.cls, v0[b.name]) for b in blocks if b.name in v0],
        messages.NetParameter: list(get_fields(legacy.LegacyNetFields).values()),
        messages.SolverParameter: list(get_fields(legacy.LegacySolverFields).values()),
    }
    # Caffe's messages come first, so that they keep their names if a user's class collides.
    roots = (stored.BlobProtoVector, stored.Datum, stored.SolverState, messages.FillerParameter)
    return ProtoFile("caffe", (*roots, messages.SolverParameter), extra)
