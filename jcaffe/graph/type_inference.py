"""Infers the types of one layer's blobs and tops by tracing its ``init`` and its forward."""

import itertools
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jcaffe._utils.tracing import types_only
from jcaffe.errors import NetError, describe_value
from jcaffe.graph.ir import Shape, Value
from jcaffe.kernels import dispatch
from jcaffe.registry import Blobs, BoundLayer, Layer, flatten_blobs, get_keywords, invoke_hook
from jcaffe.registry.results import (
    can_store,
    convert_declared_shapes,
    explain_lookup_errors,
    is_array,
)
from jcaffe.registry.trees import is_flat
from jcaffe.registry.values import is_floating

MAX_LABEL_TRACES = 32

AbstractValues = tuple[jax.ShapeDtypeStruct, ...]
Kind = Literal["param", "state", "carry"]

# ``~mask`` traces on integers too, but then it does not negate the mask.
_INTEGER_COMPLEMENT = re.compile(r":i32\[[^\]]*\] = not ")


class BlobType(NamedTuple):
    """One leaf of a layer's parameters or state. ``dtype`` is None for floats."""

    kind: Kind
    shape: Shape
    dtype: np.dtype | None


class LayerTypes(NamedTuple):
    """The call with its pytree structures and dtypes, its blobs in file order, and its tops."""

    call: BoundLayer
    blobs: dict[str, BlobType]
    tops: tuple[Value, ...]


class InitialBlobs(NamedTuple):
    """The leaves that ``init`` returned and their kinds, in file order, and their structures."""

    values: Blobs
    kinds: dict[str, Kind]
    params_structure: PyTreeDef | None = None
    state_structure: PyTreeDef | None = None


def init_blobs(call: BoundLayer, key: jax.Array, xs: AbstractValues) -> InitialBlobs:
    """Run a layer's ``init``, and flatten its result."""
    layer = call.layer
    has_names = bool(layer.order or layer.params or layer.state or layer.carry)
    if layer.init is None:
        if has_names:
            raise NetError(f"{layer.type} declares blobs, but has no def_init to make them")
        return InitialBlobs({}, {})
    with explain_lookup_errors(layer, "init", {}):
        tree = invoke_hook(layer.init, call.cfg, key, layer.pack_bottoms(xs), **call.keywords)
    params: Any = {}
    state: dict[Any, Any] = {}
    entries: list[tuple[Kind, Any]] = []
    if isinstance(tree, Mapping):
        for name in _sort_names(layer, list(tree)):
            kind = layer.get_blob_kind(str(name))
            (params if kind == "param" else state)[name] = tree[name]
            entries.append((kind, {name: tree[name]}))
    elif has_names or tree is None or is_array(tree):
        raise NetError(
            f"init must return a dict of arrays, by blob name, not {describe_value(tree)}"
        )
    else:
        params, entries = tree, [("param", tree)]

    values: dict[str, Any] = {}
    kinds: dict[str, Kind] = {}
    for kind, entry in entries:
        for name, leaf in flatten_blobs(entry).items():
            if not is_array(leaf) or not _holds_real_numbers(leaf):
                description = leaf.dtype if hasattr(leaf, "dtype") else describe_value(leaf)
                raise NetError(f'init must make real numbers for "{name}", not {description}')
            values[name], kinds[name] = leaf if hasattr(leaf, "dtype") else np.array(leaf), kind
    if len(values) != len(jax.tree.leaves([entry for _, entry in entries])):
        raise NetError(f"two arrays from init have one path among {list(values)}: rename a key")
    structures = (None if is_flat(part) else jax.tree.structure(part) for part in (params, state))
    return InitialBlobs(values, kinds, *structures)


def _holds_real_numbers(leaf: Any) -> bool:
    dtype = leaf.dtype if hasattr(leaf, "dtype") else np.array(leaf).dtype
    return isinstance(dtype, np.dtype) and (dtype.kind in "biuf" or is_floating(np.empty(0, dtype)))


def _sort_names(layer: Layer, names: list[Any]) -> list[Any]:
    """The keys of ``init``'s dict in the declared order, or in their own if none is declared."""
    declared = layer.order or (*layer.params, *layer.state)
    if not declared:
        return names
    patterns = (*declared, *layer.carry)
    ordered = [name for pattern in patterns for name in names if fnmatchcase(str(name), pattern)]
    if unknown := [name for name in names if name not in ordered]:
        raise NetError(f'init made the blob "{unknown[0]}", which {layer.type} does not declare')
    return list(dict.fromkeys(ordered))


