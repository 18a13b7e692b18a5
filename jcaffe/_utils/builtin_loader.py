"""Loads the built-in layers on first use, which keeps ``import jcaffe`` fast."""

import importlib
import pkgutil
from collections.abc import Iterable

from jcaffe._utils.garbage_collection import pause_collection


def load_builtin_layers() -> None:
    """Register the built-in layers and their blocks, unless their import has already started."""
    importlib.import_module("jcaffe.layers")


@pause_collection()
def import_submodules(package: str, path: Iterable[str]) -> None:
    """Import every module of a package, so that new modules are discovered automatically."""
    for module in pkgutil.iter_modules(path):
        importlib.import_module(f"{package}.{module.name}")
