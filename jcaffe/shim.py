"""Import hooks that alias ``caffe`` to `jcaffe.pycaffe` and add Caffe readers to ``cv2.dnn``.

The hooks are lazy: each runs when the script imports its module.
"""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def install() -> None:
    """Alias ``caffe`` to `jcaffe.pycaffe`, and make OpenCV read Caffe models with jcaffe.

    Call it at the top of a notebook. ``jcaffe run`` calls it for a script.
    """
    if _PATCH_FINDER in sys.meta_path:
        return
    _pop_caffe_modules()
    sys.meta_path[:0] = [_ALIAS_FINDER, _PATCH_FINDER]
    for name, patch in _PATCHES.items():
        if name in sys.modules:
            patch(sys.modules[name])


@contextlib.contextmanager
def alias_caffe() -> Iterator[None]:
    """Alias ``caffe`` to `jcaffe.pycaffe` inside a ``with`` block, as to import a Python layer.

    Returns:
        A context manager that restores the previous ``caffe`` modules on exit.
    """
    if _ALIAS_FINDER in sys.meta_path:
        yield
        return
    previous_modules = _pop_caffe_modules()
    sys.meta_path.insert(0, _ALIAS_FINDER)
    try:
        yield
    finally:
        sys.meta_path.remove(_ALIAS_FINDER)
        if _ALIAS_FINDER not in sys.meta_path:  # The block itself may have called `install`.
            _pop_caffe_modules()
            sys.modules.update(previous_modules)


def _is_caffe_module(name: str) -> bool:
    return name.partition(".")[0] == "caffe"


def _pop_caffe_modules() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if _is_caffe_module(name)}


class _AliasFinder:
    """Resolves ``caffe.x`` to the module ``jcaffe.pycaffe.x``, before ``sys.path`` is searched."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not _is_caffe_module(name):
            return None
        spec = importlib.util.find_spec(name.replace("caffe", "jcaffe.pycaffe", 1))
        return spec and ModuleSpec(name, self, origin=spec.origin, loader_state=spec.name)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # The import statement returns the entry in `sys.modules` after this call.
        assert module.__spec__
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


class _PatchFinder:
    """Patches a module as soon as it has been imported."""

    def __init__(self) -> None:
        self._bypassed: set[str] = set()

    @contextlib.contextmanager
    def _bypass_module(self, name: str) -> Iterator[None]:
        self._bypassed.add(name)
        try:
            yield
        finally:
            self._bypassed.discard(name)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _PATCHES or name in self._bypassed:
            return None
        with self._bypass_module(name):
            spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            with self._bypass_module(name):  # The package cv2 imports an extension named cv2.
                execute(module)
            if module.__name__ == name:  # One loader may serve a whole archive.
                _PATCHES[name](sys.modules[name])

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _patch_opencv(cv2: ModuleType) -> None:
    importlib.import_module("jcaffe.dnn.patch").patch_opencv(cv2)


class _Installer:
    """Calls `install` in the process that unpickles it."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return install, ()


def _patch_spawn(spawn: Any) -> None:
    """Install the hooks in spawned multiprocessing workers, which import the script again."""
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: prepare(name) | {"jcaffe": _Installer()}


_PATCHES: dict[str, Callable[[Any], None]] = {
    "cv2": _patch_opencv,
    "multiprocessing.spawn": _patch_spawn,
}
_ALIAS_FINDER = _AliasFinder()
_PATCH_FINDER = _PatchFinder()
