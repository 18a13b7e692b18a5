"""Caffe's global state: the device, the random number generator and the log."""

import importlib
import operator
import os
import random
import time
from typing import Any

import jax
import numpy as np

from jcaffe import frontend, registry

_generator = random.Random()
_log_level: list[int] = []
_device_selection: dict[str, Any] = {"cpu": False, "id": 0, "is_pending": False}


def initialize_process() -> None:
    """Initialize the process. Call this before creating a net or a solver."""
    frontend.prepare_process()
    resolve_device()


def set_mode_cpu() -> None:
    """Use the CPU for subsequent computations."""
    _device_selection.update(cpu=True, is_pending=True)


def set_mode_gpu() -> None:
    """Compute on JAX's accelerator, or on the CPU if there is none."""
    _device_selection.update(cpu=False, is_pending=True)


def set_device(device_id: int) -> None:
    """Select the accelerator that GPU mode uses.

    Args:
        device_id: An index into ``jax.local_devices()``. An index out of range selects device 0.
    """
    _device_selection.update(id=operator.index(device_id), is_pending=True)


def _set_default_device() -> None:
    devices = jax.local_devices()
    if _device_selection["cpu"]:
        selected = jax.local_devices(backend="cpu")[0]
    else:
        selected = devices[
            _device_selection["id"] if 0 <= _device_selection["id"] < len(devices) else 0
        ]
    # Keep None where possible, because any change makes JAX recompile every program.
    jax.config.update("jax_default_device", None if selected == devices[0] else selected)


def resolve_device() -> Any:
    """Apply any pending device selection, and return the device, or None for JAX's default.

    The selection is deferred until here, so that a script can select a device and then fork.
    """
    if _device_selection["is_pending"]:
        _set_default_device()
        _device_selection["is_pending"] = False
    return jax.config.jax_default_device


def set_random_seed(seed: int) -> None:
    """Seed the generator that fillers, Dropout and shuffling use.

    Args:
        seed: An integer seed.
    """
    _generator.seed(operator.index(seed))


def generate_seed() -> int:
    """Return the next 31-bit seed from the generator that `set_random_seed` seeds."""
    return _generator.getrandbits(31)


def generate_key() -> Any:
    """Return a raw JAX key. It is created on the host, which saves a device call per pass."""
    return np.array([generate_seed(), generate_seed()], np.uint32)


def layer_type_list() -> list[str]:
    """List the registered layer types.

    Returns:
        The type names, sorted.
    """
    return registry.list_types()


def init_log(level: int | None = None, stderr: bool = True) -> None:
    """Set the minimum log level.

    Args:
        level: A value above 0 disables the log, like the environment variable ``GLOG_minloglevel``.
            None keeps the current level.
        stderr: Ignored. The log is always written to stderr.
    """
    if level is not None:
        _log_level[:] = [level]


def is_log_enabled() -> bool:
    """Return whether the log is enabled."""
    return not _log_level[0] if _log_level else os.environ.get("GLOG_minloglevel", "0") == "0"  # noqa: SIM112


def log(message: str) -> None:
    """Write a line to stderr in Caffe's log format, if the log is enabled.

    Args:
        message: The text of the line.
    """
    if is_log_enabled():
        importlib.import_module("jcaffe.solvers.report").log(message)


def has_nccl() -> bool:
    """Report whether NCCL is available.

    Returns:
        Always False. To train on several devices, pass ``mesh`` to `jcaffe.Solver`.
    """
    return False


def solver_count() -> int:
    """Get the number of solvers that train in parallel.

    Returns:
        Always 1.
    """
    return 1


def solver_rank() -> int:
    """Get the index of this solver among the parallel solvers, for data layers.

    Returns:
        Always 0.
    """
    return 0


class Timer:
    """A wall-clock timer."""

    def __init__(self) -> None:
        self._start_time: float | None = None
        self._seconds = 0.0

    def start(self) -> None:
        """Start the timer, unless it is running."""
        if self._start_time is None:
            self._start_time = time.perf_counter()

    def stop(self) -> None:
        """Stop the timer, if it is running."""
        if self._start_time is not None:
            self._seconds, self._start_time = time.perf_counter() - self._start_time, None

    @property
    def ms(self) -> float:
        """The milliseconds from `start` to `stop`. Reading it stops the timer."""
        self.stop()
        return 1000 * self._seconds
