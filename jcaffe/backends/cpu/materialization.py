"""Selects the blobs that a CPU program materializes in memory instead of recomputing.

Without barriers, XLA duplicates cheap arithmetic into every loop that reads its result. It then
keeps both a convolution's output and the ReLU's, or repeats a pooling inside the next layer's loop.
"""

import dataclasses

from jcaffe.graph.ir import Node, Plan
from jcaffe.graph.patterns import find_consumers, matches_layer
from jcaffe.layers.batch_norm import batch_norm
from jcaffe.layers.concat import concat
from jcaffe.layers.convolution import convolution, deconvolution
from jcaffe.layers.eltwise import eltwise
from jcaffe.layers.lrn import lrn
from jcaffe.layers.pooling import pooling
from jcaffe.layers.relu import relu
from jcaffe.layers.scale import scale

WINDOWED_LAYERS = (convolution, deconvolution, pooling, lrn)


def insert_materialization_barriers(plan: Plan, *, is_inference: bool = False) -> Plan:
    """Materialize the tops of windowed layers, after any ReLU, and the gradients of those tops.

    A ReLU after BatchNorm is not materialized, since it can be recomputed from BatchNorm's input.
    A Concat that feeds another is materialized, with its gradient. Otherwise each loop in a dense
    block reads all the earlier parts, and the program grows with the square of the block's depth.
    """
    consumers = find_consumers(plan)
    batch_norm_tops = {
        node.tops[0] for node in plan.nodes if not is_inference and matches_layer(node, batch_norm)
    }
    fusible_layers = (relu, batch_norm, scale, eltwise) if is_inference else (relu,)

    def mark_node(node: Node) -> Node:
        if matches_layer(node, relu) and node.bottoms[0] not in batch_norm_tops:
            call = node.call._replace(materialize_tops=True)
        elif matches_layer(node, *WINDOWED_LAYERS):
            consumer, *others = consumers[node.tops[0]] or [None]
            is_pooled = matches_layer(node, convolution) and matches_layer(consumer, pooling)
            should_materialize = bool(others) or not (
                is_pooled or matches_layer(consumer, *fusible_layers)
            )
            call = node.call._replace(
                materialize_tops=should_materialize, materialize_gradients=True
            )
        elif matches_layer(node, concat) and any(
            matches_layer(consumer, concat) for consumer in consumers[node.tops[0]]
        ):
            call = node.call._replace(materialize_tops=True, materialize_gradients=True)
        else:
            return node
        return dataclasses.replace(node, call=call)

    return dataclasses.replace(plan, nodes=tuple(map(mark_node, plan.nodes)))
