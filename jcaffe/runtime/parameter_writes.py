"""Collects the writes of host layers to their own parameters, which Caffe allows Python layers.

A pass is a pure function, so the writes are stored in two more entries of ``state``, each keyed by
a reference's ``owner``. `WRITTEN` holds the parameters' current values. `PROBES` holds zeros, whose
gradient is the only output of a backward pass: see `jcaffe.registry.host.HostOptions`.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jcaffe.graph.ir import Node, ParameterRef, ParameterTree, Plan
from jcaffe.registry import Blobs, flatten_blobs, replace_blobs

WRITTEN, PROBES = "(written)", "(probes)"


def track_writes(plan: Plan, params: ParameterTree, state: ParameterTree) -> ParameterTree:
    """``state``, with the entry in which passes through ``plan`` record their writes."""
    refs = [ref for node in plan.nodes for ref in _list_writable_refs(node)]
    written: Any = {ref.owner: ref.read(params, state) for ref in refs}
    return state | {WRITTEN: written} if written else state


def commit_writes(
    params: ParameterTree, state: ParameterTree
) -> tuple[ParameterTree, ParameterTree]:
    """``params`` with the writes that ``state`` has recorded, and ``state`` without them."""
    state = dict(state)
    written: Any = state.pop(WRITTEN, {})
    for (layer, name), value in written.items():
        params = params | {layer: replace_blobs(params[layer], {name: value})}
    return params, state


def commit_shared_writes(
    recorded: ParameterTree,
    refs: Mapping[tuple[str, str], ParameterRef],
    params: ParameterTree,
    state: ParameterTree,
) -> tuple[ParameterTree, ParameterTree]:
    """Apply the writes in another net's state, ``recorded``. ``refs`` maps its blobs to these."""
    written: Any = recorded.get(WRITTEN, {})
    trees = {"param": dict(params), "state": dict(state)}
    for owner, value in written.items():
        ref = refs[owner]
        tree, (layer, name) = trees[ref.kind], ref.owner
        shape = flatten_blobs(tree[layer])[name].shape
        tree[layer] = replace_blobs(tree[layer], {name: value.reshape(shape)})
    return trees["param"], trees["state"]


def compute_gradients(
    plan: Plan,
    run_net: Callable[[ParameterTree, ParameterTree], Any],
    params: ParameterTree,
    state: ParameterTree,
) -> tuple[ParameterTree, Any]:
    """The gradient of ``run_net(params, state).loss``, and the result with all writes applied."""
    written: Any = state.get(WRITTEN, {})
    refs = [ref for node in _list_backward_nodes(plan) for ref in _list_writable_refs(node)]
    probes = {
        ref.owner: jnp.zeros((2, *written[ref.owner].shape), written[ref.owner].dtype)
        for ref in refs
        if ref.owner in written
    }

    def compute_loss(params: ParameterTree, probes: Any) -> Any:
        result = run_net(params, state | {PROBES: probes} if probes else state)
        new_state = {name: blobs for name, blobs in result.state.items() if name != PROBES}
        return result.loss, result._replace(state=new_state)

    (grads, reports), result = jax.grad(compute_loss, (0, 1), has_aux=True)(params, probes)
    for owner, (writer_count, total) in reports.items():
        # If several layers share the parameter and wrote to it, their changes add up.
        value = result.state[WRITTEN][owner]
        merged = jnp.where(writer_count > 1, total - (writer_count - 1) * value, total)
        result.state[WRITTEN][owner] = jnp.where(writer_count > 0, merged, value)
    return grads, result


def read_written(ref: ParameterRef, value: jax.Array, state: ParameterTree) -> jax.Array:
    """A parameter's ``value``, as earlier layers and passes have rewritten it."""
    written: Any = state.get(WRITTEN, {})
    if ref.owner not in written:
        return value
    return _substitute_value(value, written[ref.owner].reshape(value.shape))


def get_probes(node: Node, state: ParameterTree) -> Blobs | None:
    """The probes of a node's parameters, by their names in that node."""
    probes: Any = state.get(PROBES, {})
    refs = [ref for ref in _list_writable_refs(node) if ref.owner in probes]
    return {ref.name: probes[ref.owner].reshape(2, *ref.shape) for ref in refs} or None


def record_writes(node: Node, values: Blobs, state: ParameterTree) -> ParameterTree:
    """The changes to ``state`` for a node whose forward left its parameters at ``values``."""
    written: Any = state.get(WRITTEN, {})
    changes: Any = {
        ref.owner: jax.lax.stop_gradient(values[ref.name]).reshape(old.shape).astype(old.dtype)
        for ref in _list_writable_refs(node)
        if (old := written.get(ref.owner)) is not None
    }
    return {WRITTEN: changes} if changes else {}


def _list_writable_refs(node: Node) -> list[ParameterRef]:
    return [ref for ref in node.parameter_refs if ref.kind == "param" and node.layer.writes_params]


def _list_backward_nodes(plan: Plan) -> list[Node]:
    """The nodes whose tops depend on a trained parameter. A probe must not add to them."""
    differentiated: set[str] = set()
    nodes = []
    for node in plan.nodes:
        bottoms = [
            bottom
            for i, bottom in enumerate(node.bottoms)
            if i not in node.no_gradient and not node.layer.is_label(i, len(node.bottoms))
        ]
        trains = any(
            s.kind == "param" and (s.lr_mult or plan.force_backward) for s in node.parameter_refs
        )
        if node.layer.differentiable and (trains or not differentiated.isdisjoint(bottoms)):
            differentiated.update(node.tops)
            nodes.append(node)
    return nodes


@jax.custom_jvp
def _substitute_value(parameter: jax.Array, value: jax.Array) -> jax.Array:
    """``value``, with the gradient going to ``parameter``."""
    return value


_substitute_value.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
