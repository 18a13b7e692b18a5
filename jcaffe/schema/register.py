"""``@config``, which adds a block to the schema that all nets share."""

import sys
import typing
from collections.abc import Callable
from typing import TypeVar

from jcaffe._utils import builtin_loader
from jcaffe.schema.declare import (
    Block,
    add_block,
    check_field_number,
    declare_class,
    list_registered_blocks,
)
from jcaffe.schema.proto import build_schema

T = TypeVar("T")


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
def config(name: str, number: int | None = None) -> Callable[[type[T]], type[T]]:
    """Declare a class as a frozen dataclass that prototxts can set as the block ``name``.

    A field is an ``int``, ``UInt``, ``Int64``, ``float``, ``bool``, ``str``, ``bytes``, a
    ``Literal`` of enum values or a `message` class. ``tuple[T, ...]`` is a repeated field, and
    ``T | None`` is None when unset. A field without a default is required.

    >>> from typing import Literal
    >>> @config("swirl_param")
    ... class SwirlParameter:
    ...     turns: int
    ...     direction: Literal["LEFT", "RIGHT"] = "LEFT"

    Args:
        name: The block's field name in a layer. Registering a name again replaces the block.
        number: Its field number in ``LayerParameter``. A block without one is omitted from
            binary weights files.

    Returns:
        The class decorator, which raises `TypeError` for an invalid type, default or number.
    """
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise TypeError(f'config takes the name of a block, as in @config("my_param"), not {name}')
    if name in _LAYER_FIELDS:
        raise ValueError(f'"{name}" is a field of every layer; name the block "{name}_param"')
    check_field_number(number, name)
    builtin_loader.load_builtin_layers()  # First, so that a user's block replaces a built-in one.

    def register_block(cls: type[T]) -> type[T]:
        block = Block(name, number, declare_class(cls, sys._getframe(1)))
        # Building the schema for each built-in block would slow start-up; the tests build it.
        if not cls.__module__.startswith("jcaffe.layers."):
            _check_schema(block)
        add_block(block)
        return cls

    return register_block


_LAYER_FIELDS = frozenset(
    {"name", "type", "bottom", "top", "phase", "loss_weight", "param", "blobs", "propagate_down"}
    | {"include", "exclude", "blob_share_mode", "blobs_lr", "weight_decay", "layer"}
)


def _check_schema(block: Block) -> None:
    """Raise `TypeError` if protobuf rejects the schema with ``block`` added to it."""
    blocks = {other.name: other for other in list_registered_blocks()} | {block.name: block}
    try:
        build_schema(tuple(blocks.values()))
    except (TypeError, ValueError) as error:
        raise TypeError(
            f'{block.cls.__name__} cannot be the block "{block.name}": {error}'
        ) from None
