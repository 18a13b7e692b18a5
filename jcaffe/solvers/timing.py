"""Times a net's passes, in total and per layer, in the layout that training uses."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jcaffe.backends import get_backend
from jcaffe.graph import Node, ParameterTree
from jcaffe.net import Inputs, Net
from jcaffe.passes.prune import prune_plan
from jcaffe.registry import Blobs, as_blob
from jcaffe.runtime.dynamic_shapes.row_padding import requires_eager
from jcaffe.runtime.executor import run_node


class Cost(NamedTuple):
    """A mean duration, and the minimum number of bytes read and written."""

    seconds: float = 0.0
    bytes: int = 0


class LayerCost(NamedTuple):
    """``gradients`` counts the kinds of gradient that are computed: parameters and bottoms."""

    name: str
    forward: Cost
    backward: Cost = Cost()
    gradients: int = 0


def measure_mean_seconds(function: Callable[[], Any], iterations: int) -> float:
    """Return the mean duration of a call, after one warm-up call that compiles."""
    jax.block_until_ready(function())
    start = time.perf_counter()
    for _ in range(iterations):
        jax.block_until_ready(function())
    return (time.perf_counter() - start) / iterations


def time_full_net(
    net: Net, params: ParameterTree, state: ParameterTree, inputs: Inputs, iterations: int
) -> tuple[float, float, float]:
    """Return the loss, the seconds per forward pass, and the seconds per forward and backward."""

    def run_forward(
        params: ParameterTree, inputs: Inputs, state: ParameterTree, key: jax.Array
    ) -> Any:
        result = net.run(params, state, inputs, key=key, loss=True)
        # A deploy net has no loss, so its backward starts from its outputs.
        squares = sum(jnp.square(y).sum(dtype=jnp.float32) for y in result.outputs.values())
        return result.loss if net.plan.loss_weights else squares + 0.0, result

    run_backward = jax.grad(run_forward, (0, 1) if net.plan.force_backward else 0, has_aux=True)
    arguments = params, {name: as_blob(x) for name, x in inputs.items()}, state, jax.random.key(0)
    calls = [
        functools.partial(f if requires_eager(net.plan) else jax.jit(f), *arguments)
        for f in (run_forward, run_backward)
    ]
    result = calls[0]()[1]
    net.raise_faults(result.faults)
    return (
        float(result.loss),
        measure_mean_seconds(calls[0], iterations),
        measure_mean_seconds(calls[1], iterations),
    )


def time_layers(
    net: Net, params: ParameterTree, state: ParameterTree, inputs: Inputs, iterations: int
) -> Iterator[LayerCost]:
    """Yield the cost of each layer, compiled separately. Layout transposes count as layers."""
    blobs = {net.plan.inputs[name]: as_blob(value) for name, value in inputs.items()}
    plan = prune_plan(net.plan, blobs, net.outputs, keep_sink_nodes=True)
    plan = get_backend(net.optimise).apply_passes(plan)
    blobs |= {blob: blobs[name] for name, blob in plan.inputs.items()}
    gradient_blobs = set(blobs) if plan.force_backward else set()  # Blobs that need a gradient.
    last_consumer = {bottom: node for node in plan.nodes for bottom in node.bottoms}
    for node in plan.nodes:
        xs = [blobs[name] for name in node.bottoms]
        gradient_indices = [
            i
            for i, name in enumerate(node.bottoms)
            if name in gradient_blobs
            and i not in node.no_gradient
            and not node.layer.is_label(i, len(xs))
        ]
        cost, tops = _time_layer(net, node, params, state, xs, gradient_indices, iterations)
        blobs.update(tops)
        gradient_blobs.update(tops if cost.gradients else ())
        for name in {name for name in node.bottoms if last_consumer[name] is node}:
            del blobs[name]
        yield cost


def _time_layer(
    net: Net,
    node: Node,
    params: ParameterTree,
    state: ParameterTree,
    xs: list[jax.Array],
    gradient_indices: list[int],
    iterations: int,
) -> tuple[LayerCost, Blobs]:
    owners = {ref.owner[0] for ref in node.parameter_refs}
    params, state = ({k: tree[k] for k in owners & tree.keys()} for tree in (params, state))
    is_trainable = any(ref.kind == "param" and ref.lr_mult for ref in node.parameter_refs)
    compile_function: Any = (lambda function: function) if node.layer.splits_program else jax.jit

    def run_forward(
        params: ParameterTree, xs: list[jax.Array], state: ParameterTree, key: jax.Array
    ) -> Any:
        result = run_node(node, params, state, xs, key, net.mode)
        return list(result.blobs.values()), result.state

    def make_pullback(params: ParameterTree, xs: list[jax.Array], *context: Any) -> Any:
        def compute_tops(weights: ParameterTree, bottoms: dict[int, jax.Array]) -> Any:
            return run_forward(
                weights or params, [bottoms.get(i, x) for i, x in enumerate(xs)], *context
            )[0]

        return jax.vjp(
            compute_tops, params if is_trainable else {}, {i: xs[i] for i in gradient_indices}
        )[1]

    arguments = params, xs, state, jax.random.key(0)
    call = functools.partial(compile_function(run_forward), *arguments)
    ys = call()[0]
    cost = LayerCost(
        node.name, Cost(measure_mean_seconds(call, iterations), _count_bytes(params, state, xs, ys))
    )
    if node.layer.differentiable and (gradients := is_trainable + bool(gradient_indices)):
        pullback = compile_function(make_pullback)(*arguments)
        call = functools.partial(
            compile_function(lambda pullback, dys: pullback(dys)), pullback, ys
        )
        backward = Cost(
            measure_mean_seconds(call, iterations), _count_bytes(params, xs, ys, call())
        )
        cost = cost._replace(backward=backward, gradients=gradients)
    return cost, dict(zip(node.tops, ys, strict=True))


def _count_bytes(*trees: Any) -> int:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(trees))
