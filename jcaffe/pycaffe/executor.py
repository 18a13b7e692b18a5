"""Executes any range of a net's layers on its blobs, forward or backward."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any

from jcaffe.errors import emit_warning
from jcaffe.graph import ParameterTree
from jcaffe.graph.ir import Node
from jcaffe.layers.python import Blob, Instance
from jcaffe.net import Net
from jcaffe.pycaffe import settings
from jcaffe.pycaffe.blob_graph import BlobGraph
from jcaffe.pycaffe.feeds import Feed
from jcaffe.pycaffe.segment import ForwardRecord, Segment
from jcaffe.pycaffe.weights import Weights
from jcaffe.registry import get_keywords
from jcaffe.runtime.cache import ProgramCache
from jcaffe.runtime.partition import partition_plan

Stage = Feed | Instance | Segment


class Executor:
    """The mutable state of a `jcaffe.Net`. ``start`` and ``stop`` are a slice of `nodes`."""

    def __init__(self, net: Net, params: ParameterTree, state: ParameterTree) -> None:
        self.net = net
        self.blob_graph = BlobGraph(net.plan)
        self.nodes = self.blob_graph.plan.nodes
        self.weights = Weights(net.plan, params, state)
        self.feeds = {
            node: Feed(net, node, [self.blob_graph.blobs[top] for top in node.tops])
            for node in self.nodes
            if node.layer.data and not isinstance(node.cfg, Instance)
        }
        self.records: dict[Node, ForwardRecord] = {}  # The last record of each compiled layer.
        self._is_random = any("key" in get_keywords(node.layer.forward) for node in self.nodes)
        self._segments, self._schedules = ProgramCache[Segment](), ProgramCache[list[Stage]]()
        self._segments.entries_per_call = len(partition_plan(self.blob_graph.plan))

    def get_stages(self, start: int, stop: int) -> list[Stage]:
        """Return the stages that execute the layers of a range, in order."""
        return self._schedules.get_or_create(
            (start, stop), lambda: self._build_schedule(start, stop)
        )

    def _build_schedule(self, start: int, stop: int) -> list[Stage]:
        stages: list[Stage] = []
        plan = dataclasses.replace(self.blob_graph.plan, nodes=self.nodes[start:stop])
        for subplan, is_eager, _ in partition_plan(plan):
            # Data layers run first, so that they do not split the compiled program.
            stages += [
                self._get_stage(node) for node in subplan.nodes if is_eager or node.layer.data
            ]
            if compiled := tuple(
                node for node in subplan.nodes if not (is_eager or node.layer.data)
            ):
                stages.append(self._get_segment(compiled))
        return stages

    def _get_segment(self, nodes: Sequence[Node]) -> Segment:
        create = functools.partial(Segment, self.net, self.blob_graph, self.weights, nodes)
        return self._segments.get_or_create(nodes, create)

    def _get_stage(self, node: Node) -> Stage:
        if isinstance(node.cfg, Instance):
            return node.cfg
        return self.feeds.get(node) or self._get_segment((node,))

    def _generate_key(self) -> Any:
        return settings.generate_key() if self._is_random else None

    def reshape(self) -> None:
        """Update the shape of every top from the shapes of its layer's bottoms."""
        for stage in self.get_stages(0, len(self.nodes)):
            if isinstance(stage, Segment):
                stage.reshape()
            elif isinstance(stage, Instance):
                stage.layer.reshape(stage.bottom, stage.top)

    def forward(self, start: int, stop: int, requested: Collection[Blob] = ()) -> None:
        """Run the layers. The data of the ``requested`` blobs is computed eagerly."""
        for stage in self.get_stages(start, stop):
            if isinstance(stage, Segment):
                self.store_record(stage, stage.forward(self._generate_key(), requested))
            else:
                stage.forward()

    def compute_loss(self, start: int, stop: int) -> float:
        """Return the sum of the layers' tops, weighted by their loss weights."""
        weights, blobs = self.blob_graph.plan.loss_weights, self.blob_graph.blobs
        tops = (top for node in self.nodes[start:stop] for top in node.tops if top in weights)
        return sum(weights[top] * float(blobs[top].data.sum()) for top in tops)

    def store_record(self, segment: Segment, record: ForwardRecord) -> None:
        """Store ``record`` for the next backward pass through ``segment``."""
        self.records.update(dict.fromkeys(segment.nodes, record))

    def backward(self, start: int, stop: int, requested: Collection[Blob] = ()) -> None:
        """Run the backward pass. The diffs of the ``requested`` blobs are computed eagerly."""
        for stage in reversed(self.get_stages(start, stop)):
            if isinstance(stage, Segment):
                # A script may have run subranges of these layers, and modified blobs in between.
                groups = itertools.groupby(stage.nodes, self.records.get)
                for record, nodes in reversed([(record, tuple(nodes)) for record, nodes in groups]):
                    self._backward_segment(nodes, record, requested)
            elif isinstance(stage, Instance):
                self._backward_python(stage, requested)

    def _backward_segment(
        self, nodes: Sequence[Node], record: ForwardRecord | None, requested: Collection[Blob]
    ) -> None:
        segment = self._get_segment(nodes)
        record = record or ForwardRecord(
            segment, *self.weights.get_trees(), segment.read_inputs(), self._generate_key()
        )
        segment.backward(record, requested)

    def _backward_python(self, instance: Instance, requested: Collection[Blob]) -> None:
        node = next(node for node in self.nodes if node.cfg is instance)
        if node in self.blob_graph.propagate_down:
            propagate_down = list(self.blob_graph.propagate_down[node])
            instance.layer.backward(instance.top, propagate_down, instance.bottom)
        elif requested and node.bottoms and any(top.diff.any() for top in instance.top):
            emit_warning(
                f"{node.location}: as in Caffe, its backward is skipped, so its bottoms' diffs are "
                "not computed. To compute them, set force_backward: true in the net"
            )
