"""Calls a plan's layers in order, eagerly or in a trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jcaffe._utils.tracing import is_eager, is_traced
from jcaffe.backends import is_in_host_memory
from jcaffe.errors import NetError, add_error_location
from jcaffe.graph.ir import Node, ParameterTree
from jcaffe.registry import Arrays, Blobs, Padding, get_keywords, invoke_hook, replace_blobs
from jcaffe.registry.host import HostOptions, RowAxes
from jcaffe.registry.values import as_array, is_floating
from jcaffe.runtime import parameter_writes
from jcaffe.runtime.cache import ProgramCache
from jcaffe.runtime.dynamic_shapes.row_padding import Paddings, find_padding, run_padded
from jcaffe.runtime.options import ExecutionOptions

IndexErrors = dict[str, jax.Array]

_compiled_layers = ProgramCache[Callable[..., Any]]()


class ExecutionResult(NamedTuple):
    """The new blobs, the changed leaves of ``state`` by path, and the index errors by layer."""

    blobs: Blobs
    state: ParameterTree
    faults: IndexErrors


def merge_state(state: ParameterTree, changes: ParameterTree) -> ParameterTree:
    """``state`` with the leaves in ``changes`` replaced. ``changes`` has a flat dict per layer."""
    merged = {layer: replace_blobs(state[layer], blobs) for layer, blobs in changes.items()}
    return {**state, **merged}


def get_node_blobs(node: Node, params: ParameterTree, state: ParameterTree) -> tuple[Blobs, Blobs]:
    """The node's parameters and state by leaf path, in the shapes that its layer uses."""
    blobs: tuple[Blobs, Blobs] = ({}, {})
    for ref in node.parameter_refs:
        blobs[ref.kind != "param"][ref.name] = parameter_writes.read_written(
            ref, ref.read_reshaped(params, state), state
        )
    return blobs


def run_node(
    node: Node,
    params: ParameterTree,
    state: ParameterTree,
    xs: Sequence[jax.Array],
    key: Any,
    mode: ExecutionOptions,
) -> ExecutionResult:
    """Run one layer on its bottoms. An eager call removes the padding of its tops."""
    return _run_padded_node(node, params, state, xs, [None] * len(xs), key, mode)[0]


def _run_padded_node(
    node: Node,
    params: ParameterTree,
    state: ParameterTree,
    xs: Sequence[jax.Array],
    paddings: Paddings,
    key: Any,
    mode: ExecutionOptions,
) -> tuple[ExecutionResult, Paddings]:
    """`run_node` for bottoms that may be padded. Also returns the padding of each top."""
    layer = node.layer
    top_paddings: Paddings = [None] * len(node.tops)
    with add_error_location(node.location), jax.named_scope(node.name):
        run = functools.partial(_call_layer, node, mode, params, state, key)
        if layer.splits_program and not layer.host and is_eager((params, state, xs, key)):
            ys, aux = _run_and_trim(node, mode, params, state, key, xs)
        elif layer.padding or any(paddings):
            ys, aux, top_paddings = run_padded(node, xs, paddings, run)
        else:
            ys, aux = run(xs)
    return ExecutionResult(dict(zip(node.tops, ys, strict=True)), *aux), top_paddings


def _call_layer(
    node: Node,
    mode: ExecutionOptions,
    params: ParameterTree,
    state: ParameterTree,
    key: Any,
    xs: Sequence[jax.Array],
    row_mask: jax.Array | None = None,
    rows: RowAxes | None = None,
) -> tuple[Arrays, tuple[ParameterTree, IndexErrors]]:
    """The tops, the changes to ``state``, and the index errors."""
    layer, stop_gradient = node.layer, jax.lax.stop_gradient
    changes: ParameterTree = {}

    def record_writes(values: Blobs) -> None:
        changes.update(parameter_writes.record_writes(node, values, state))

    with add_error_location(node.location):
        layer_params, layer_state = get_node_blobs(node, params, state)
        if not mode.force_backward:
            frozen = {ref.name for ref in node.parameter_refs if ref.lr_mult == 0}
            layer_params = {
                name: stop_gradient(value) if name in frozen else value
                for name, value in layer_params.items()
            }
            xs = [stop_gradient(x) if i in node.no_gradient else x for i, x in enumerate(xs)]
        layer_params, cast_xs = _promote_dtypes(
            node, layer_params, node.call.convert_bottoms(tuple(xs)), mode
        )
        is_random = "key" in get_keywords(layer.forward)
        # A host layer may be random without naming the key. `jax.vmap` over keys must map it too.
        takes_key = (is_random or layer.host) and key is not None
        layer_key = node.derive_key(key) if takes_key else None
        call = node.call._replace(arithmetic=mode.get_arithmetic(layer))
        options: Any = {
            "row_mask": row_mask,
            "host_options": HostOptions(
                node.location, rows, record_writes, parameter_writes.get_probes(node, state)
            ),
        }
        try:
            ys, new_state = call(
                layer_params,
                layer_state,
                cast_xs,
                layer_key,
                use_custom_backward=mode.use_custom_backward,
                **options,
            )
        except (TypeError, ValueError) as error:
            if is_random and key is None:
                raise NetError("it draws random numbers: pass key=jax.random.key(0)") from error
            raise

    for ref in node.parameter_refs:
        if ref.kind != "param":
            old, new = ref.read(params, state), new_state[ref.name]
            new = new if ref.kind == "carry" else new.reshape(old.shape)
            changes.setdefault(ref.owner[0], {})[ref.owner[1]] = new.astype(old.dtype)
    return ys, (changes, {node.name: find_index_error(node, xs)} if layer.indices else {})


