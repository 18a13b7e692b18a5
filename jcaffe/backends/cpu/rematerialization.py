"""Recomputes a convolution's input in the backward pass instead of storing it.

BatchNorm's backward needs its own input, from which a multiply-add and a ReLU reproduce the next
convolution's input. Storing only the former halves the memory of such a net.
"""

import dataclasses
from typing import Any

import jax

from jcaffe.graph.ir import Node, Plan
from jcaffe.graph.patterns import matches_layer, merge_pairs
from jcaffe.kernels.cpu.scheduling import delay_on_cpu
from jcaffe.layers.batch_norm import batch_norm
from jcaffe.layers.convolution import convolution
from jcaffe.layers.relu import relu
from jcaffe.registry import Blobs, BoundLayer, Layer

Calls = tuple[BoundLayer, ...]


def rematerialize_batch_norm(plan: Plan) -> Plan:
    """Merge each sequence of BatchNorm, ReLU and Convolution into one node."""
    if any(node.layer.padding for node in plan.nodes):  # A chain does not pass on `row_mask`.
        return plan

    def merge_pair(first: Node, second: Node) -> list[Node] | None:
        if matches_layer(first, batch_norm) and matches_layer(second, relu):
            first = _wrap_in_chain(first)
        elif not (
            first.layer is CHAIN and len(first.cfg) == 2 and matches_layer(second, convolution)
        ):
            return None
        if first.cfg[0].channel_axis != second.call.channel_axis:
            return None
        second = _wrap_in_chain(second, len(first.cfg))
        return [
            dataclasses.replace(
                second,
                call=second.call._replace(cfg=first.cfg + second.cfg),
                bottoms=first.bottoms,
                parameter_refs=first.parameter_refs + second.parameter_refs,
                no_gradient=first.no_gradient,
            )
        ]

    return merge_pairs(plan, merge_pair)


def _wrap_in_chain(node: Node, index: int = 0) -> Node:
    refs = tuple(ref._replace(name=f"{index}/{ref.name}") for ref in node.parameter_refs)
    call = BoundLayer(CHAIN, (node.call,), channel_axis=node.call.channel_axis)
    return dataclasses.replace(node, call=call, parameter_refs=refs)


def _select_blobs(blobs: Blobs, index: int) -> Blobs:
    prefix = f"{index}/"
    return {name.removeprefix(prefix): v for name, v in blobs.items() if name.startswith(prefix)}


def _prefix_blobs(blobs: Blobs, index: int) -> Blobs:
    return {f"{index}/{name}": value for name, value in blobs.items()}


def _run_calls(calls: Calls, params: Blobs, x: jax.Array, state: Blobs) -> tuple[list[Any], Blobs]:
    """The input and each layer's top, and the new state."""
    values, new_state = [x], Blobs()
    for i, call in enumerate(calls):
        (y,), layer_blobs, _ = call.forward(
            (_select_blobs(params, i), (values[-1],)), (_select_blobs(state, i), None)
        )
        values.append(y)
        new_state |= _prefix_blobs(layer_blobs, i)
    return values, new_state


def _chain_forward(
    calls: Calls, params: Blobs, x: jax.Array, *, state: Blobs
) -> tuple[jax.Array, Blobs]:
    values, state = _run_calls(calls, params, x, state)
    return values[-1], state


def _chain_backward(
    calls: Calls, params: Blobs, x: jax.Array, y: jax.Array, dy: jax.Array, *, state: Blobs
) -> tuple[Blobs, jax.Array]:
    # XLA reuses the forward pass's statistics, but recomputes every value that depends on the
    # delayed parameters.
    delayed_params = {
        name: delay_on_cpu(value, dy)
        for name, value in _prefix_blobs(_select_blobs(params, 0), 0).items()
    }
    params, grads = params | delayed_params, Blobs()
    batch_norm_call, relu_call, *convolution_calls = calls
    normalized, activated = _run_calls(calls[:2], params, x, state)[0][1:]
    for call in convolution_calls:
        inputs = _select_blobs(params, 2), (activated,)
        layer_grads, (dy,) = call.backward(inputs, ({}, None), (y,), None, (dy,))
        grads |= _prefix_blobs(layer_grads, 2)

    def relu_backward(x: jax.Array, dy: jax.Array) -> jax.Array:
        inputs, context = (Blobs(), (x,)), (Blobs(), None)
        ys = relu_call.forward(inputs, context)[0]
        return relu_call.backward(inputs, context, ys, None, (dy,))[1][0]

    layer_grads, (dx,) = batch_norm_call.backward(
        (_select_blobs(params, 0), (x,)),
        (_select_blobs(state, 0), None),
        (normalized,),
        None,
        (dy,),
        activation_backward=relu_backward,
    )
    return grads | _prefix_blobs(layer_grads, 0), dx


def _get_mixed_axes(calls: Calls, x: jax.Array) -> frozenset[int] | None:
    """The union over ``calls``, all of which preserve the rank."""
    mixed = frozenset[int]()
    for call in calls:
        if (axes := call.find_mixed_axes((x,))) is None:
            return None
        mixed |= axes
    return mixed


CHAIN = Layer(
    type="Chain", forward=_chain_forward, backward=_chain_backward, mixed_axes=_get_mixed_axes
)
