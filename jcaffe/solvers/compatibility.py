"""Checks that a stored history matches a solver, and that Caffe can load its snapshots."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jcaffe import formats
from jcaffe.formats.weights import is_hdf5_group_path
from jcaffe.graph import ParameterTree, Plan
from jcaffe.schema.limits import MAX_BINARY_BYTES
from jcaffe.solvers import extra
from jcaffe.solvers.rules import RuleState
from jcaffe.solvers.stepping import Run

USE_WEIGHTS_HINT = (
    "To keep only the weights, start from the .caffemodel, with --weights or weights="
)

# For each `type`, whether each of its histories is a sum of squares. The others have both signs.
IS_SQUARED = {
    "SGD": (False,),
    "Nesterov": (False,),
    "AdaGrad": (True,),
    "RMSProp": (True,),
    "AdaDelta": (True, True),
    "Adam": (False, True),
}
MIN_POSITIVE_VALUES = 1000


def restore_rule_state(
    run: Run,
    stored: formats.SolverState,
    extra_state: extra.ExtraState | None,
    solver_type: str | None,
    plan: Plan,
) -> Any:
    """Return the stored update rule state. ``solver_type`` is None with an ``optimizer=``."""
    is_custom = solver_type is None
    custom = extra_state.optimizer if extra_state else None
    if is_custom != (custom is not None):
        saved_by = "one of Caffe's solver types" if is_custom else "an optimizer="
        current = "an optimizer=" if is_custom else f"type {solver_type}"
        raise ValueError(
            f"it was saved by {saved_by}, but this solver has {current}. {USE_WEIGHTS_HINT}"
        )
    if custom is not None:
        expected_shapes, stored_shapes = (
            {name: value.shape for name, value in arrays.items()}
            for arrays in (extra.flatten_by_path(run.opt.rule), custom)
        )
        if expected_shapes != stored_shapes:
            raise ValueError("it holds the state of another optimizer= than this solver's")
        return extra.restore_leaves(run.opt.rule, custom)

    assert solver_type is not None
    history_count, refs = len(IS_SQUARED[solver_type]), plan.saved_refs
    saved_type = extra_state.solver_type if extra_state else None
    if saved_type not in (None, solver_type):
        raise ValueError(
            f"it holds the history of solver type {saved_type}, but type is {solver_type}. "
            f"{USE_WEIGHTS_HINT}"
        )
    expected = history_count * len(refs)
    if len(stored.history) != expected:
        raise ValueError(
            f"it has {len(stored.history)} history blobs, but {solver_type} needs {expected} "
            f"for this net. {USE_WEIGHTS_HINT}"
        )
    blobs = iter(stored.history)
    trees = []
    for _ in range(history_count):
        values = {}
        for ref, blob in zip(refs, blobs, strict=False):
            layer, name = ref.owner
            if not blob.is_loadable_as(ref.shape):
                raise ValueError(
                    f'the history of "{name}" in layer "{layer}" has the shape '
                    f"{blob.data.shape}, not {ref.shape}"
                )
            if ref.kind == "param":
                dtype = ref.read(run.params, {}).dtype
                values[ref.owner] = blob.data.reshape(ref.shape).astype(dtype)
        trees.append(plan.build_trees(values)[0])
    if saved_type is None:
        _check_history_signs(solver_type, trees, run.params)
    return RuleState(np.int32(stored.iter), tuple(trees))  # type: ignore[arg-type]


def _check_history_signs(
    solver_type: str, histories: Sequence[ParameterTree], params: ParameterTree
) -> None:
    """Raise if the signs in a history without a stored type contradict ``solver_type``."""
    for is_squared, history in zip(IS_SQUARED[solver_type], histories, strict=True):
        has_negative = any((x < 0).any() for x in jax.tree.leaves(history))
        if is_squared and has_negative:
            reason = "has negative values, so it is not a sum of squares"
        elif not is_squared and not has_negative and _needs_both_signs(history, params):
            reason = "has no negative value, so it is a sum of squares and not a momentum"
        else:
            continue
        raise ValueError(
            f"its history {reason}: it was saved by another solver type than {solver_type}. "
            f"{USE_WEIGHTS_HINT}"
        )


def _needs_both_signs(history: ParameterTree, params: ParameterTree) -> bool:
    """Return whether many gradients have passed through weights of both signs, as in a deep net.

    A single layer's gradients, or a few gradients, can all be positive.
    """
    counts = [
        sum(np.count_nonzero(x > 0) for x in jax.tree.leaves(blobs))
        for layer, blobs in history.items()
        if any(np.ndim(w) > 1 and np.min(w) < 0 < np.max(w) for w in jax.tree.leaves(params[layer]))
    ]
    return bool(sum(counts) - max(counts, default=0) >= MIN_POSITIVE_VALUES)


def check_snapshot_format(snapshot_format: str, plan: Plan, copy_count: int) -> None:
    """Raise unless Caffe can load every blob of a snapshot in ``snapshot_format``.

    ``copy_count`` is the number of copies of the weights in the larger of the two files.
    """
    if snapshot_format != "HDF5":
        size = 4 * copy_count * sum(math.prod(ref.shape) for ref in plan.saved_refs)
        if size > MAX_BINARY_BYTES:
            raise ValueError(
                f"a snapshot needs a file of {size:,} bytes, and protobuf cannot hold over 2 GiB. "
                "Set snapshot_format: HDF5"
            )
        return
    # Caffe looks up each top-level group by name, and finds the last layer that has the name.
    last_by_name = {node.spec.name: node for node in plan.nodes}
    for node in plan.nodes:
        name = node.spec.name
        if not node.saved_refs:
            continue
        if last_by_name[name] is not node:
            reason = "a later layer has the same name"
        elif "/" in name or not is_hdf5_group_path(name):
            reason = "the name is not valid for a top-level HDF5 group"
        else:
            continue
        raise ValueError(
            f'with snapshot_format: HDF5, Caffe would not load the weights of layer "{name}", '
            f"because {reason}. Set snapshot_format: BINARYPROTO, or rename the layer"
        )
