"""Matches patterns in a plan for the passes: built-in layers, and producer-consumer pairs."""

import collections
import dataclasses
from collections.abc import Callable, Iterable

from jcaffe.graph.ir import Node, Plan
from jcaffe.registry import Layer


def matches_layer(node: Node | None, *layers: Layer) -> bool:
    """Whether ``node`` runs one of ``layers``. An overridden forward or backward does not match."""
    return node is not None and any(
        (node.layer.forward, node.layer.backward) == (layer.forward, layer.backward)
        for layer in layers
    )


def find_consumers(plan: Plan) -> dict[str, list[Node | None]]:
    """The nodes that read each blob, with None for the plan's caller."""
    consumers = collections.defaultdict[str, list[Node | None]](list)
    for node in plan.nodes:
        for bottom in node.bottoms:
            consumers[bottom].append(node)
    for output in plan.outputs:
        consumers[output].append(None)
    return consumers


def merge_pairs(plan: Plan, merge: Callable[[Node, Node], Iterable[Node] | None]) -> Plan:
    """Replace two nodes by ``merge(first, second)``, where that is not None.

    A pair is a candidate if ``second`` reads only the single top of ``first``, and is its only
    consumer. The replacements are inserted at the index of ``first``, and the last of them may be
    merged again.
    """
    consumers = find_consumers(plan)
    nodes: list[Node] = []
    merged_nodes = set()
    for node in plan.nodes:
        if node in merged_nodes:
            continue
        while len(node.tops) == 1 and len(successors := consumers[node.tops[0]]) == 1:
            (second,) = successors
            if second is None or len(second.bottoms) != 1 or second.no_gradient:
                break
            if (merged := merge(node, second)) is None:
                break
            *preceding, node = merged
            nodes.extend(preceding)
            merged_nodes.add(second)
        nodes.append(node)
    return dataclasses.replace(plan, nodes=tuple(nodes))
