"""Validates the blob names, shapes, arrays and indices that a caller passes to a net."""

import operator
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe._utils import aligned_memory
from jcaffe._utils.tracing import is_traced
from jcaffe.data.transform import RawImages
from jcaffe.errors import DataError, NetError, add_error_location, format_suggestions
from jcaffe.graph.ir import Plan, Shape
from jcaffe.registry import as_blob, invoke_hook
from jcaffe.registry.values import convert_exactly
from jcaffe.runtime.executor import IndexErrors
from jcaffe.runtime.preprocessing import transform_on_device


def validate_blob_name(plan: Plan, name: str) -> str:
    """Return ``name``, or raise `NetError` if the plan has no such blob."""
    if name not in plan.shapes:
        raise NetError(
            f'{plan.source}: the net has no blob "{name}".{format_suggestions(name, plan.shapes)}'
        )
    return name


def resolve_output_names(plan: Plan, outputs: Sequence[str] | None) -> tuple[str, ...]:
    """The validated blob names for an ``outputs=`` argument. None selects the plan's outputs."""
    if outputs is None:
        return plan.outputs
    return tuple(
        validate_blob_name(plan, name)
        for name in ([outputs] if isinstance(outputs, str) else outputs)
    )


def parse_shape(name: str, sizes: Any) -> Shape:
    """Convert the caller's ``sizes`` for the blob ``name`` to a tuple of integers."""
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise NetError(f'the shape of "{name}" must be integers, not {sizes!r}') from None


def convert_inputs(plan: Plan, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a caller's ``inputs`` to arrays, keyed by the plan's blob names.

    Integers and booleans become float32, unless a layer takes them as they are.
    """
    if not isinstance(inputs, Mapping):
        raise NetError(f"inputs must be a dict of arrays, with the keys {list(plan.inputs)}")
    blobs = {}
    for name, value in inputs.items():
        blob = plan.inputs.get(name) or validate_blob_name(plan, name)
        if blob in plan.float_function_inputs:
            _reject_rounded_integers(plan, name, value)
        value = _convert_array(plan, name, value, blob in plan.dtype_preserving_blobs)
        built = plan.shapes[blob]
        if value.ndim != len(built) and 4 in (value.ndim, len(built)):
            value = _match_rank(plan, name, value, built)
        blobs[blob] = value
    return blobs


def _reject_rounded_integers(plan: Plan, name: str, value: Any) -> None:
    is_concrete = isinstance(value, np.ndarray | jax.Array) and not is_traced(value)
    if is_concrete and value.dtype.kind in "iu" and value.dtype.itemsize > 2:
        array = np.asarray(value)
        if (is_rounded := array.astype(np.float32) != array).any():
            raise NetError(
                f'{plan.source}: "{name}" is float32, which cannot represent the value '
                f"{array[is_rounded][0]}; set an integer dtype= on its Input"
            )


def _convert_array(plan: Plan, name: str, value: Any, keeps_dtype: bool) -> Any:
    if isinstance(value, RawImages):
        return transform_on_device(value)
    if not isinstance(value, np.ndarray | jax.Array):
        with add_error_location(f'{plan.source}: "{name}"'):
            value = jnp.asarray(value)
    if value.dtype.kind not in "biuf" and not jnp.issubdtype(value.dtype, jnp.floating):
        raise NetError(f'{plan.source}: "{name}" must hold real numbers, not {value.dtype}')
    if not isinstance(value, np.ndarray):
        return value if keeps_dtype else as_blob(value)
    if keeps_dtype and value.dtype.kind in "biu":
        with add_error_location(f'{plan.source}: "{name}"'):
            return convert_exactly(value, value.dtype.type)
    # Compiled code accepts NumPy arrays with the least overhead, but may read them after the call
    # returns. The copy lets the caller reuse its buffer.
    dtype = np.dtype(np.float32 if value.dtype.kind in "biu" else value.dtype.type)
    return (
        value.astype(dtype, "C")
        if value.size < 2**15
        else aligned_memory.copy_aligned(value, dtype)
    )


def _match_rank(plan: Plan, name: str, value: jax.Array, built: Shape) -> jax.Array:
    """Add or remove trailing axes of size 1, as in Caffe's 4-D labels.

    Layouts are chosen by rank, so the rank must equal that of ``built``.
    """
    common = min(value.ndim, len(built))
    if not common or any(size != 1 for size in (*value.shape[common:], *built[common:])):
        raise NetError(
            f'{plan.source}: "{name}" needs {len(built)} axes, like {built}, '
            f"but has the shape {value.shape}"
        )
    return value.reshape(*value.shape[:common], *built[common:])


def check_required_inputs(plan: Plan, pruned: Plan, fed: Collection[str]) -> None:
    """Raise `NetError` if ``pruned`` reads a net input that is not in ``fed``."""
    for name, blob in plan.inputs.items():
        if blob in pruned.inputs and blob not in fed:
            raise NetError(
                f'{plan.source}: inputs has no "{name}". Give it, or choose outputs= that do not '
                "need it"
            )


def raise_faults(plan: Plan, index_errors: IndexErrors) -> None:
    """Raise `DataError` for the first out-of-range index, in one pass or in stacked passes."""
    for name, index_error in index_errors.items():
        rows = (
            np.zeros((0, 3)) if is_traced(index_error) else np.asarray(index_error).reshape(-1, 3)
        )
        for _, value, size in rows[rows[:, 0] != 0]:
            node = next(node for node in plan.nodes if node.name == name)
            assert node.layer.indices
            x = node.layer.pack_bottoms(plan.get_abstract_bottoms(node))
            rule = invoke_hook(node.layer.indices, node.cfg, x, **node.call.keywords)
            raise DataError(
                f"{node.location}: {rule.what} {value:.9g} is out of range for {size:.0f} "
                f"{rule.of}: it must be from 0 to {size - 1:.0f}"
            )
