"""Digests of functions and their data, which are equal across processes only if the code is.

A function of jcaffe is identified by its name and its closure, because the source files have a
digest of their own. Any other function may read anything, so it has no digest.
"""

import dataclasses
import enum
import functools
import hashlib
import types
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

from jcaffe._utils.module_state import (
    SCALAR_TYPES,
    UnknownContentError,
    describe_modules,
    get_package,
)
from jcaffe._utils.source_files import get_source_digest
from jcaffe.errors import SourceLocation


def compute_program_digest(value: Any) -> str:
    """Compute a digest of ``value`` and of the code that it refers to.

    An instance of a class of jcaffe must be a named tuple, a dataclass or an enum, or have a method
    ``get_traced_content`` that returns everything that its behavior depends on.

    Args:
        value: A function, or any nested data.

    Returns:
        64 hexadecimal digits.

    Raises:
        UnknownContentError: If ``value`` refers to code outside jcaffe or to an opaque object, or
            if jcaffe has been patched with such code, or edited since its import.
    """
    if (source_digest := get_source_digest()) is None:
        raise UnknownContentError("jcaffe's source files have changed since its import")
    encoder = _Encoder()
    return _hash_text(source_digest + encoder.encode(value) + describe_modules(encoder.modules))


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


class _Encoder:
    """Encodes values as text, and collects the names of the modules that define them."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        # Each value is kept, so that its id is not reused. Its text is None during its encoding.
        self._encoded: dict[int, tuple[Any, str | None]] = {}

    def encode(self, value: Any) -> str:
        if type(value) in SCALAR_TYPES:
            return repr(value)
        if id(value) not in self._encoded:
            self._encoded[id(value)] = value, None
            text = self._encode_object(value)
            self._encoded[id(value)] = value, text if len(text) < 256 else _hash_text(text)
        if (encoded := self._encoded[id(value)][1]) is None:
            raise UnknownContentError(f"a {type(value).__name__} refers to itself")
        return encoded

    def _encode_items(self, label: str, items: Any) -> str:
        return f"{label}({','.join(map(self.encode, items))})"

    def _encode_name(self, module_name: str, name: str) -> str:
        if get_package(module_name) != "jcaffe":
            raise UnknownContentError(f"{module_name}.{name} is not part of jcaffe")
        self.modules.add(module_name)
        return f"{module_name}.{name}"

    def _encode_object(self, value: Any) -> str:
        cls = type(value)
        if cls in (tuple, list):
            return self._encode_items(cls.__name__, value)
        if cls is dict:
            return self._encode_items("dict", value.items())
        if cls in (set, frozenset):
            return f"set({','.join(sorted(map(self.encode, value)))})"
        if cls is types.FunctionType:
            # `functools.wraps` overwrites `__module__` and `__qualname__`, but not these.
            code, cells = value.__code__, value.__closure__ or ()
            name = self._encode_name(value.__globals__.get("__name__", ""), code.co_qualname)
            closure = [cell.cell_contents for cell in cells]
            parts = code.co_firstlineno, code.co_code, value.__defaults__, value.__kwdefaults__
            return self._encode_items(name, (*parts, closure))
        if cls is types.MethodType:
            return self._encode_items("method", (value.__func__, value.__self__))
        if cls is functools.partial:
            return self._encode_items("partial", (value.func, value.args, value.keywords))
        if cls is SourceLocation:  # It appears only in error messages.
            return "location"
        if isinstance(value, np.dtype | np.generic | PurePath | jax.ShapeDtypeStruct):
            return f"{value!r}{value.tobytes().hex() if isinstance(value, np.generic) else ''}"
        if cls is np.ndarray and not value.dtype.hasobject:
            return (
                f"array({value.dtype},{value.shape},{hashlib.sha256(value.tobytes()).digest()!r})"
            )
        if cls is jax.tree_util.PyTreeDef:  # A custom node has code and static data.
            return self._encode_items("tree", (value.node_data(), *value.children()))
        if isinstance(value, type):
            # optax's named tuples hold states, or functions that may be jcaffe's.
            is_optax = get_package(value.__module__) == "optax" and issubclass(value, tuple)
            if is_optax or value in (type(None), tuple, list, dict):
                return value.__qualname__
            return self._encode_name(value.__module__, value.__qualname__)
        return self._encode_instance(value)

    def _encode_instance(self, value: Any) -> str:
        name = self.encode(type(value))
        if hasattr(value, "get_traced_content"):
            return self._encode_items(name, [value.get_traced_content()])
        if isinstance(value, enum.Enum):
            return f"{name}.{value.name}"
        if isinstance(value, tuple):
            return self._encode_items(name, value)
        if dataclasses.is_dataclass(value):
            fields = dataclasses.fields(value)
            return self._encode_items(name, [getattr(value, field.name) for field in fields])
        raise UnknownContentError(f"the content of a {name} is unknown")
