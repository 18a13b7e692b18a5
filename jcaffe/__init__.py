"""Caffe, reimplemented as pure functions in JAX.

`config` and `layer` define a layer, `Net` runs a net, and `Solver` trains one.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

# The fork handler must precede the first fork, and the record of the files any edit to them.
from jcaffe._utils import fork_guard, source_files  # noqa: F401
from jcaffe.errors import Error

if TYPE_CHECKING:
    from jcaffe.net import Net
    from jcaffe.registry import layer
    from jcaffe.schema import config
    from jcaffe.solvers import Solver

__version__ = "0.1.0"
__all__ = ["Error", "Net", "Solver", "config", "layer"]

_DEFINING_MODULES = {"Net": "net", "Solver": "solvers", "config": "schema", "layer": "registry"}


def __getattr__(name: str) -> Any:
    # Names are imported lazily, so that `jcaffe --help` does not pay JAX's import time.
    if name in _DEFINING_MODULES:
        return getattr(importlib.import_module(f"jcaffe.{_DEFINING_MODULES[name]}"), name)
    if (
        name.isidentifier()
        and not name.startswith("_")
        and importlib.util.find_spec(f"jcaffe.{name}")
    ):
        return importlib.import_module(f"jcaffe.{name}")
    raise AttributeError(f"module 'jcaffe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
