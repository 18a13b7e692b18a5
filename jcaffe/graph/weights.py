"""Converts between a plan's ``params`` and ``state`` and the layers of a weights file."""

import collections
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jcaffe.errors import NetError, SourceLocation, WeightsError, add_error_location, emit_warning
from jcaffe.fillers import specifies_weights
from jcaffe.formats import StoredBlob, StoredLayer
from jcaffe.formats.weights import group_layers_by_name
from jcaffe.graph.ir import Node, ParameterRef, ParameterTree, Plan
from jcaffe.graph.type_inference import init_blobs
from jcaffe.registry import flatten_blobs
from jcaffe.registry.lookup import get_variants
from jcaffe.registry.values import convert_exactly

ValuesByOwner = dict[tuple[str, str], Any]  # By `ParameterRef.owner`.


def initialize_missing_weights(
    plan: Plan, known: ValuesByOwner, key: jax.Array, dtype: DTypeLike
) -> tuple[ParameterTree, ParameterTree]:
    """``params`` and ``state`` from the ``known`` values. Fillers initialize the missing ones."""
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise NetError(f"dtype must be a float type, not {dtype}")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise NetError(f"the dtype {dtype} needs jax.enable_x64")
    values: ValuesByOwner = {}
    seen: set[int] = set()
    for node in plan.nodes:
        filled: dict[str, Any] = {}
        if any(ref.owner not in known for ref in node.owned_refs):
            xs = tuple(x.update(dtype=dtype) for x in plan.get_abstract_bottoms(node))
            with add_error_location(node.location):
                filled.update(init_blobs(node.call, node.derive_key(key), xs).values)
            filled.update(zip(list(filled), node.spec.blobs, strict=False))
        for ref in node.owned_refs:
            value = known[ref.owner] if ref.owner in known else filled[ref.name]
            value = value if ref.kind == "carry" else value.reshape(ref.shape)
            value = _move_to_device(value, dtype if ref.dtype is None else ref.dtype)
            if id(value) in seen:  # `jax.jit` rejects an array that is donated twice.
                value = jnp.copy(value)
            seen.add(id(value))
            values[ref.owner] = value
    return plan.build_trees(values)


def _move_to_device(value: Any, dtype: DTypeLike) -> jax.Array:
    if isinstance(value, np.ndarray):  # `device_put` compiles nothing, unlike `jnp.array`.
        return jax.device_put(value.astype(dtype, copy=False))
    return jnp.asarray(value, dtype)


def flatten_by_owner(params: ParameterTree, state: ParameterTree) -> ValuesByOwner:
    """Both trees as one flat mapping."""
    return {
        (layer, name): value
        for layer, tree in (*params.items(), *state.items())
        for name, value in flatten_blobs(tree).items()
    }


def match_stored_weights(
    plan: Plan,
    stored: list[StoredLayer],
    source: str,
    *,
    partial: bool,
    advice: str = "To fine-tune, use train --weights, or Net.load with partial=",
) -> ValuesByOwner:
    """Match layers to stored ones by name.

    A layer without weights raises, or warns if ``partial``.
    """
    unmatched = group_layers_by_name(stored)
    nodes = [node for node in plan.nodes if node.saved_refs]
    for name, count in collections.Counter(node.spec.name for node in nodes).items():
        if name and count > 1:
            emit_warning(
                f'{source}: {count} layers are named "{name}"; they take the stored ones in order'
            )

    values: ValuesByOwner = {}
    for node in nodes:
        if unmatched.get(node.spec.name):
            with add_error_location(
                SourceLocation(source, None, node.spec.name, node.spec.type), WeightsError
            ):
                values.update(_match_blobs(node, unmatched[node.spec.name].pop(0).blobs))

    unused = [layer.name for layers in unmatched.values() for layer in layers]
    missing = [
        node.name
        for node in nodes
        if not _has_inline_weights(node) and any(ref.owner not in values for ref in node.saved_refs)
    ]
    if missing:
        message = f"{source}: no weights for {_format_names(missing)}"
        message += f"; unused in the file: {_format_names(unused)}" if unused else ""
        if values and not unused and missing == [node.name for node in nodes[-len(missing) :]]:
            message += ". These are the net's last layers, so the file may be truncated"
        empty_layers = {layer.name for layer in stored if not layer.blobs}.intersection(missing)
        engine_advice = next(
            filter(None, (_format_engine_advice(n) for n in nodes if n.name in empty_layers)), ""
        )
        # The file has this layer, so fillers would compute another fork's result.
        if engine_advice:
            raise WeightsError(message + engine_advice)
        if stored and not values:
            raise WeightsError(f"{message}. No layer matches: are these another net's weights?")
        if not (partial and values):
            raise WeightsError(f"{message}. {advice}")
        emit_warning(message)
    return values


