"""The pycaffe API. Use ``import jcaffe.pycaffe as caffe``, or ``jcaffe run``."""

import importlib
import importlib.util
from typing import Any

from jcaffe._utils.garbage_collection import pause_collection

with pause_collection():
    from jcaffe.formats.upgrade import SOLVER_TYPES
    from jcaffe.layers.python import Layer
    from jcaffe.pycaffe import proto
    from jcaffe.pycaffe.net import TEST, TRAIN, Net
    from jcaffe.pycaffe.net_spec import NetSpec, layers, params, to_proto
    from jcaffe.pycaffe.settings import (
        Timer,
        has_nccl,
        init_log,
        layer_type_list,
        log,
        set_device,
        set_mode_cpu,
        set_mode_gpu,
        set_random_seed,
        solver_count,
        solver_rank,
    )

__version__ = "1.0.0"  # The Caffe release that defines this API.

# Imported lazily, so that scripts without a solver do not import optax.
_LAZY_EXPORTS = {f"{solver_type}Solver": "solver" for solver_type in SOLVER_TYPES} | {
    "get_solver": "solver",
    "Classifier": "classifier",
    "Detector": "detector",
}

__all__ = [
    "TEST",
    "TRAIN",
    "Layer",
    "Net",
    "NetSpec",
    "Timer",
    "has_nccl",
    "init_log",
    "layer_type_list",
    "layers",
    "log",
    "params",
    "proto",
    "set_device",
    "set_mode_cpu",
    "set_mode_gpu",
    "set_random_seed",
    "solver_count",
    "solver_rank",
    "to_proto",
]
__all__ += ["io", *_LAZY_EXPORTS]


def __getattr__(name: str) -> Any:
    if name in _LAZY_EXPORTS:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
    if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}") and "__" not in name:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'caffe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
