"""Describes the namespaces of jcaffe's modules, which a script may have patched."""

import functools
import operator
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes, range})

# The packages whose functions jcaffe's modules may import. Their versions identify them.
_LIBRARIES = {"jax", "jaxlib", "numpy", "optax", "google", "h5py", "tqdm"}
_LIBRARIES |= sys.stdlib_module_names - {"unittest"}  # A mock can return anything.
_CONSTANT_NAME = re.compile(r"_?[A-Z][A-Z0-9_]*")
_DESCRIPTOR_ATTRIBUTES: dict[type, str] = {
    classmethod: "__func__",
    property: "fget",
    functools.cached_property: "func",
}


class UnknownContentError(Exception):
    """A value's behavior cannot be derived from its content."""


def get_package(module_name: str) -> str:
    """Return the top-level package of a module."""
    return module_name.partition(".")[0]


def describe_modules(names: Iterable[str]) -> str:
    """Describe the functions and constants of these modules and of those that they import.

    Raises:
        UnknownContentError: If one of them refers to code outside jcaffe and its libraries.
    """
    texts, pending = dict[str, str](), set(names)
    while pending:
        name = pending.pop()
        state = _states.get(name)
        if state is None or not state.is_current():
            state = _states[name] = _ModuleState(name)
        texts[name] = state.text
        pending.update(other for other in state.imports if other not in texts)
    return repr(sorted(texts.items()))


class _ModuleState:
    """A module's description, which is valid until a name in it or in its classes is rebound."""

    def __init__(self, module_name: str) -> None:
        self.imports: set[str] = set()
        namespace, parts = vars(sys.modules[module_name]), []
        self._namespaces: list[Any] = [namespace]
        for name, value in list(namespace.items()):
            if isinstance(value, types.ModuleType):
                # A package has an attribute for each submodule that any code has imported.
                is_included = value.__name__ != f"{module_name}.{name}"
            else:
                is_included = callable(value) or bool(_CONSTANT_NAME.fullmatch(name))
            if is_included:
                parts.append(f"{name}={self._describe_value(value)}")
            if isinstance(value, type) and value.__module__ == module_name:
                self._namespaces.append(vars(value))
                parts += [
                    f"{name}.{attribute}={self._describe_value(member)}"
                    for attribute, member in list(vars(value).items())
                    if not attribute.startswith("__") or type(member) is types.FunctionType
                ]
        self.text, self._values = ",".join(parts), self._list_values()

    def _list_values(self) -> list[Any]:
        return [value for namespace in self._namespaces for value in list(namespace.values())]

    def is_current(self) -> bool:
        values = self._list_values()
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def _describe_reference(self, module_name: str, name: str) -> str:
        package = get_package(module_name)
        if package == "jcaffe":
            self.imports.add(module_name)
            return f"{module_name}.{name}"
        if package not in _LIBRARIES:
            raise UnknownContentError(f"jcaffe is patched with {module_name}.{name}")
        return f"{module_name}.{name}@{vars(sys.modules.get(package, sys)).get('__version__')}"

    def _describe_value(self, value: Any) -> str:
        cls = type(value)
        if cls in SCALAR_TYPES:
            return repr(value)
        if cls is tuple:
            return f"({','.join(map(self._describe_value, value))})"
        if cls is types.FunctionType:
            module_name = value.__globals__.get("__name__", "")
            return self._describe_reference(module_name, value.__code__.co_qualname)
        if cls is types.ModuleType:
            return self._describe_reference(value.__name__, "")
        if isinstance(value, type):
            return self._describe_reference(value.__module__, value.__qualname__)
        if cls is functools.partial:
            return self._describe_value((value.func, value.args, *value.keywords.items()))
        if cls in _DESCRIPTOR_ATTRIBUTES:
            return self._describe_value(getattr(value, _DESCRIPTOR_ATTRIBUTES[cls]))
        # A wrapper such as a jitted function, another callable, or an object such as a cache.
        attributes = (getattr(value, "__wrapped__", None), cls.__call__) if callable(value) else ()
        functions = tuple(item for item in attributes if type(item) is types.FunctionType)
        return cls.__name__ + self._describe_value(functions)


_states: dict[str, _ModuleState] = {}