def _run_and_trim(
    node: Node,
    mode: ExecutionOptions,
    params: ParameterTree,
    state: ParameterTree,
    key: Any,
    xs: Sequence[Any],
) -> tuple[Sequence[jax.Array], tuple[ParameterTree, IndexErrors]]:
    """An eager call of a fixed-size layer. No program depends on the number of valid rows."""
    if (
        node.layer.accepts_numpy
        and not node.layer.differentiable
        and all(is_in_host_memory(_get_concrete_value(x)) for x in xs)
    ):
        xs = [np.asarray(_get_concrete_value(x)) for x in xs]
        with np.errstate(all="ignore"):  # As in JAX, overflow returns infinity silently.
            ys, aux = _call_layer(node, mode, params, state, key, xs)
        padding = node.layer.padding and find_padding(node, xs, ys)
    else:
        owners = {ref.owner[0] for ref in node.parameter_refs} | {parameter_writes.WRITTEN}
        trees = ({name: tree[name] for name in owners & tree.keys()} for tree in (params, state))
        ys, aux, padding = _compile_layer(node, mode)(*trees, key, xs)
    if not padding:
        return list(map(as_array, ys)), aux
    valid = (*[slice(None)] * int(padding.axis), slice(int(padding.row_count)))
    return [y[valid] if is_traced(y) else as_array(np.asarray(y)[valid]) for y in ys], aux


def _get_concrete_value(x: Any) -> Any:
    return x.to_concrete_value() if is_traced(x) else x


def _compile_layer(node: Node, mode: ExecutionOptions) -> Callable[..., Any]:
    def run_layer(
        params: ParameterTree, state: ParameterTree, key: Any, xs: Sequence[jax.Array]
    ) -> Any:
        ys, aux = _call_layer(node, mode, params, state, key, xs)
        return ys, aux, node.layer.padding and find_padding(node, xs, ys)

    return _compiled_layers.get_or_create((node, mode), lambda: jax.jit(run_layer))


def _promote_dtypes(
    node: Node, params: Blobs, xs: Sequence[jax.Array], mode: ExecutionOptions
) -> tuple[Blobs, tuple[jax.Array, ...]]:
    """Cast parameters and float bottoms, except labels, to the widest of their dtypes.

    Mixed precision starts at the layers that have parameters and ends at losses and host layers. So
    a label that only passes through slices or reshapes is never rounded.
    """
    layer = node.layer
    value_indices = [
        i for i, x in enumerate(xs) if is_floating(x) and not layer.is_label(i, len(xs))
    ]
    if not params and not value_indices:
        return params, tuple(xs)
    dtype: DTypeLike = jnp.result_type(*params.values(), *(xs[i] for i in value_indices))
    if layer.loss or layer.splits_program:
        dtype = jnp.promote_types(dtype, jnp.float32)
    elif params and mode.cast_dtype is not None:
        dtype = mode.cast_dtype
    cast = tuple(x.astype(dtype) if i in value_indices else x for i, x in enumerate(xs))
    return {name: value.astype(dtype) for name, value in params.items()}, cast


def find_index_error(node: Node, xs: Sequence[jax.Array]) -> jax.Array:
    """``[whether an index is out of range, the first such index, the size of the range]``."""
    assert node.layer.indices
    rule = invoke_hook(
        node.layer.indices, node.cfg, node.layer.pack_bottoms(tuple(xs)), **node.call.keywords
    )
    values = jax.lax.stop_gradient(xs[rule.bottom]).ravel()
    is_invalid = rule.decode_values(values)[2]
    first_invalid = values[is_invalid.argmax()] if values.size != 0 else 0
    return jnp.array([is_invalid.any(), first_invalid, jnp.asarray(rule.size)], jnp.float32)


def run_nodes(
    nodes: Sequence[Node],
    requested_outputs: Sequence[str],
    mode: ExecutionOptions,
    params: ParameterTree,
    state: ParameterTree,
    blobs: Blobs,
    key: Any,
) -> ExecutionResult:
    """Run ``nodes`` in order, and return the blobs in ``requested_outputs``."""
    blobs, state, accumulated = dict(blobs), dict(state), ExecutionResult({}, {}, {})
    paddings: dict[str, Padding | None] = {}
    for node in nodes:
        xs, bottom_paddings = (
            [blobs[name] for name in node.bottoms],
            list(map(paddings.get, node.bottoms)),
        )
        result, top_paddings = _run_padded_node(node, params, state, xs, bottom_paddings, key, mode)
        paddings.update(zip(node.tops, top_paddings, strict=True))
        blobs.update(result.blobs)
        accumulated.faults.update(result.faults)
        for layer, changes in result.state.items():
            state[layer] = replace_blobs(state[layer], changes)
            accumulated.state.setdefault(layer, {}).update(changes)
    return accumulated._replace(blobs={name: blobs[name] for name in requested_outputs})
