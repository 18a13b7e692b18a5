"""Pickles values that contain layers and config blocks, for another process to use.

Functions and classes that can be imported are stored by name, and all others by value.
"""

import dataclasses
import io
import pickle
import sys
import types
import weakref
from typing import Any

import cloudpickle

from jcaffe._utils.fingerprint import is_library_export
from jcaffe.registry.contract import Layer
from jcaffe.schema.declare import Block, add_block, list_registered_blocks

_UNPICKLED_BLOCKS = weakref.WeakSet[type]()


def serialize_value(value: Any) -> bytes:
    """Pickle ``value``, followed by the registrations of the users' blocks that it refers to."""
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(value)
    pickler.dump(list(pickler.blocks))
    return stream.getvalue()


def deserialize_value(content: bytes) -> Any:
    """Invert `serialize_value`. Blocks are registered, unless this process declares its own."""
    unpickler = pickle.Unpickler(io.BytesIO(content))
    value, blocks = unpickler.load(), unpickler.load()
    declared_names = {
        block.name
        for block in list_registered_blocks()
        if _is_user_block(block.cls) and block.cls not in _UNPICKLED_BLOCKS
    }
    for block in blocks:
        if block.name not in declared_names:
            _UNPICKLED_BLOCKS.add(block.cls)
            add_block(block)
    return value


def _is_user_block(cls: type) -> bool:
    return "_block_name" in vars(cls) and not cls.__module__.startswith("jcaffe.layers.")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.blocks: list[Block] = []
        self._numbers = {block.name: block.number for block in list_registered_blocks()}

    def reducer_override(self, value: Any) -> Any:
        if value is dataclasses.MISSING:  # A required field's default, which is compared by `is`.
            return getattr, (dataclasses, "MISSING")
        if isinstance(value, type) and _is_user_block(value):
            name = vars(value)["_block_name"]
            self.blocks.append(Block(name, self._numbers.get(name), value))
        if isinstance(value, types.FunctionType) and _is_decorated_forward(value):
            return _get_forward, (sys.modules[value.__module__], value.__qualname__)
        if callable(value) and is_library_export(value):
            return value.__name__  # JAX would pickle a function such as `jnp.sin` by value.
        return super().reducer_override(value)


def _is_decorated_forward(function: types.FunctionType) -> bool:
    """Whether the function's name, in an importable module, is bound to its `Layer`."""
    layer = getattr(sys.modules.get(function.__module__), function.__qualname__, None)
    is_forward = isinstance(layer, Layer) and layer.forward is function
    return is_forward and function.__module__ != "__main__"


def _get_forward(module: types.ModuleType, name: str) -> Any:
    return getattr(module, name).forward
