"""``cv2.dnn.Net``, for a Caffe model."""

import importlib
import operator
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jcaffe.dnn.native import raises_cv2_error
from jcaffe.errors import NetError, format_suggestions, import_optional_module

if TYPE_CHECKING:
    from jcaffe.dnn.compiled import CompiledNet
    from jcaffe.dnn.graph import Graph, Layer


class Net:
    """A Caffe model with the interface of ``cv2.dnn.Net``. Create one with `readNetFromCaffe`.

    Layer ids start at 1. Layer 0 represents the inputs.

    Args:
        graph: The parsed model.
    """

    def __init__(self, graph: "Graph") -> None:
        self._graph = graph
        self._compiled: CompiledNet | None = None
        self._inputs: dict[str, np.ndarray] = {}
        # Scripts request blobs one at a time, so a pass also computes those that were requested
        # after the previous `setInput`. Each is cached until it has been returned once.
        self._cached_outputs: dict[str, np.ndarray] = {}
        self._requested: set[str] = set()
        self._previously_requested: set[str] = set()
        self._seconds = 0.0

    @raises_cv2_error
    def setInput(self, blob: Any, name: str = "", scalefactor: float = 1.0, mean: Any = 0) -> None:
        """Set an input to a copy of ``(blob - mean) * scalefactor``.

        Args:
            blob: A numeric array, usually of shape (N, C, H, W).
            name: The name of the input. Defaults to the first input.
            scalefactor: The factor applied after the mean is subtracted.
            mean: One value per channel. As in OpenCV, a scalar applies to channel 0 only.

        Raises:
            NetError: If ``name`` is unknown, or ``blob`` is empty or not numeric.
        """
        inputs = self._graph.inputs
        name = name or next(iter(inputs), "")
        if name not in inputs:
            hint = format_suggestions(name, inputs) or f" The inputs are: {', '.join(inputs)}."
            raise NetError(f'{self._graph.source}: the net has no input "{name}".{hint}')
        array = np.asarray(blob.get() if type(blob).__name__ == "UMat" else blob)
        if array.dtype.kind not in "buif" or not array.size:
            raise NetError(
                f'{self._graph.source}: "{name}" needs an array of numbers, not {blob!r}'
            )
        value = np.array(array, np.float32, order="C", ndmin=1)
        if np.any(mean) and value.ndim > 1:
            for channel, channel_mean in enumerate(np.ravel(mean)[: value.shape[1]]):
                value[:, channel] -= np.float32(channel_mean)
        if scalefactor != 1:
            value *= np.float32(scalefactor)
        self._inputs[name], self._cached_outputs = value, {}
        if self._requested:
            self._previously_requested, self._requested = self._requested, set()

    @raises_cv2_error
    def forward(self, outputName: Any = "", outBlobNames: Sequence[str] | None = None) -> Any:
        """Compute the first top of one or several layers.

        Args:
            outputName: A layer name or a list of names. Defaults to the last layer. A name that
                matches no layer may be a blob name.
            outBlobNames: A list of names, as an alternative to ``outputName``.

        Returns:
            An array with at least two axes, or a tuple of arrays for a list of names. Later passes
            do not modify them.

        Raises:
            NetError: If a name is unknown, or a required input is not set.
        """
        names = outputName if outBlobNames is None else outBlobNames
        if names is None or isinstance(names, str):
            return self.forward([names or ""])[0]
        return self._fetch_blobs([self._resolve_name(name)[0] for name in names or [""]])

    @raises_cv2_error
    def forwardAndRetrieve(self, outBlobNames: Sequence[str]) -> tuple[Any, ...]:
        """Compute all tops of several layers.

        Args:
            outBlobNames: The layer names.

        Returns:
            For each name, a tuple of that layer's tops.
        """
        groups = [self._resolve_name(name) for name in outBlobNames]
        arrays = iter(self._fetch_blobs([blob for group in groups for blob in group]))
        return tuple(tuple(next(arrays) for _ in group) for group in groups)

    def _get_compiled_net(self) -> "CompiledNet":
        if self._compiled is None or self._compiled.revision != self._graph.revision:
            if not self._inputs:
                raise NetError(f"{self._graph.source}: call setInput before forward")
            shapes = {name: value.shape for name, value in self._inputs.items()}
            compiled = importlib.import_module("jcaffe.dnn.compiled")
            self._compiled, self._cached_outputs = compiled.CompiledNet(self._graph, shapes), {}
        return self._compiled

    def _resolve_name(self, name: str) -> tuple[str, ...]:
        compiled = self._get_compiled_net()
        return compiled.resolve_name(name) if name else compiled.get_tops(self._graph.layers[-1])

    def _fetch_blobs(self, blobs: list[str]) -> tuple[np.ndarray, ...]:
        compiled, input_names = self._get_compiled_net(), self._inputs.keys()
        if not self._cached_outputs.keys() >= set(blobs):
            for blob in blobs:
                for name in compiled.get_required_inputs(blob) - input_names:
                    raise NetError(f'{self._graph.source}: call setInput for the input "{name}"')
            prefetched = self._previously_requested - self._requested
            if not set(compiled.output_blobs).isdisjoint(blobs):
                prefetched = prefetched.union(compiled.output_blobs)
            requested = {
                *blobs,
                *(blob for blob in prefetched if compiled.get_required_inputs(blob) <= input_names),
            }
            start = time.perf_counter()
            self._cached_outputs = compiled.run_forward(self._inputs, sorted(requested))
            self._seconds = time.perf_counter() - start
        arrays = [np.array(self._cached_outputs[blob], order="C") for blob in blobs]
        for blob in blobs:
            self._cached_outputs.pop(blob, None)
        self._requested.update(blobs)
        return tuple(array.reshape(-1, 1) if array.ndim < 2 else array for array in arrays)

    def empty(self) -> bool:
        """Report whether the net has no layers.

        Returns:
            Always False, because reading a net without layers raises an error.
        """
        return len(self._graph.layers) == 1

    def getLayerNames(self) -> tuple[str, ...]:
        """List the layer names.

        Returns:
            The names in order of id, starting at id 1.
        """
        return tuple(layer.name for layer in self._graph.layers[1:])

    def getLayerTypes(self) -> tuple[str, ...]:
        """List the layer types that the net uses.

        Returns:
            The distinct type names, sorted.
        """
        return tuple(sorted({layer.type or "__NetInputLayer__" for layer in self._graph.layers}))

    def getLayersCount(self, layerType: str) -> int:
        """Count the layers of a type.

        Args:
            layerType: The type name.

        Returns:
            The number of layers.
        """
        return sum(layer.type == layerType for layer in self._graph.layers)

    def getUnconnectedOutLayers(self) -> np.ndarray:
        """List the layers whose tops no other layer consumes.

        Returns:
            Their ids, as a 1-D int32 array.
        """
        return np.array(self._graph.unconnected, np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        """List the layers whose tops no other layer consumes.

        Returns:
            Their names.
        """
        return tuple(self._graph.layers[id].name for id in self._graph.unconnected)

    def getLayerId(self, layer: str) -> int:
        """Look up the id of a layer.

        Args:
            layer: The layer name.

        Returns:
            The id, or -1 if no layer has that name.
        """
        return self._graph.ids.get(layer, -1)

    @raises_cv2_error
    def getLayer(self, layerId: int | str = -1, layerName: str | None = None) -> "Layer":
        """Look up a layer.

        Args:
            layerId: The id or the name of the layer.
            layerName: The name, as an alternative to ``layerId``.

        Returns:
            An object with ``name``, ``type`` and ``blobs``. Assigning to ``blobs`` replaces the
            layer's weights.

        Raises:
            NetError: If the layer does not exist.
        """
        graph, requested = self._graph, layerName or layerId
        id = self.getLayerId(requested) if isinstance(requested, str) else operator.index(requested)
        if not 0 <= id < len(graph.layers):
            hint = format_suggestions(str(requested), graph.ids)
            raise NetError(f"{graph.source}: the net has no layer {requested!r}.{hint}")
        return graph.layers[id]

    @raises_cv2_error
    def getParam(self, layer: int | str, numParam: int = 0) -> np.ndarray:
        """Read one parameter blob of a layer.

        Args:
            layer: The id or the name of the layer.
            numParam: The index of the blob.

        Returns:
            A float32 copy of the blob, with at least two axes.
        """
        return self._get_layer_blobs(layer, numParam)[numParam]

    @raises_cv2_error
    def setParam(self, layer: int | str, numParam: int, blob: Any) -> None:
        """Replace one parameter blob of a layer.

        Args:
            layer: The id or the name of the layer.
            numParam: The index of the blob.
            blob: The new values, with the blob's shape apart from axes of size 1.
        """
        blobs = self._get_layer_blobs(layer, numParam)
        blobs[numParam] = blob
        self.getLayer(layer).blobs = blobs

    def _get_layer_blobs(self, layer: int | str, index: int) -> list[np.ndarray]:
        blobs = list(self.getLayer(layer).blobs)
        if not 0 <= index < len(blobs):
            raise NetError(f"{self._graph.source}: layer {layer!r} has no blob with index {index}")
        return blobs

    def getPerfProfile(self) -> tuple[int, np.ndarray]:
        """Get the duration of the last forward pass, in ``cv2.getTickFrequency()`` units.

        OpenCV reports 0 for a layer that is fused into another. Here, all layers are fused into the
        last one.

        Returns:
            The total, and an array of shape (layer count,) with the duration of each layer.
        """
        ticks = round(self._seconds * import_optional_module("cv2", "images").getTickFrequency())
        by_layer = np.zeros(len(self._graph.layers) - 1)
        by_layer[-1] = ticks
        return ticks, by_layer

    def setPreferableBackend(self, backendId: int) -> None:
        """Do nothing. The net runs on JAX's default device.

        Args:
            backendId: Ignored.
        """

    def setPreferableTarget(self, targetId: int) -> None:
        """Do nothing. The net runs on JAX's default device, in float32.

        Args:
            targetId: Ignored.
        """

    def enableFusion(self, fusion: bool) -> None:
        """Do nothing. The tops of all layers are always available.

        Args:
            fusion: Ignored.
        """

    def enableWinograd(self, useWinograd: bool) -> None:
        """Do nothing. jcaffe selects each convolution's algorithm.

        Args:
            useWinograd: Ignored.
        """
