"""``caffe.Net``: a `jcaffe.Net` that holds its weights and blobs."""

import collections
import dataclasses
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import jcaffe.net
from jcaffe import formats
from jcaffe._utils.garbage_collection import pause_collection
from jcaffe.errors import Error, NetError, format_suggestions
from jcaffe.formats.files import FilePath
from jcaffe.graph import file_usage
from jcaffe.graph import weights as stored_weights
from jcaffe.layers.python import Blob, BlobVec, Instance
from jcaffe.pycaffe import settings
from jcaffe.pycaffe.executor import Executor
from jcaffe.pycaffe.proto.caffe_pb2 import TEST, TRAIN

__all__ = ["TEST", "TRAIN", "Net"]

Arrays = dict[str, np.ndarray]
Names = Sequence[str] | None


class MissingFileError(Error, RuntimeError):
    """A file does not exist. Scripts catch this as `RuntimeError`."""


def require_file(path: FilePath) -> str:
    """Return ``path``, which may be bytes, as a string, or raise `MissingFileError`."""
    name = os.fsdecode(path)
    if not os.path.exists(name):
        raise MissingFileError(f"Could not open file {name}")
    return name


@dataclasses.dataclass(eq=False)
class BuiltInLayer:
    """An entry of `Net.layers`. For a Python layer, the entry is the script's own object."""

    type: str
    blobs: BlobVec


