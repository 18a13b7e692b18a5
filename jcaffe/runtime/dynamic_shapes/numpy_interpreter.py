"""Runs a detector's inexpensive final layers in NumPy, so that a new shape compiles nothing."""

from typing import Any

import numpy as np

from jcaffe.graph import Node, Plan
from jcaffe.registry import get_keywords, invoke_hook
from jcaffe.runtime.dynamic_shapes.tiling import Arrays
from jcaffe.runtime.executor import run_node
from jcaffe.runtime.options import ExecutionOptions


def has_numpy_forward(node: Node) -> bool:
    """Whether `run_numpy_forward` can run the node."""
    layer = node.layer
    if node.parameter_refs or layer.indices or "key" in get_keywords(layer.forward):
        return False
    if layer.numpy_forward:
        return not layer.padding and (not layer.pairwise or len(node.bottoms) == 1)
    return layer.accepts_numpy and not layer.differentiable


def run_numpy_forward(node: Node, xs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The tops of a layer that has a ``def_numpy_forward`` or declares ``accepts_numpy``."""
    layer = node.layer
    if layer.numpy_forward is None:  # `run_node` removes the padding of the tops.
        return tuple(run_node(node, {}, {}, xs, None, ExecutionOptions()).blobs.values())
    y = invoke_hook(layer.numpy_forward, node.cfg, {}, layer.pack_bottoms(xs), **node.call.keywords)
    return (y,) if layer.tops == 1 else tuple(y)


def interpret_plan(plan: Plan, inputs: Arrays) -> Arrays | None:
    """The plan's outputs, or None if a node has no NumPy forward or raises `ValueError`.

    After None, the caller runs the compiled plan, which reports any error with its location.
    """
    if not all(map(has_numpy_forward, plan.nodes)):
        return None
    blobs = dict(inputs)
    try:
        for node in plan.nodes:
            ys = run_numpy_forward(node, tuple(blobs[bottom] for bottom in node.bottoms))
            for top, value in zip(node.tops, ys, strict=True):
                blobs[top] = np.asarray(value, np.float32)
    except ValueError:
        return None
    return {blob: blobs[blob] for blob in plan.outputs}
