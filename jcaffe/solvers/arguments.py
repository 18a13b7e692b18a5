"""Reports arguments of a solver's methods that are swapped or of the wrong type."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jcaffe.errors import SolverError, describe_value
from jcaffe.net import Net
from jcaffe.solvers.feeds import check_batch_entries
from jcaffe.solvers.stepping import Run


def check_optimizer(optimizer: Any) -> None:
    """Raise `SolverError` unless ``optimizer`` is None, an optax transformation or a factory."""
    is_transformation = hasattr(optimizer, "init") and hasattr(optimizer, "update")
    if not (optimizer is None or is_transformation or _accepts_arguments(optimizer, 1)):
        raise SolverError(
            "optimizer must be an optax optimizer such as optax.adam(1e-3), not "
            f'{describe_value(optimizer)}. Select one of Caffe\'s rules by name, as in type="Adam"'
        )


def check_mesh(mesh: Any) -> None:
    """Raise `SolverError` unless ``mesh`` is None, a mesh or devices."""
    if mesh is None or isinstance(mesh, jax.sharding.Mesh):
        return
    if not all(isinstance(device, jax.Device) for device in np.ravel(mesh)):
        raise SolverError(
            f"mesh must be a Mesh or a list such as jax.devices(), not {describe_value(mesh)}"
        )


def check_run(run: Any) -> None:
    """Raise `SolverError` unless ``run`` is a `Run`."""
    if isinstance(run, Run):
        return
    hint = ""
    if isinstance(run, tuple) and run and isinstance(run[0], Run):
        hint = ". Unpack the result of a step: `run, metrics = solver.step(run, batch)`"
    raise SolverError(
        f"the first argument must be the run that init returns, not {describe_value(run)}{hint}"
    )


def check_batch(net: Net, batch: Any) -> None:
    """Raise unless ``batch`` is a valid dict of inputs, or an iterable of one for each pass."""
    if isinstance(batch, Iterator):
        return
    passes = batch if isinstance(batch, list | tuple) else [batch]
    if all(isinstance(each, Mapping) for each in passes):
        for each in passes:
            check_batch_entries(net, each)
    elif passes is batch or not isinstance(batch, Iterable):
        raise SolverError(
            f"a batch is a dict with the keys {list(net.inputs)}, not {describe_value(batch)}"
        )


def check_gradients(grads: Any, run: Run) -> None:
    """Raise `SolverError` unless ``grads`` has the structure of ``run.params``."""
    if len({jax.tree.structure(grads), jax.tree.structure(run.params)}) > 1:
        raise SolverError(
            f"grads must have the structure of run.params, but is {describe_value(grads)} with "
            "other entries"
        )


def check_solve_arguments(run: Any, iterations: Any, batches: Any, callback: Any) -> None:
    """Raise `SolverError` for an argument of `Solver.solve` that has the wrong type."""
    if run is not None:
        check_run(run)
    if not isinstance(iterations, Integral | jax.Array | None):
        raise SolverError(f"iterations must be an int, not {describe_value(iterations)}")
    if not (batches is None or isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise SolverError(
            f"batches must be a list or an iterator of dicts, not {describe_value(batches)}"
        )
    if not (callback is None or _accepts_arguments(callback, 2)):
        raise SolverError("callback must be a function of two arguments, (run, metrics)")


def _accepts_arguments(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True


def parse_weights_files(weights: Any) -> list[Path]:
    """Convert the ``weights`` argument of `Solver.init` to a list of paths."""
    is_collection = isinstance(weights, Iterable) and not isinstance(weights, str | Mapping)
    paths = list(weights) if is_collection else [weights]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise SolverError(
            f"weights must be paths of weights files, not {describe_value(weights)}. To start from "
            "arrays, use solver.init()._replace(params=params, state=state)"
        )
    return list(map(Path, paths))