def infer_types(call: BoundLayer, xs: AbstractValues) -> LayerTypes:
    """Infer a layer's types for bottoms ``xs``.

    A net's inputs have no declared dtype, so they are float32 here. A label is therefore traced as
    int32 or bool instead if the forward requires that, or if that keeps its integer state integer.
    """
    dtypes = dict(call.bottom_dtypes) | {
        i: x.dtype
        for i, x in enumerate(xs)
        if not is_floating(x) and (call.layer.accepts_integers or call.keeps_dtype(i, xs))
    }
    xs = tuple(jax.ShapeDtypeStruct(x.shape, np.float32) for x in xs)
    errors, promoted = [], []
    for labels in _generate_label_dtypes(call.layer, len(xs), dtypes):
        bottom_dtypes = tuple(sorted((dtypes | labels).items()))
        try:
            types, jaxpr, has_promoted_state = _trace_layer(
                call._replace(bottom_dtypes=bottom_dtypes), xs
            )
        except (TypeError, IndexError, ValueError) as error:
            errors.append(error)
            if call.layer.host and not isinstance(error, IndexError):  # It has no jaxpr to check.
                break
            continue
        if labels and _INTEGER_COMPLEMENT.search(str(jaxpr)):
            continue
        if not has_promoted_state:
            return types
        promoted.append(types)
    if not promoted:
        raise errors[0]
    return promoted[0]


def _generate_label_dtypes(
    layer: Layer, bottom_count: int, known: Mapping[int, np.dtype]
) -> Iterator[dict[int, np.dtype]]:
    """Yield assignments of int32 or bool to the float labels, the fewest first."""
    labels = [i for i in range(bottom_count) if layer.is_label(i, bottom_count) and i not in known]
    assignments = (
        dict(zip(indices, map(np.dtype, dtypes), strict=True))
        for count in range(1 if layer.is_builtin else len(labels) + 1)
        for dtypes in itertools.product(("int32", "bool"), repeat=count)
        for indices in itertools.combinations(labels, count)
    )
    return itertools.islice(assignments, MAX_LABEL_TRACES)


def _trace_layer(call: BoundLayer, xs: AbstractValues) -> tuple[LayerTypes, Any, bool]:
    """The types, the jaxpr, and whether the forward promoted any integer or boolean state."""
    layer, blobs, promoted = call.layer, {}, set()

    def run_layer(xs_or_zeros: Any) -> Any:
        nonlocal call
        key = jax.random.key(0)
        values, kinds, params_structure, state_structure = init_blobs(call, key, xs)
        call = call._replace(
            params_structure=params_structure, state_structure=state_structure, state_dtypes=()
        )
        params, state = Blobs(), Blobs()
        for name, value in values.items():
            dtype = None if kinds[name] == "param" else _get_exact_dtype(value)
            blobs[name] = BlobType(kinds[name], value.shape, dtype)
            value = (
                value
                if is_floating(value)
                else value.astype(np.float32 if dtype is None else dtype)
            )
            (params if kinds[name] == "param" else state)[name] = value
        if layer.shapes:
            return ()
        integer_names = [name for name, blob in blobs.items() if blob.dtype is not None]
        # The dtypes must be equal in both phases, and state usually changes only in training.
        has_phases = integer_names and "train" in get_keywords(layer.forward)
        for train in (True, False) if has_phases and not call.train else (call.train,):
            ys, new_state = call._replace(train=train)(
                params, state, xs_or_zeros, key, use_custom_backward=False
            )
            for name in integer_names:
                if not can_store(state[name].dtype, new_state[name].dtype):
                    promoted.add(name)
                    blobs[name] = blobs[name]._replace(dtype=_get_exact_dtype(new_state[name]))
        return ys

    if layer.host:
        jaxpr, ys = (
            None,
            run_layer(() if layer.shapes else tuple(np.zeros(x.shape, x.dtype) for x in xs)),
        )
    else:
        # XLA's operators produce the same shapes as the tuned kernels, and trace much faster.
        with dispatch.force_platform(dispatch.XLA), types_only(True):
            jaxpr, ys = jax.make_jaxpr(run_layer, return_shape=True)(xs)
    if layer.shapes:
        ys = convert_declared_shapes(
            invoke_hook(layer.shapes, call.cfg, layer.pack_bottoms(xs), **call.keywords)
        )
        if len(ys) != call.num_tops:
            raise NetError(f"def_shapes returned {len(ys)} shapes for {call.num_tops} tops")
    dtypes = tuple((name, blob.dtype) for name, blob in blobs.items() if blob.dtype is not None)
    tops = tuple(Value(y.shape) if is_floating(y) else Value(y.shape, y.dtype) for y in ys)
    return LayerTypes(call._replace(state_dtypes=dtypes), blobs, tops), jaxpr, bool(promoted)


def _get_exact_dtype(value: Any) -> np.dtype | None:
    return None if is_floating(value) else jax.dtypes.canonicalize_dtype(value.dtype)
