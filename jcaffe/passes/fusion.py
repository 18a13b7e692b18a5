"""Fuses and reorders adjacent layers, so that fewer loops run over large blobs."""

import dataclasses

from jcaffe.graph.ir import Node, Plan
from jcaffe.graph.names import make_unique_name
from jcaffe.graph.patterns import matches_layer, merge_pairs
from jcaffe.layers.batch_norm import batch_norm
from jcaffe.layers.pooling import pooling
from jcaffe.layers.relu import relu
from jcaffe.layers.scale import scale


def is_channel_scale(node: Node) -> bool:
    """Whether a node is a Scale with a learned factor for each channel."""
    return (
        matches_layer(node, scale) and len(node.bottoms) == node.cfg.axis == node.cfg.num_axes == 1
    )


def fuse_batch_norm_scale(plan: Plan) -> Plan:
    """Fuse each Scale into the preceding BatchNorm. Backward then needs two sums, not four."""

    def merge_pair(first: Node, second: Node) -> list[Node] | None:
        if (
            matches_layer(first, batch_norm)
            and len(first.parameter_refs) == 3
            and is_channel_scale(second)
        ):
            return [
                dataclasses.replace(
                    first,
                    tops=second.tops,
                    parameter_refs=first.parameter_refs + second.parameter_refs,
                )
            ]
        return None

    return merge_pairs(plan, merge_pair)


def move_relu_after_pooling(plan: Plan) -> Plan:
    """Move each ReLU after a following MAX pooling, whose output has fewer elements."""
    values = dict(plan.values)

    def merge_pair(first: Node, second: Node) -> list[Node] | None:
        is_max_pool = (
            matches_layer(second, pooling) and second.cfg.pool == "MAX" and len(second.tops) == 1
        )
        if not (is_max_pool and matches_layer(first, relu) and first.cfg.negative_slope >= 0):
            return None
        intermediate = make_unique_name(second.tops[0], values)
        values[intermediate] = values[second.tops[0]]
        return [
            dataclasses.replace(
                second, bottoms=first.bottoms, tops=(intermediate,), no_gradient=first.no_gradient
            ),
            dataclasses.replace(first, bottoms=(intermediate,), tops=second.tops),
        ]

    return dataclasses.replace(merge_pairs(plan, merge_pair), values=values)
