"""Selects the leading nodes that run on chunks of the batch, so that their blobs fit in cache."""

import math
from collections.abc import Mapping

import jax

from jcaffe.graph.axis_analysis import find_mixed_axes
from jcaffe.graph.ir import Node, Plan
from jcaffe.kernels.cpu.scheduling import CHUNK_ELEMENTS, choose_chunk_size


def choose_batch_chunks(plan: Plan, inputs: Mapping[str, jax.ShapeDtypeStruct]) -> tuple[int, int]:
    """The number of leading nodes to run on chunks of the batch, and the items per chunk."""
    images = [(name, x) for name, x in inputs.items() if x.ndim >= 4]
    if len(images) != 1 or images[0][1].shape[0] < 2:
        return 0, 0
    (name, x), shapes = images[0], plan.shapes
    batch_size = x.shape[0]
    # The plan has the shapes that the net was built with, which are scaled to this input's.
    scale = x.size / batch_size / max(math.prod(shapes[name][1:]), 1)
    item_sizes, node_count = {name: x.size // batch_size}, 0
    for index, node in enumerate(plan.nodes):
        if not (_is_independent_per_item(plan, node) and item_sizes.keys() >= set(node.bottoms)):
            break
        item_sizes |= {top: int(scale * math.prod(shapes[top][1:])) for top in node.tops}
        if (
            batch_size * max(item_sizes[blob] for blob in (*node.bottoms, *node.tops))
            > 2 * CHUNK_ELEMENTS
        ):
            node_count = index + 1
    size = choose_chunk_size(batch_size, max(item_sizes.values()))
    return (node_count, size) if size < batch_size else (0, 0)


def _is_independent_per_item(plan: Plan, node: Node) -> bool:
    shapes = [plan.shapes[blob] for blob in (*node.bottoms, *node.tops)]
    if any(len(shape) < 4 or shape[0] != shapes[0][0] for shape in shapes):
        return False
    axes = find_mixed_axes(plan, node)
    return axes is not None and 0 not in axes
