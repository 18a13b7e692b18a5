"""Digests of Python values by content, including the code of functions and what it refers to."""

import dataclasses
import dis
import functools
import hashlib
import importlib.util
import inspect
import itertools
import secrets
import site
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import jax
import numpy as np

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_LOCATION_FIELDS = {("LayerParameter", "line"), ("NetParameter", "source")}
# The attribute that holds the function of each kind of wrapper that pickle cannot reduce.
_WRAPPER_ATTRIBUTES: dict[type, str] = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    functools.cached_property: "func",
    type(functools.cache(lambda: None)): "__wrapped__",
}
_JITTED_FUNCTION_TYPE = type(jax.jit(lambda: None))


def compute_fingerprint(value: Any) -> str:
    """Return a hexadecimal digest that is equal, in any process, only for equivalent values.

    A user's function is described by its code, defaults, attributes, closure, the globals that it
    reads and the users' modules that it imports. An installed library is described by names, so its
    version is not covered. The digest is random if ``value`` refers to an object whose content is
    inaccessible, such as an open file.
    """
    try:
        return _Hasher().compute_digest(value)
    except Exception:  # An object's `__reduce_ex__` may raise anything.
        return secrets.token_hex(32)


def is_library_module(name: str | None) -> bool:
    """Whether ``name`` is a module of jcaffe, the standard library or an installed package."""
    package = (name or "").partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None)
    if path is None:
        return package in sys.stdlib_module_names or package == "google"
    return package == "jcaffe" or (package != "__main__" and path.startswith(_list_library_roots()))


@functools.cache
def _list_library_roots() -> tuple[str, ...]:
    return sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()


class _Hasher:
    def __init__(self) -> None:
        # Each entry retains its value, so that no other object can reuse the id.
        self._digests: dict[int, tuple[str, Any]] = {}

    def compute_digest(self, value: Any) -> str:
        if type(value) in _SCALAR_TYPES:
            return repr(value)
        if id(value) not in self._digests:
            self._digests[id(value)] = f"cycle {getattr(value, '__qualname__', '')}", value
            text = " ".join(map(self.compute_digest, _list_parts(value)))
            self._digests[id(value)] = hashlib.sha256(text.encode()).hexdigest(), value
        return self._digests[id(value)][0]


def _list_parts(value: Any) -> tuple[Any, ...]:
    """The values that together determine ``value``."""
    cls = type(value)
    if cls in (tuple, list):
        return cls.__name__, *value
    if cls in (dict, types.MappingProxyType):
        return "dict", *itertools.chain.from_iterable(value.items())
    if cls in (set, frozenset):
        return "set", *sorted(_Hasher().compute_digest(item) for item in value)
    if isinstance(value, PurePath | np.dtype):
        return (repr(value),)
    if isinstance(value, types.ModuleType):
        is_library = is_library_module(value.__name__)
        return "module", value.__name__, None if is_library else _read_attributes(value)
    if isinstance(value, types.CodeType):
        counts = value.co_argcount, value.co_kwonlyargcount
        code = value.co_code, value.co_exceptiontable, value.co_consts
        return *code, value.co_names, value.co_varnames, *counts
    if isinstance(value, types.FunctionType):
        return _list_function_parts(value)
    if isinstance(value, type):
        return _list_class_parts(value)
    if isinstance(value, np.ndarray | jax.Array):
        return _list_array_parts(value)
    if callable(value) and is_library_export(value):
        return value.__module__, value.__name__
    if cls is _JITTED_FUNCTION_TYPE:  # An unpickled one has no `__wrapped__`.
        return "jit", value.__getstate__()["fun"], _read_attributes(value, "_")
    if cls in _WRAPPER_ATTRIBUTES:
        return cls.__name__, getattr(value, _WRAPPER_ATTRIBUTES[cls])
    if dataclasses.is_dataclass(value) and is_library_module(cls.__module__):
        return cls, {
            f.name: getattr(value, f.name)
            for f in dataclasses.fields(value)
            if (cls.__name__, f.name) not in _LOCATION_FIELDS
            and not _is_same_scalar(getattr(value, f.name), f.default)
        }
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):  # The name of a global.
        return getattr(value, "__module__", None), reduced
    return tuple(list(part) if isinstance(part, Iterator) else part for part in reduced)


