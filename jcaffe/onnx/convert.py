"""Converts a plan to ONNX operators by running each layer's rule in order."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jcaffe.errors import add_error_location
from jcaffe.graph import Node, ParameterTree, Plan
from jcaffe.onnx.dynamic import DynamicShapes
from jcaffe.onnx.graph import Graph, Value, widen_dtype
from jcaffe.onnx.lookup import ExportError, get_rule
from jcaffe.registry import invoke_hook
from jcaffe.registry.trees import nest_blobs


@contextlib.contextmanager
def add_export_context(plan: Plan, node: Node) -> Iterator[None]:
    """Add the layer's location to an error, and the ``--outputs`` that exclude the layer."""
    try:
        with add_error_location(node.location, ExportError):
            yield
    except ExportError as error:
        blob_list = ",".join(dict.fromkeys(b for b in node.bottoms if b not in plan.inputs))
        hint = (
            f". To stop before this layer, export with --outputs {blob_list}" if blob_list else ""
        )
        raise ExportError(f"{str(error).rstrip('.')}{hint}") from error


def convert_plan(
    plan: Plan, params: ParameterTree, state: ParameterTree, dynamic_shapes: DynamicShapes
) -> tuple[Graph, dict[str, Value]]:
    """Return the graph of a pruned plan and each blob's value, given float32 NumPy weights."""
    g, blobs = Graph(), {}
    for blob in plan.inputs:
        blobs[blob] = _attach_shape(Value(g, np.float32), blob, dynamic_shapes)
    for node in plan.nodes:
        g.layer, start = node.name, len(g.operators)
        with add_export_context(plan, node):
            layer_blobs = {s.name: s.read_reshaped(params, state) for s in node.saved_refs}
            for name, array in layer_blobs.items():
                weights = g.as_value(array)
                weights.name = weights.name or f"{node.name}/{name}"
            xs = _convert_bottoms(node, [blobs[bottom] for bottom in node.bottoms])
            ys = _apply_rule(g, node, _nest_blobs(node, layer_blobs), xs)
            tops = [
                y.astype(widen_dtype(plan.values[top].dtype))
                for top, y in zip(node.tops, ys, strict=True)
            ]
        producers = {
            output: operator for operator in g.operators[start:] for output in operator.outputs
        }
        for i, (top, y) in enumerate(zip(node.tops, tops, strict=True)):
            producer = producers.pop(y, None)
            if producer is None:  # A bottom, a constant, or an earlier top.
                y, producer = g.op("Identity", y), g.operators[-1]
            producer.has_layer_name |= i == 0
            blobs[top] = _attach_shape(y, top, dynamic_shapes)
    return g, blobs


def _nest_blobs(node: Node, blobs: Mapping[str, Any]) -> Any:
    """Return the layer's parameters and saved state, as one pytree like that from ``init``."""
    params, state = (
        nest_blobs(structure, {r.name: blobs[r.name] for r in node.saved_refs if r.kind == kind})
        for kind, structure in (
            ("param", node.call.params_structure),
            ("state", node.call.state_structure),
        )
    )
    return params | state if state else params


def _convert_bottoms(node: Node, xs: list[Value]) -> tuple[Value, ...]:
    """Return the bottoms as float32, except those that a user's forward takes as integers."""
    dtypes = dict(node.call.bottom_dtypes) if not node.layer.is_builtin else {}
    bottoms = []
    for index, x in enumerate(xs):
        bottom = x.astype(widen_dtype(dtypes.get(index, np.float32)))
        bottom.shape, bottom.built = x.shape, x.built
        bottoms.append(bottom)
    return tuple(bottoms)


def _apply_rule(g: Graph, node: Node, layer_blobs: Any, xs: tuple[Value, ...]) -> list[Value]:
    layer, function, tops = node.layer, get_rule(node).function, []
    for bottoms in [(x,) for x in xs] if layer.pairwise else [xs]:
        y = invoke_hook(
            function, g, node.cfg, layer_blobs, layer.pack_bottoms(bottoms), **node.call.keywords
        )
        tops += list(y) if isinstance(y, tuple | list) else [y]
    if len(tops) != len(node.tops) or any(y is None for y in tops):
        count = sum(y is not None for y in tops)
        raise ValueError(f"its rule returned {count} tops, but {len(node.tops)} are declared")
    return [g.as_value(y) for y in tops]


def _attach_shape(value: Value, blob: str, dynamic_shapes: DynamicShapes) -> Value:
    g = value.graph
    runtime_shape = g.op("Shape", value)
    value.shape = tuple(
        size if isinstance(size, int) else g.op("Gather", runtime_shape, axis)
        for axis, size in enumerate(dynamic_shapes.get_dims(blob))
    )
    value.built = jax.ShapeDtypeStruct(dynamic_shapes.plan.shapes[blob], np.float32)
    return value
