"""Caffe's view of a plan: with Split layers, and one blob per chain of in-place layers.

A plan assigns each name once. Such a name is called a version here, and several versions can share
one `Blob`.
"""

import collections
import dataclasses
import itertools
from collections.abc import Container

from jcaffe import registry
from jcaffe.graph import Plan
from jcaffe.graph.builder import AUTOMATIC_TOP_NAME
from jcaffe.graph.ir import Node
from jcaffe.graph.names import make_unique_name
from jcaffe.layers.python import Blob, Instance
from jcaffe.schema import LayerParameter

VIEW_TYPES = ("Split", "Flatten", "Reshape")  # Their tops share the bottom's data.


class BlobGraph:
    """The blobs of a net and the layers that connect them.

    Attributes:
        plan: The plan with Split layers inserted, so that each version has at most one consumer.
        split_sources: Maps each top of an inserted Split to the version that it copies.
        blobs: Maps each version to its blob.
        names: Maps each version to the name of its blob.
        computed: The versions that are not tops of data layers.
    """

    def __init__(self, plan: Plan) -> None:
        self.split_sources: dict[str, str] = {}
        self.plan = self._insert_splits(plan)
        self.blobs: dict[str, Blob] = {}
        self.names: dict[str, str] = {}
        blobs_by_name: dict[str, Blob] = {}
        for node in self.plan.nodes:
            for i, (top, name) in enumerate(itertools.zip_longest(node.tops, node.spec.top)):
                self.names[top] = name or AUTOMATIC_TOP_NAME
                self.blobs[top] = blobs_by_name[name or top] = blobs_by_name.get(
                    name
                ) or self._create_blob(node, i)
            if isinstance(node.cfg, Instance):
                node.cfg.bottom[:] = (self.blobs[bottom] for bottom in node.bottoms)
                node.cfg.top[:] = (self.blobs[top] for top in node.tops)
        for version, weight in self.plan.loss_weights.items():
            self.blobs[version].gradients.fill = weight
        self.computed = {top for n in self.plan.nodes if not n.layer.data for top in n.tops}
        self.propagate_down = _compute_propagate_down(self.plan)

    def get_source_version(self, version: str) -> str:
        """Return the name of ``version`` in the plan without Split layers."""
        return self.split_sources.get(version, version)

    def _create_blob(self, node: Node, index: int) -> Blob:
        # A Python layer may have filled its tops in `setup`.
        blob = node.cfg.top[index] if isinstance(node.cfg, Instance) else Blob()
        blob.reshape(*self.plan.shapes[node.tops[index]])
        if node.layer.type in VIEW_TYPES:
            bottom = self.blobs[node.bottoms[0]]
            blob.values = bottom.values
            if node.layer.type != "Split" and not any(node.loss_weights):
                blob.gradients = bottom.gradients
        return blob

    def _insert_splits(self, plan: Plan) -> Plan:
        consumer_counts = collections.Counter(
            bottom for node in plan.nodes for bottom in node.bottoms
        )
        values, nodes = dict(plan.values), []
        used_names = {name for node in plan.nodes for name in (node.name, *node.spec.top)}
        unused_copies: dict[str, collections.deque[str]] = {}
        for node in plan.nodes:
            weights, splits = list(node.loss_weights), []
            for i, top in enumerate(node.tops):
                # The loss counts as a consumer only if the prototxt sets `loss_weight`.
                weight = weights[i] if i < len(node.spec.loss_weight) else 0.0
                count = consumer_counts[top] + bool(weight)
                if count > 1:
                    splits.append(
                        split := _make_split_node(node, i, count, weight, values, used_names)
                    )
                    used_names.update((split.name, *split.spec.top))
                    weights[i] -= weight
                    unused_copies[top] = collections.deque(split.tops[bool(weight) :])
                    self.split_sources.update(dict.fromkeys(split.tops, top))
                    values.update(dict.fromkeys(split.tops, values[top]))
            bottoms = tuple(
                unused_copies[b].popleft() if b in unused_copies else b for b in node.bottoms
            )
            nodes.append(dataclasses.replace(node, bottoms=bottoms, loss_weights=tuple(weights)))
            nodes.extend(splits)
        return dataclasses.replace(plan, nodes=tuple(nodes), values=values)


def _make_split_node(
    producer: Node,
    index: int,
    count: int,
    loss_weight: float,
    versions: Container[str],
    used_names: Container[str],
) -> Node:
    stem = f"{producer.spec.top[index]}_{producer.spec.name}_{index}_split"
    name = make_unique_name(stem, used_names)
    names = tuple(make_unique_name(f"{stem}_{i}", used_names) for i in range(count))
    return Node(
        name,
        registry.BoundLayer(registry.get("Split"), None, num_tops=count),
        (producer.tops[index],),
        tuple(
            make_unique_name(f"{producer.tops[index]}(copy {i})", versions) for i in range(count)
        ),
        loss_weights=(loss_weight, *[0.0] * (count - 1)),
        spec=LayerParameter(name=name, type="Split", top=names),
    )


def _compute_propagate_down(plan: Plan) -> dict[Node, list[bool]]:
    """Map each node whose backward Caffe would call to its ``propagate_down`` flags."""
    if plan.force_backward:
        return {node: [True] * len(node.bottoms) for node in plan.nodes}
    trainable: set[str] = set()  # Versions that depend on a trainable parameter.
    flags = {}
    for node in plan.nodes:
        needs_gradient = [bottom in trainable for bottom in node.bottoms]
        if any(needs_gradient) or any(ref.lr_mult for ref in node.parameter_refs):
            trainable.update(node.tops)
            flags[node] = list(node.spec.propagate_down or needs_gradient)
    in_loss = set(plan.loss_weights)
    for node in reversed(plan.nodes):
        if node in flags and in_loss.isdisjoint(node.tops):
            del flags[node]
        in_loss.update(itertools.compress(node.bottoms, flags.get(node, ())))
    return flags
