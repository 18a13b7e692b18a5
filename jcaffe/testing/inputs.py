"""Random inputs for a whole net, with labels, indices and regions that their layers accept."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jcaffe.graph import ParameterTree, Plan, Shape
from jcaffe.graph.patterns import matches_layer
from jcaffe.layers.concat import slice_layer
from jcaffe.layers.forks.permute import permute, transpose
from jcaffe.layers.reshape import flatten, reshape
from jcaffe.layers.split import split
from jcaffe.registry import invoke_hook
from jcaffe.runtime.executor import run_node
from jcaffe.runtime.options import ExecutionOptions
from jcaffe.testing.points import make_valid_bottoms

REARRANGING_LAYERS = (flatten, permute, reshape, slice_layer, split, transpose)


def draw_inputs(
    plan: Plan,
    shapes: Mapping[str, Shape],
    rng: np.random.Generator,
    transform: Callable[[Any], Any] = np.positive,
) -> dict[str, np.ndarray]:
    """Return ``transform`` of normal samples for each input blob, made valid for its consumers.

    ``shapes`` has the shape of every blob.
    """
    blobs = list(plan.inputs.values())
    sizes = [int(np.prod(shapes[blob])) for blob in blobs]
    values = transform(rng.standard_normal(sum(sizes), np.float32))
    parts = np.split(np.arange(len(values)), np.cumsum(sizes)[:-1])
    # For each blob that is an input, or only rearranges one: the indices of its elements in values.
    indices = {blob: part.reshape(shapes[blob]) for blob, part in zip(blobs, parts, strict=False)}
    for node in plan.nodes:
        if indices.keys().isdisjoint(node.bottoms):
            continue
        if matches_layer(node, *REARRANGING_LAYERS):
            y = invoke_hook(
                node.layer.forward, node.cfg, {}, indices[node.bottoms[0]], **node.call.keywords
            )
            tops = (y,) if node.layer.tops == 1 else y
            indices.update(zip(node.tops, map(np.asarray, tops), strict=True))
        elif node.layer.indices or node.layer.example or node.call.bottom_dtypes:
            xs = [
                np.asarray(values[indices[b]]) if b in indices else np.ones(shapes[b], np.float32)
                for b in node.bottoms
            ]
            for bottom, valid in zip(node.bottoms, make_valid_bottoms(node, xs, rng), strict=True):
                if bottom in indices:
                    values[indices[bottom]] = valid
    return {blob: np.asarray(values[indices[blob]]) for blob in blobs}


def run_random_forward(
    plan: Plan,
    params: ParameterTree,
    state: ParameterTree,
    key: jax.Array,
    rng: np.random.Generator,
) -> dict[str, Any]:
    """Return every blob for random inputs. A host layer may accept only its producers' values."""
    blobs: dict[str, Any] = {}
    for name, blob in plan.inputs.items():
        values = rng.standard_normal(plan.shapes[blob]).astype(np.float32)
        blobs[blob] = np.float32(values > 0) if values.ndim < 2 or "label" in name else values
    for node in plan.nodes:
        if node.tops and not node.layer.data:
            xs = make_valid_bottoms(node, [np.asarray(blobs[name]) for name in node.bottoms], rng)
            blobs.update(run_node(node, params, state, xs, key, ExecutionOptions()).blobs)
    return blobs
