"""Marks the convolutions that must not use the Winograd algorithm.

Its rounding error is proportional to the largest value in a tile, and varies with the position in
the tile. So one very large input corrupts the neighbouring outputs, and equal windows produce
unequal outputs.
"""

import dataclasses
import enum
from collections.abc import Iterable
from typing import Any

from jcaffe.graph.ir import Node, Plan
from jcaffe.graph.patterns import matches_layer
from jcaffe.layers.forks.permute import permute, transpose
from jcaffe.layers.inner_product import inner_product
from jcaffe.registry import get_keywords


class Comparison(enum.IntEnum):
    """How later layers compare a blob's values to produce a mask or an index."""

    NONE = 0
    WITHIN_PIXEL = 1  # With a constant or another channel: the last convolution must be direct.
    ACROSS_PIXELS = 2  # Ties are preserved only if every earlier convolution is direct.


def mark_direct_convolutions(plan: Plan) -> Plan:
    """Mark the convolutions that read an input or lead to a mask, in a plan that is not pruned.

    The marks are stored in the nodes, so they persist when the plan is pruned or split.
    """
    inputs = [top for node in plan.nodes if not node.bottoms for top in node.tops]
    return _mark_mask_sources(mark_input_readers(plan, inputs))


def mark_input_readers(plan: Plan, inputs: Iterable[str]) -> Plan:
    """Mark the first convolution on each path from ``inputs``, for both of its passes."""
    reached, nodes = set(inputs), []
    for node in plan.nodes:
        if not reached.isdisjoint(_get_value_bottoms(node)):
            if _is_convolution(node):
                node = _replace_call(node, direct_forward=True, direct_backward=True)
            elif not matches_layer(node, inner_product):
                reached.update(node.tops)
        nodes.append(node)
    return dataclasses.replace(plan, nodes=tuple(nodes))


def _mark_mask_sources(plan: Plan) -> Plan:
    comparisons = dict.fromkeys(plan.shapes, Comparison.NONE)
    nodes = []
    for node in reversed(plan.nodes):
        top_comparison = max((comparisons[top] for top in node.tops), default=Comparison.NONE)
        bottom_comparison = max(
            _get_own_comparison(plan, node), _propagate_comparison(plan, node, top_comparison)
        )
        for bottom in node.bottoms:
            comparisons[bottom] = max(comparisons[bottom], bottom_comparison)
        is_marked = top_comparison and _is_convolution(node)
        nodes.append(_replace_call(node, direct_forward=True) if is_marked else node)
    return dataclasses.replace(plan, nodes=tuple(reversed(nodes)))


def _get_own_comparison(plan: Plan, node: Node) -> Comparison:
    """The comparison that ``node`` itself applies to its bottoms."""
    layer = node.layer
    if layer.window and len(node.bottoms) == 1 < len(node.tops):  # The mask of a pooling layer.
        return Comparison.ACROSS_PIXELS
    if layer.differentiable or layer.host or layer.ignores_ties:
        return Comparison.NONE
    mixed = node.call.find_mixed_axes(plan.get_abstract_bottoms(node))
    is_per_pixel = mixed is not None and mixed <= {1}
    return Comparison.WITHIN_PIXEL if is_per_pixel else Comparison.ACROSS_PIXELS


def _propagate_comparison(plan: Plan, node: Node, top_comparison: Comparison) -> Comparison:
    """The comparison that applies to the bottoms of ``node``, given that of its tops."""
    if not (top_comparison and node.bottoms) or _merges_all_pixels(plan, node):
        return Comparison.NONE
    if top_comparison is Comparison.WITHIN_PIXEL:
        if _is_convolution(node):
            return Comparison.NONE
        bottom, top = plan.shapes[node.bottoms[0]], plan.shapes[node.tops[0]]
        keeps_channels = (len(bottom), bottom[:2]) == (len(top), top[:2])
        if keeps_channels and not matches_layer(node, permute, transpose):
            return top_comparison
    return Comparison.ACROSS_PIXELS  # The layer may have moved pixels to the channel axis.


def _merges_all_pixels(plan: Plan, node: Node) -> bool:
    if matches_layer(node, inner_product):
        return len(plan.shapes[node.tops[0]]) <= 2
    rule = node.call.find_window(plan.shapes[node.bottoms[0]][2:])
    return rule is not None and rule.kind == "global"


def _get_value_bottoms(node: Node) -> list[str]:
    count = len(node.bottoms)
    return [bottom for i, bottom in enumerate(node.bottoms) if not node.layer.is_label(i, count)]


def _is_convolution(node: Node) -> bool:
    return "direct_forward" in get_keywords(node.layer.forward)


def _replace_call(node: Node, **changes: Any) -> Node:
    return dataclasses.replace(node, call=node.call._replace(**changes))
