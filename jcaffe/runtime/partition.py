"""Splits a plan into partitions that are compiled separately.

A layer that runs on the host, or whose row count varies, runs eagerly between compiled partitions.

A two-stage detector's region count depends on the image. So the layers that compute each region
independently can form partitions too, whose rows are padded to one of a few counts. The layers
after the region pooling are then independent of the image size as well.
"""

import dataclasses
import itertools
from typing import NamedTuple

from jcaffe.graph.axis_analysis import find_mixed_axes
from jcaffe.graph.ir import Node, Plan


class Partition(NamedTuple):
    """Consecutive nodes of a plan.

    Attributes:
        plan: The nodes, with the blobs that they read as inputs and those needed later as outputs.
        is_eager: Whether the nodes run one by one, outside `jax.jit`.
        rows: The blobs whose rows, one for each region, may be padded.
    """

    plan: Plan
    is_eager: bool = False
    rows: frozenset[str] = frozenset()


def partition_plan(plan: Plan, *, pad_regions: bool = False) -> list[Partition]:
    """Split a plan around each layer with `Layer.splits_program`.

    Args:
        plan: Any plan.
        pad_regions: Also split around the per-region layers, unless a layer is in training mode.

    Returns:
        The partitions, in execution order.
    """
    pad_regions = pad_regions and not any(node.call.train for node in plan.nodes)
    rows = {node.bottoms[1] for node in plan.nodes if node.layer.pools_regions}
    rows |= {node.bottoms[0] for node in plan.nodes if node.is_transpose and node.tops[0] in rows}

    def classify_node(node: Node) -> str:
        if node.layer.splits_program or not pad_regions:
            return "eager" if node.layer.splits_program else "plain"
        if node.layer.pools_regions and node.bottoms[0] not in rows:
            rows.update(node.tops)
            return "pooling"
        if node.bottoms and rows.issuperset(node.bottoms) and _is_independent_per_row(plan, node):
            rows.update(node.tops)
            return "rows"
        return "plain"

    groups = [(kind, tuple(group)) for kind, group in itertools.groupby(plan.nodes, classify_node)]
    partitions, read_later = [], set(plan.outputs)
    for kind, nodes in reversed(groups):
        written = {top for node in nodes for top in node.tops}
        read = {bottom for node in nodes for bottom in node.bottoms}
        padded = frozenset(rows & (read | written) if kind in ("pooling", "rows") else ())
        inputs = {blob: blob for blob in sorted(read - written)}
        outputs = tuple(sorted(written & read_later))
        part = dataclasses.replace(plan, nodes=nodes, inputs=inputs, outputs=outputs)
        partitions.append(Partition(part, kind == "eager", padded))
        read_later |= read
    return partitions[::-1]


def _is_independent_per_row(plan: Plan, node: Node) -> bool:
    mixed = find_mixed_axes(plan, node)
    row_counts = {plan.shapes[blob][:1] for blob in (*node.bottoms, *node.tops)}
    return mixed is not None and 0 not in mixed and len(row_counts) == 1