class Net:
    """A net with mutable weights and blobs, as in pycaffe.

    The deprecated form ``Net(network_file, weights, phase)`` is accepted too.

    Args:
        network_file: Path of the net's prototxt.
        phase: ``caffe.TRAIN`` or ``caffe.TEST``.
        level: The level for ``include`` and ``exclude`` rules. Defaults to 0.
        stages: The stages for those rules.
        weights: Path of a weights file. Layers without stored weights use their fillers.
        optimise: If False, disable graph passes and specialized kernels, as in `jcaffe.Net`.

    Attributes:
        blobs: Maps each blob name to its blob, in topological order.
        blob_loss_weights: Maps each blob name to its loss weight.
        params: Maps the name of each layer that has parameters to its blobs.
        layers: Every layer, including inserted Split layers.
        layer_dict: The same layers, by name.
        top_names: Maps each layer name to the names of its tops.
        bottom_names: Maps each layer name to the names of its bottoms.
        inputs: The names of the tops of Input layers.
        outputs: The names of the blobs that no layer consumes.
    """

    @pause_collection()
    def __init__(
        self,
        network_file: FilePath,
        phase: Any,
        level: Any = None,
        stages: Names = None,
        weights: FilePath | None = None,
        *,
        optimise: bool = True,
    ) -> None:
        if isinstance(phase, str | bytes | os.PathLike) and weights is None:
            weights, phase, level = os.fsdecode(phase), level, None
        if not isinstance(phase, numbers.Integral) or phase not in (TRAIN, TEST):
            raise NetError(f"phase must be caffe.TRAIN or caffe.TEST, not {phase!r}")
        settings.initialize_process()
        definition = formats.read_net(require_file(network_file))
        layers = [] if weights is None else formats.read_weights(require_file(weights))
        net = jcaffe.net.Net(
            definition,
            "train" if phase == TRAIN else "test",
            level=level or 0,
            stages=stages or (),
            weights=layers,
            optimise=optimise,
        )
        matched = {} if weights is None else _match_weights(net, layers, weights)
        key = jax.random.key(settings.generate_seed())
        self._attach_executor(
            Executor(
                net, *stored_weights.initialize_missing_weights(net.plan, matched, key, np.float32)
            )
        )

    @classmethod
    def _from_executor(cls, executor: Executor) -> "Net":
        net = cls.__new__(cls)
        net._attach_executor(executor)
        return net

    def _attach_executor(self, executor: Executor) -> None:
        self._executor, blob_graph, ordered = executor, executor.blob_graph, collections.OrderedDict
        nodes, names = executor.nodes, blob_graph.names
        self._layer_names = [node.spec.name for node in nodes]
        self.layers: list[Any] = [
            node.cfg.layer
            if isinstance(node.cfg, Instance)
            else BuiltInLayer(node.spec.type, executor.weights.layers.get(node.name, BlobVec()))
            for node in nodes
        ]
        pairs = list(zip(self._layer_names, self.layers, strict=True))
        self.layer_dict = ordered(pairs)
        self.params = ordered((name, layer.blobs) for name, layer in pairs if layer.blobs)
        self.blobs = ordered((names[version], blob) for version, blob in blob_graph.blobs.items())
        self._blob_names, self._blobs = list(self.blobs), BlobVec(self.blobs.values())
        weights = blob_graph.plan.loss_weights
        self.blob_loss_weights = ordered((names[v], weights.get(v, 0.0)) for v in names)
        self._blob_loss_weights = list(self.blob_loss_weights.values())
        self.top_names = ordered((n.spec.name, [names[v] for v in n.tops]) for n in nodes)
        self.bottom_names = ordered((n.spec.name, [names[v] for v in n.bottoms]) for n in nodes)
        self.inputs = [top for n in nodes if n.layer.type == "Input" for top in n.spec.top]
        consumed = {bottom for node in nodes for bottom in node.bottoms}
        unconsumed = {
            names[v] for node in nodes if node.spec.top for v in node.tops if v not in consumed
        }
        self.outputs = sorted(unconsumed, key=str.encode)
        self._inputs = [self._blob_names.index(name) for name in self.inputs]
        self._outputs = [self._blob_names.index(name) for name in self.outputs]
        self._hooks: dict[str, list[Callable[[int], Any]]] = {}
        # A solver sets this, so that its snapshots do not overwrite the weights that were loaded.
        self._on_load: Callable[[list[str]], None] = lambda paths: None

    def forward(
        self, blobs: Names = None, start: str | None = None, end: str | None = None, **inputs: Any
    ) -> Arrays:
        """Run the forward pass.

        Args:
            blobs: Names of additional blobs to return.
            start: Name of the first layer to run. Defaults to the net's first layer.
            end: Name of the last layer to run, inclusive. Defaults to the net's last layer.
            **inputs: Arrays to copy to the input blobs first, by name: all inputs or none. Each has
                the shape of its blob.

        Returns:
            The data of the outputs, or of the tops of ``end``, and of ``blobs``, by name. The
            arrays are views that later passes overwrite.

        Raises:
            NetError: If a layer name is unknown, or ``inputs`` do not match the input blobs.
        """
        first, last = (
            self._get_layer_index(start, 0),
            self._get_layer_index(end, len(self.layers) - 1),
        )
        requested = self._get_blobs(
            [*(self.outputs if end is None else self.top_names[end]), *(blobs or ())]
        )
        if inputs:
            self._write_blobs("data", inputs, self.inputs, "inputs")
        self._run_layers("forward", range(first, last + 1), list(requested.values()))
        return {name: blob.data for name, blob in requested.items()}

    def backward(
        self, diffs: Names = None, start: str | None = None, end: str | None = None, **tops: Any
    ) -> Arrays:
        """Run the backward pass, and add the gradients to the parameters' diffs.

        Args:
            diffs: Names of additional blobs whose diffs to return.
            start: Name of the layer to start from. Defaults to the net's last layer.
            end: Name of the layer to stop at, inclusive. Defaults to the net's first layer.
            **tops: Arrays to copy to the outputs' diffs first, by name: all outputs or none. Each
                has the shape of its blob.

        Returns:
            The diffs of the inputs, or of the bottoms of ``end``, and of ``diffs``, by name. The
            arrays are views that later passes overwrite.

        Raises:
            NetError: If a layer name is unknown, or ``tops`` do not match the output blobs.
        """
        first, last = (
            self._get_layer_index(end, 0),
            self._get_layer_index(start, len(self.layers) - 1),
        )
        bottoms = self.inputs if end is None else self.bottom_names[end]
        requested = self._get_blobs([*bottoms, *(diffs or ())])
        if tops:
            self._write_blobs("diff", tops, self.outputs, "outputs")
        self._run_layers("backward", range(first, last + 1), list(requested.values()))
        return {name: blob.diff for name, blob in requested.items()}

    def _forward(self, start: int, end: int) -> float:
        """Run the layers with indices ``start`` to ``end``, inclusive, and return their loss."""
        self._run_layers("forward", range(start, end + 1), [])
        return self._executor.compute_loss(start, end + 1)

    def _backward(self, start: int, end: int) -> None:
        self._run_layers("backward", range(end, start + 1), [])

    def _run_layers(self, direction: str, layers: range, requested: list[Blob]) -> None:
        run = getattr(self._executor, direction)
        if not self._hooks:
            run(layers.start, layers.stop, requested)
            return
        for i in layers if direction == "forward" else reversed(layers):
            for hook in self._hooks.get(f"before_{direction}", ()):
                hook(i)
            run(i, i + 1, requested)
            for hook in self._hooks.get(f"after_{direction}", ()):
                hook(i)

    def before_forward(self, hook: Callable[[int], Any]) -> None:
        """Register a hook that runs before each layer's forward pass.

        A net with hooks compiles each layer separately.

        Args:
            hook: Called with the index of the layer.
        """
        self._hooks.setdefault("before_forward", []).append(hook)

    def after_forward(self, hook: Callable[[int], Any]) -> None:
        """Register a hook that runs after each layer's forward pass.

        A net with hooks compiles each layer separately.

        Args:
            hook: Called with the index of the layer.
        """
        self._hooks.setdefault("after_forward", []).append(hook)

    def before_backward(self, hook: Callable[[int], Any]) -> None:
        """Register a hook that runs before each layer's backward pass.

        A net with hooks compiles each layer separately.

        Args:
            hook: Called with the index of the layer.
        """
        self._hooks.setdefault("before_backward", []).append(hook)

    def after_backward(self, hook: Callable[[int], Any]) -> None:
        """Register a hook that runs after each layer's backward pass.

        A net with hooks compiles each layer separately.

        Args:
            hook: Called with the index of the layer.
        """
        self._hooks.setdefault("after_backward", []).append(hook)

    def _get_layer_index(self, layer: str | None, default: int) -> int:
        if layer is None:
            return default
        if layer not in self.layer_dict:
            hint = " It is a blob's name." if layer in self.blobs else ""
            hint += format_suggestions(str(layer), self.layer_dict)
            raise self._make_error(f'the net has no layer "{layer}".{hint}')
        return self._layer_names.index(layer)

    def _top_ids(self, layer: int) -> list[int]:
        return self._get_blob_indices(self._executor.nodes[layer].tops)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._get_blob_indices(self._executor.nodes[layer].bottoms)

    def _get_blob_indices(self, versions: Sequence[str]) -> list[int]:
        return [self._blob_names.index(self._executor.blob_graph.names[v]) for v in versions]

    def _get_blobs(self, names: Sequence[str]) -> dict[str, Blob]:
        return {name: self.blobs[name] for name in names}

    def _write_blobs(
        self, part: str, arrays: Mapping[str, Any], names: list[str], description: str
    ) -> None:
        if arrays.keys() != set(names):
            raise self._make_error(
                f"pass all of the {description}, {names}, or none, not {list(arrays)}"
            )
        for name, array in arrays.items():
            target = getattr(self.blobs[name], part)
            try:
                if np.shape(array)[:1] != target.shape[:1]:
                    raise ValueError("the batch sizes differ")
                target[...] = array
            except ValueError as error:
                raise self._make_error(
                    f'"{name}" has the shape {target.shape}, but was given {np.shape(array)}. '
                    "Reshape the blob first"
                ) from error

    def _make_error(self, text: str) -> NetError:
        return NetError(f"{self._executor.net.definition.source}: {text}")

    def forward_all(self, blobs: Names = None, **inputs: Any) -> Arrays:
        """Run `forward` on any number of items, in batches.

        Args:
            blobs: Names of additional blobs to return.
            **inputs: One array of shape (item count, ...) per input blob, by name.

        Returns:
            Copies of the outputs and of ``blobs``, concatenated along axis 0, by name.
        """
        passes = (self.forward(blobs, **batch) for batch in self._batch(inputs))
        return self._concatenate_batches([_copy_arrays(outputs) for outputs in passes], inputs)

    def forward_backward_all(
        self, blobs: Names = None, diffs: Names = None, **arrays: Any
    ) -> tuple[Arrays, Arrays]:
        """Run `forward` and `backward` on any number of items, in batches.

        Args:
            blobs: Names of additional blobs whose data to return.
            diffs: Names of additional blobs whose diffs to return.
            **arrays: The inputs' data and the outputs' diffs, by name, each of shape (item count,
                ...).

        Returns:
            The results of `forward` and those of `backward`, each concatenated along axis 0.
        """
        if unknown := arrays.keys() - {*self.inputs, *self.outputs}:
            raise self._make_error(f"{sorted(unknown)} are neither inputs nor outputs")
        values, gradients = [], []
        for batch in self._batch(arrays):
            inputs, tops = (
                {n: batch[n] for n in batch if n in s} for s in (self.inputs, self.outputs)
            )
            values.append(_copy_arrays(self.forward(blobs, **inputs)))
            gradients.append(_copy_arrays(self.backward(diffs, **tops)))
        return self._concatenate_batches(values, arrays), self._concatenate_batches(
            gradients, arrays
        )

    def _batch(self, arrays: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Yield batches of the net's batch size, padding the last one with zeros."""
        counts, size = {len(array) for array in arrays.values()}, self._blobs[0].shape[0]
        if len(counts) != 1 or 0 in counts:
            raise self._make_error(
                f"all arrays need the same nonzero number of items, not {sorted(counts)}"
            )
        for i in range(0, counts.pop(), size):
            parts = {name: np.asarray(array[i : i + size]) for name, array in arrays.items()}
            yield {
                name: np.pad(part, [(0, size - len(part)), *[(0, 0)] * (part.ndim - 1)])
                for name, part in parts.items()
            }

    def _concatenate_batches(self, batches: list[Arrays], arrays: Mapping[str, Any]) -> Arrays:
        count, size = len(next(iter(arrays.values()))), self._blobs[0].shape[0]
        concatenated = {}
        for name in batches[0]:
            parts = [np.atleast_1d(batch[name]) for batch in batches]
            is_per_item = all(batch[name].shape[:1] == (size,) for batch in batches)
            concatenated[name] = np.concatenate(parts)[: count if is_per_item else None]
        return concatenated

    def set_input_arrays(self, data: Any, labels: Any) -> None:
        """Set the MemoryData layer's arrays. Each pass reads the next batch, cyclically.

        Args:
            data: An array of shape (N, C, H, W), where N is a multiple of ``batch_size``.
            labels: An array with N labels.

        Raises:
            NetError: If the net has no MemoryData layer.
        """
        feeds = [f for f in self._executor.feeds.values() if f.node.layer.type == "MemoryData"]
        if not feeds:
            raise self._make_error("set_input_arrays() needs a MemoryData layer")
        feeds[0].set_arrays(data, labels)

    _set_input_arrays = set_input_arrays

    def reshape(self) -> None:
        """Propagate the shapes of the inputs to every blob. `forward` does this too."""
        self._executor.reshape()

    def clear_param_diffs(self) -> None:
        """Set the parameters' diffs, which `backward` accumulates into, to zero."""
        self._executor.weights.clear_diffs()

    def copy_from(self, path: FilePath) -> None:
        """Copy stored weights into the blobs of the layers with matching names.

        Args:
            path: Path of a weights file, in protobuf or HDF5 format.
        """
        layers = formats.read_weights(require_file(path))
        values = _match_weights(self._executor.net, layers, path)
        self._on_load([os.fsdecode(path)])
        self._executor.weights.overwrite(values)

    load_hdf5 = copy_from

    def share_with(self, other: "Net") -> None:
        """Share parameter memory with the layers of ``other`` that have matching names.

        Args:
            other: The net whose parameter values are kept.

        Raises:
            WeightsError: If matching layers have blobs of different shapes.
        """
        self._executor.weights.share_with(other._executor.weights)

    def save(self, path: FilePath) -> None:
        """Write the weights as a .caffemodel file.

        Args:
            path: The output path.
        """
        self._executor.net.save(os.fsdecode(path), *self._executor.weights.get_trees())

    def save_hdf5(self, path: FilePath) -> None:
        """Write the weights as an HDF5 file.

        Args:
            path: The output path.
        """
        net = self._executor.net
        file_usage.check_output(net.plan, net.root, os.fsdecode(path))
        layers = stored_weights.to_stored_layers(net.plan, *self._executor.weights.get_trees())
        formats.write_weights(os.fsdecode(path), layers, as_hdf5=True)


def _match_weights(
    net: jcaffe.net.Net, layers: list[formats.StoredLayer], path: FilePath
) -> stored_weights.ValuesByOwner:
    file_usage.check_writers([net.plan], net.root, [os.fsdecode(path)])
    return stored_weights.match_stored_weights(net.plan, layers, os.fsdecode(path), partial=True)


def _copy_arrays(arrays: Arrays) -> Arrays:
    return {name: array.copy() for name, array in arrays.items()}