def _has_inline_weights(node: Node) -> bool:
    """Whether the definition specifies the weights, as ``blobs`` or through a filler."""
    fillers = (getattr(block, "weight_filler", None) for block in node.spec.blocks)
    return bool(node.spec.blobs) or any(filler and specifies_weights(filler) for filler in fillers)


def _format_engine_advice(node: Node) -> str:
    """Advice for a wrong blob count, if the count is evidence for another engine of the type."""
    if node.layer.select_engine is None:
        return ""
    engines = sorted({f'"{name}"' for name, _ in get_variants(node.spec.type) if name})
    return (
        f". Forks differ in the blobs of {node.spec.type}: build the net with weights= so that "
        f"the file selects the fork, or choose among the engines {', '.join(engines)} with "
        "engines= or --engine"
    )


def _format_names(names: list[str], max_count: int = 12) -> str:
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(f'"{name}"' for name in names[:max_count]) + suffix


def _match_blobs(node: Node, blobs: list[StoredBlob]) -> ValuesByOwner:
    refs = node.saved_refs
    if len(blobs) < len(refs):  # HDF5 files hold a shared blob under its owner only.
        owned = [ref for ref in refs if ref in node.owned_refs]
        refs = owned if len(owned) == len(blobs) else refs
    if len(blobs) != len(refs):
        may_be_bias = abs(len(blobs) - len(refs)) == 1 and "bias" in node.layer.params
        raise ValueError(
            f"{len(blobs)} blob{'s' * (len(blobs) != 1)} stored, but {len(refs)} expected by "
            f"{node.location.file}{_format_engine_advice(node)}"
            + (". The likely cause is a different bias_term" if may_be_bias else "")
        )
    if upgrade := node.layer.upgrade_blobs:
        blobs = [StoredBlob(array) for array in upgrade([blob.data for blob in blobs])]
    if load := node.layer.load:
        blobs = [
            blob
            if blob.is_loadable_as(ref.shape)
            else StoredBlob(load(ref.name, blob.data, ref.shape))
            for ref, blob in zip(refs, blobs, strict=True)
        ]
    for ref, blob in zip(refs, blobs, strict=True):
        if not blob.is_loadable_as(ref.shape):
            raise ValueError(
                f'"{ref.name}" is stored as {_format_shape(blob.data.shape)}, but '
                f"{node.location.file} expects {_format_shape(ref.shape)}. To train this layer "
                "afresh, rename it, or name it in skip= of Net.load"
            )
    return {
        ref.owner: _convert_stored_array(ref, blob.data)
        for ref, blob in zip(refs, blobs, strict=True)
    }


def _convert_stored_array(ref: ParameterRef, array: np.ndarray) -> np.ndarray:
    if ref.dtype is None:
        return array
    with add_error_location(f'"{ref.name}"', WeightsError):
        return convert_exactly(array, ref.dtype)


def _format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "a scalar"


def to_stored_layers(
    plan: Plan, params: ParameterTree, state: ParameterTree, diffs: Mapping[str, Any] | None = None
) -> list[StoredLayer]:
    """Every layer with its blobs, as a weights file stores them. Shared blobs are repeated."""

    def to_stored_blob(ref: ParameterRef) -> StoredBlob:
        data = np.asarray(ref.read_reshaped(params, state))
        if ref.dtype is not None:  # Files hold only floats, and Caffe reads doubles too.
            if (np.abs(data, dtype=float) >= 2**53).any():
                raise ValueError(f'"{ref.name}" reaches 2**53, so a file cannot store it exactly')
            data = data.astype(np.float64)
        if diffs is None:
            return StoredBlob(data)
        diff = ref.read(dict(diffs), {}) if ref.kind == "param" else np.zeros_like(data)
        return StoredBlob(data, diff=np.asarray(diff).reshape(ref.shape))

    layers = []
    for node in plan.nodes:
        with add_error_location(node.location, WeightsError):
            layers.append(
                StoredLayer(node.spec.name, [to_stored_blob(s) for s in node.saved_refs], node.spec)
            )
    return layers
