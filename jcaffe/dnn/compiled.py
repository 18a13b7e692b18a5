"""Builds a `jcaffe.Net` from a `Graph`, once the first inputs determine the shapes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from jcaffe._utils.garbage_collection import pause_collection
from jcaffe.dnn import custom
from jcaffe.dnn.graph import Graph, Layer, as_mat
from jcaffe.dnn.registered import CLASSES
from jcaffe.errors import NetError, format_suggestions
from jcaffe.formats import StoredBlob, StoredLayer
from jcaffe.frontend import Runner, prepare_process
from jcaffe.graph import Node, Shape, file_usage, weights
from jcaffe.layers.forks.prior_box import PriorBoxParameter
from jcaffe.net import Net
from jcaffe.passes.prune import prune_plan
from jcaffe.registry import get_keywords


class CompiledNet:
    """A net with its weights, ready to run on inputs of any shape."""

    @pause_collection()
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        prepare_process()
        self.graph, self.revision = graph, graph.revision
        specs, engines = list(graph.specs), _choose_engines(graph)
        classes = graph.classes
        if classes is None:  # As in OpenCV, registered classes are resolved at the first pass.
            classes = {layer_type: stack[-1] for layer_type, stack in CLASSES.items() if stack}
        for index, spec in enumerate(specs):
            if spec.bottom and spec.type in classes:
                fields = custom.flatten_fields(graph.parse_message(index))
                blobs = tuple(as_mat(blob.data) for blob in graph.blobs.get(index, ()))
                specs[index] = custom.replace_layer(spec, classes[spec.type](fields, blobs))
                engines[spec.name] = custom.ENGINE
        definition = dataclasses.replace(graph.definition, layer=tuple(specs))
        assigned = [StoredLayer(specs[i].name, graph.blobs[i]) for i in graph.assigned if i >= 0]
        self.net = Net(
            definition,
            shapes=shapes,
            engines=engines,
            weights=[*assigned, *graph.stored],
            catalog=graph.catalog,
            optimise=graph.optimise,
        )
        graph.catalog, graph.classes = self.net.catalog, classes
        self.plan = self.net.plan
        file_usage.check_writers([self.plan], self.net.root, [graph.weights_source])
        source = graph.weights_source or f"{graph.source} (read without a caffeModel)"
        advice = "Assign them to getLayer(name).blobs before the first pass"
        matched = weights.match_stored_weights(
            self.plan, self._merge_stored_layers(), source, partial=False, advice=advice
        )
        is_random = any("key" in get_keywords(node.layer.forward) for node in self.plan.nodes)
        uses_fillers = any(ref.owner not in matched for ref in self.plan.parameter_refs)
        self._key = jax.random.key(0) if is_random or uses_fillers else None
        self._params, self._state = weights.initialize_missing_weights(
            self.plan,
            matched,
            self._key,  # type: ignore[arg-type]
            np.float32,
        )
        self.runner = Runner(self.net, declared_shapes=graph.inputs)
        self._producers = {top: node for node in self.plan.nodes for top in node.tops}
        self.output_blobs = [self.get_tops(graph.layers[id])[0] for id in graph.unconnected]
        self._required_inputs: dict[str, frozenset[str]] = {}

    def _merge_stored_layers(self) -> list[StoredLayer]:
        """Return the stored layers, with the blobs that the script assigned substituted."""
        graph, layers = self.graph, []
        for index, blobs in sorted(graph.blobs.items()):
            if index >= 0:
                node = self.plan.nodes[index]
                reshaped = (
                    _reshape_assigned_blobs(node, blobs) if index in graph.assigned else blobs
                )
                layers.append(StoredLayer(node.spec.name, reshaped))
        names = {spec.name for spec in graph.specs}
        return layers + [layer for layer in graph.stored if layer.name not in names]

    def get_tops(self, layer: Layer) -> tuple[str, ...]:
        """Return the tops of ``layer``, or its bottoms if it has none, like Silence."""
        if layer.index < 0:
            return tuple(self.plan.inputs.values())
        node = self.plan.nodes[layer.index]
        return node.tops[layer.tops] or node.bottoms

    def resolve_name(self, name: str) -> tuple[str, ...]:
        """Return the tops of the layer ``name``, or else the blob ``name``."""
        graph = self.graph
        if name in graph.ids:
            return self.get_tops(graph.layers[graph.ids[name]])
        if name in self.plan.shapes:
            return (name,)
        for node in self.plan.nodes:  # Match a Convolution by its name in the prototxt.
            if node.name == name and node.tops:
                return node.tops
        hint = format_suggestions(name, [*graph.ids, *self.plan.shapes])
        raise NetError(f'{graph.source}: the net has no layer or blob "{name}".{hint}')

    def get_required_inputs(self, blob: str) -> frozenset[str]:
        """Return the names of the inputs that ``blob`` depends on."""
        if blob not in self._required_inputs:
            used_inputs = prune_plan(self.plan, (), [blob]).inputs
            self._required_inputs[blob] = frozenset(
                n for n, b in self.plan.inputs.items() if b in used_inputs
            )
        return self._required_inputs[blob]

    def run_forward(
        self, inputs: Mapping[str, np.ndarray], blobs: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Run one forward pass, and return ``blobs`` in OpenCV's shapes."""
        outputs, self._state = self.runner(self._params, self._state, inputs, blobs, self._key)
        for blob, value in outputs.items():
            node = self._producers.get(blob)
            if node and node.layer.type == "DetectionOutput" and len(node.tops) == 1:
                batch_size = len(next(iter(inputs.values())))
                outputs[blob] = _format_detections(value, node.cfg.keep_top_k * batch_size)
        return outputs


def _choose_engines(graph: Graph) -> dict[str, str]:
    """Select OpenCV's PriorBox, except for TextBoxes++ or if the script set another default."""
    specs = [spec for spec in graph.specs if spec.type == "PriorBox"]
    if not specs or any(spec.get_block(PriorBoxParameter).denser_prior_boxes for spec in specs):
        return {}
    return {"PriorBox": "opencv"} if graph.catalog.get_layer(specs[0]).select_engine else {}


def _reshape_assigned_blobs(node: Node, blobs: list[StoredBlob]) -> list[StoredBlob]:
    """Reshape assigned blobs as OpenCV does: axes of size 1 are ignored and a bias is optional."""
    refs = node.saved_refs
    if blobs and [ref.name for ref in refs[len(blobs) :]] == ["bias"]:
        blobs = [*blobs, StoredBlob(np.zeros(refs[-1].shape, np.float32))]

    def reshape_blob(blob: StoredBlob, shape: Shape) -> StoredBlob:
        squeezed = tuple(size for size in shape if size != 1)
        is_compatible = blob.data.size == math.prod(shape) and blob.data.squeeze().shape == squeezed
        return StoredBlob(blob.data.reshape(shape)) if is_compatible else blob

    reshaped = [reshape_blob(blob, ref.shape) for blob, ref in zip(blobs, refs, strict=False)]
    return reshaped + blobs[len(refs) :]


def _format_detections(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Sort DetectionOutput's rows in OpenCV's order, and zero-pad them to ``row_count`` rows."""
    detections = rows[0, 0][rows[0, 0, :, 1] >= 0]  # SSD reports no detections with class -1.
    padded = np.zeros((1, 1, max(row_count, len(detections), 1), 7), np.float32)
    padded[0, 0, : len(detections)] = detections[np.lexsort((-detections[:, 2], detections[:, 0]))]
    return padded