def _is_same_scalar(value: Any, other: Any) -> bool:
    return type(value) in _SCALAR_TYPES and (value is other or repr(value) == repr(other))


def is_library_export(value: Any) -> bool:
    """Whether ``value`` can be imported from a library module under its own ``__name__``."""
    module, name = getattr(value, "__module__", None), str(getattr(value, "__name__", ""))
    return is_library_module(module) and getattr(sys.modules.get(module or ""), name, None) is value


def _list_array_parts(array: Any) -> tuple[Any, ...]:
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return str(array.dtype), jax.random.key_data(array)
    values = np.asarray(array)
    if values.dtype.hasobject:
        return values.shape, values.tolist()
    return values.shape, values.dtype, hashlib.sha256(values.ravel().view(np.uint8)).digest()


def _list_class_parts(cls: type) -> tuple[Any, ...]:
    if is_library_module(cls.__module__):
        return cls.__module__, cls.__qualname__
    attributes = {
        name: value
        for name, value in sorted(vars(cls).items())
        if not inspect.ismemberdescriptor(value)
        and (inspect.isfunction(value) or not name.startswith(("__", "_abc_")))
    }
    return cls.__name__, cls.__bases__, attributes


def _list_function_parts(function: types.FunctionType) -> tuple[Any, ...]:
    code = function.__code__
    # `functools.wraps` copies `__module__`, so the globals identify the code's own module.
    is_library = is_library_module(function.__globals__.get("__name__"))
    if is_library and is_library_export(function):
        return function.__module__, function.__name__, code
    variables = dict(
        zip(code.co_freevars, map(_read_cell, function.__closure__ or ()), strict=True)
    )
    if is_library:
        variables["__module__"] = function.__module__
    else:
        variables = _read_variables(code, {**function.__globals__, **variables})
        variables |= _read_imports(code, function.__globals__.get("__package__"))
    attributes = _read_attributes(function)
    return code, function.__defaults__, function.__kwdefaults__, variables, attributes


def _read_attributes(value: Any, excluded_prefix: str = "__") -> dict[str, Any]:
    items = sorted(vars(value).items())
    return {name: item for name, item in items if not name.startswith(excluded_prefix)}


def _read_imports(code: types.CodeType, package: str | None) -> dict[str, types.ModuleType]:
    """The users' modules that the import statements in ``code`` bind or read."""
    modules, instructions = {}, list(_iterate_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opname != "IMPORT_NAME":
            continue
        level, from_names = (operand.argval for operand in instructions[index - 2 : index])
        name = importlib.util.resolve_name("." * level + instruction.argval, package)
        if not is_library_module(name):
            # If the statement has not run yet, the KeyError makes the digest random.
            name = name if from_names else name.partition(".")[0]
            modules[f"import {name}"] = sys.modules[name]
    return modules


def _read_cell(cell: types.CellType) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


def _read_variables(code: types.CodeType, scope: Mapping[str, Any]) -> dict[str, Any]:
    """The values in ``scope`` that ``code`` reads, with the attributes of users' modules."""
    variables, instructions = {}, list(_iterate_instructions(code))
    for index, instruction in enumerate(instructions):
        name = instruction.argval
        if instruction.opname not in ("LOAD_GLOBAL", "LOAD_DEREF") or name not in scope:
            continue
        value = scope[name]
        following = itertools.islice(instructions, index + 1, None)
        for load in itertools.takewhile(_loads_attribute, following):
            if isinstance(value, types.ModuleType) and not is_library_module(value.__name__):
                name, value = f"{name}.{load.argval}", getattr(value, load.argval, None)
                continue
            if type(value) is list and load.argval == "append":  # A log cannot affect a result.
                name, value = f"{name}.append", None
            break
        variables[name] = value
    return variables


def _loads_attribute(instruction: dis.Instruction) -> bool:
    return instruction.opname in ("LOAD_ATTR", "LOAD_METHOD")


def _iterate_instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_instructions(constant)
