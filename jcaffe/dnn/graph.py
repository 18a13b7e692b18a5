"""OpenCV's view of a Caffe model: layer names, ids and weights, before shape inference."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jcaffe import formats
from jcaffe.errors import NetError, SourceLocation, add_error_location
from jcaffe.formats import file_types
from jcaffe.formats.document import LAYER_FIELDS, Document
from jcaffe.formats.files import annotate_read_errors, decode_text, read_bytes
from jcaffe.formats.weights import group_layers_by_name
from jcaffe.graph import Shape
from jcaffe.graph.phase_rules import is_layer_included
from jcaffe.layers.input import InputParameter
from jcaffe.registry import Catalog
from jcaffe.schema import LayerParameter
from jcaffe.schema.limits import MAX_PROTOTXT_BYTES


def as_mat(array: Any) -> np.ndarray:
    """Return a float32 copy of ``array`` with at least two axes, like an OpenCV matrix."""
    mat = np.array(array, np.float32, order="C")
    return mat.reshape(-1, 1) if mat.ndim < 2 else mat


@dataclasses.dataclass(eq=False)
class Layer:
    """The result of ``getLayer``. Assigning to ``blobs`` replaces the layer's weights."""

    name: str
    type: str
    graph: "Graph" = dataclasses.field(repr=False)
    index: int = dataclasses.field(default=-1, repr=False)  # Index into `Graph.specs`.
    tops: slice = dataclasses.field(default_factory=lambda: slice(None), repr=False)

    @property
    def blobs(self) -> tuple[np.ndarray, ...]:
        mats = [as_mat(blob.data) for blob in self.graph.blobs.get(self.index, ())]
        if self.type == "InnerProduct":  # Its bias is a row, where other layers' are columns.
            mats[1:] = [bias.reshape(1, -1) for bias in mats[1:]]
        return tuple(mats)

    @blobs.setter
    def blobs(self, arrays: Sequence[Any]) -> None:
        self.graph.blobs[self.index] = [formats.StoredBlob(as_mat(array)) for array in arrays]
        self.graph.assigned.add(self.index)
        self.graph.revision += 1

    def outputNameToIndex(self, outputName: str) -> int:
        """For layer 0, return the index of the input ``outputName``, or -1. Otherwise return 0."""
        inputs = list(self.graph.inputs)
        return 0 if self.index >= 0 else inputs.index(outputName) if outputName in inputs else -1


class Graph:
    """The layers of the TEST phase. ``layers[0]`` represents all the inputs."""

    def __init__(self, prototxt: str | bytes, weights: str | bytes | None, optimise: bool) -> None:
        self.optimise = optimise
        self.source = prototxt if isinstance(prototxt, str) else "the prototxt buffer"
        with annotate_read_errors(prototxt, file_types.NET, self.source):
            text = decode_text(read_bytes(prototxt, MAX_PROTOTXT_BYTES))
            self._document = Document(text, self.source)
            self.definition = self._document.parse_net()
        # Indices are negative, because upgrading a net can prepend an Input layer.
        numbered = enumerate(self.definition.layer, -len(self.definition.layer))
        self._indices = [index for index, spec in numbered if self._is_kept(spec)]
        self.specs = [self.definition.layer[index] for index in self._indices]
        # Assigning blobs rebuilds the net, which must keep its layers and its custom classes.
        self.catalog = Catalog()
        self.catalog.capture_types(self.specs)
        self.classes: dict[str, type] | None = None

        self.inputs: dict[str, Shape] = {}
        self.layers = [Layer("_input", "", self)]
        self.unconnected: list[int] = []
        self._list_layers()
        if len(self.layers) == 1:
            raise NetError(f"{self.source}: the net has no layers to run in the TEST phase")
        self.ids = {layer.name: id for id, layer in enumerate(self.layers)}

        self.weights_source = "the weights buffer" if isinstance(weights, bytes) else weights
        self.stored = [] if weights is None else formats.read_weights(weights)
        self.blobs = self._match_stored_blobs()
        self.assigned: set[int] = set()
        self.revision = 0

    def _is_kept(self, spec: LayerParameter) -> bool:
        state = dataclasses.replace(self.definition.state, phase="TEST", level=0)
        with add_error_location(SourceLocation(self.source, spec.line, spec.name, spec.type)):
            kept = is_layer_included(spec, state)
            if kept and spec.parse_error:
                raise ValueError(spec.parse_error)
        return kept

    def _list_layers(self) -> None:
        name_counts: collections.Counter[str] = collections.Counter()
        producers: dict[str, int] = {}
        consumed: set[int | None] = set()
        for index, spec in enumerate(self.specs):
            consumed.update(producers.get(bottom) for bottom in spec.bottom)
            if not spec.bottom and spec.type != "Parameter":
                shapes = [shape.dim for shape in spec.get_block(InputParameter).shape] or [()]
                self.inputs.update(zip(spec.top, shapes * len(spec.top), strict=False))
                continue
            # OpenCV creates one layer per top of a Convolution, named after that top.
            parts = [(spec.name, slice(None))]
            if spec.type == "Convolution":
                parts = [(top, slice(i, i + 1)) for i, top in enumerate(spec.top)]
            for name, tops in parts:
                producers.update(dict.fromkeys(spec.top[tops], len(self.layers)))
                unique_name = f"{name}_{name_counts[name]}" if name_counts[name] else name
                name_counts[name] += 1
                self.layers.append(Layer(unique_name, spec.type, self, index, tops))
        self.unconnected = [id for id in range(1, len(self.layers)) if id not in consumed]

    def _match_stored_blobs(self) -> dict[int, list[formats.StoredBlob]]:
        """Return each layer's stored blobs. Layers with the same name are matched in order."""
        stored_by_name = group_layers_by_name(self.stored)
        pairs = enumerate(stored_by_name.get(spec.name) for spec in self.specs)
        return {index: queue.pop(0).blobs for index, queue in pairs if queue}

    def parse_message(self, index: int) -> Any:
        """Return a layer's protobuf message, which records the fields that the prototxt sets."""
        section = self._document.root.get_children(*LAYER_FIELDS)[self._indices[index]]
        return self._document.parse_layer(section).message
