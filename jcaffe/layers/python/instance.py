"""The base class of Python layers, and one instance of such a class within a net."""

import functools
import importlib
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from jcaffe.layers.python.blob import Blob, BlobVec
from jcaffe.layers.python.memory import Memory, Shape
from jcaffe.registry.host import MAX_PENDING_PASSES
from jcaffe.schema import LayerParameter


class Layer:
    """``caffe.Layer``. A subclass modifies the blobs that are passed to its methods.

    Args:
        definition: Unused. Caffe passes the layer's definition, and some subclasses forward it.

    Attributes:
        param_str: The text in ``python_param``.
    """

    type = "Python"
    param_str = ""
    _initial_phase = 1

    def __init__(self, definition: Any = None) -> None:
        """Accept and ignore ``definition``."""

    @functools.cached_property
    def phase(self) -> int:
        """0 for TRAIN, 1 for TEST."""
        return self._initial_phase

    @functools.cached_property
    def blobs(self) -> BlobVec:
        """The learnable blobs, which `setup` creates with ``self.blobs.add_blob(*dims)``."""
        return BlobVec()

    def setup(self, bottom: BlobVec, top: BlobVec) -> None:
        """Initialize the layer. It runs once, when the net is built.

        Args:
            bottom: The input blobs, in their declared shapes.
            top: The output blobs.
        """

    def reshape(self, bottom: BlobVec, top: BlobVec) -> None:
        """Set the shapes of the tops. It runs after `setup`, and before every `forward`.

        Args:
            bottom: The input blobs.
            top: The output blobs, to be resized with ``top[i].reshape(*dims)``.
        """

    def forward(self, bottom: BlobVec, top: BlobVec) -> None:
        """Compute the tops.

        Args:
            bottom: The input blobs.
            top: The output blobs, whose ``data`` is to be written.
        """
        raise ValueError(f"{self.__class__.__name__} has no forward method")

    def backward(self, top: BlobVec, propagate_down: Sequence[bool], bottom: BlobVec) -> None:
        """Compute the bottoms' gradients, and add to the ``diff`` of each of `blobs`.

        Args:
            top: The output blobs, with their gradients in ``diff``.
            propagate_down: Whether each bottom requires a gradient.
            bottom: The input blobs, whose ``diff`` is to be written.
        """
        raise ValueError(f"{self.__class__.__name__} has no backward method")


class Instance:
    """An initialized `Layer` with its bottoms and tops.

    Attributes:
        pass_count: The number of forward passes.
        has_fixed_phase: Whether the object read or assigned ``phase`` while it was set up.
            Otherwise it serves both modes of a net, and each pass sets ``phase``.
    """

    def __init__(
        self,
        layer_class: type[Layer],
        param_str: str,
        spec: LayerParameter,
        shapes: Sequence[Shape],
        train: bool,
    ) -> None:
        self._arguments = layer_class, param_str, spec, shapes, train
        self._replicas: dict[int, Instance] = {}
        self._random_states: dict[int, Any] = {}  # NumPy's, at the start of each recent pass.
        self.bottom = BlobVec(map(Blob, shapes))
        self.top = BlobVec(
            self.bottom[i] if spec.bottom[i : i + 1] == (name,) else Blob()
            for i, name in enumerate(spec.top)
        )
        self.pass_count = 0
        self.lock = threading.Lock()  # Several streams may read ahead from one data layer.
        with _alias_caffe():
            self.layer = layer_class(spec)
            self.layer.param_str, self.layer._initial_phase = param_str, 0 if train else 1
            if "phase" in vars(self.layer) or layer_class.phase is not Layer.phase:
                self.layer.phase = self.layer._initial_phase  # As in Caffe, over any default.
            self.layer.setup(self.bottom, self.top)
            self.layer.reshape(self.bottom, self.top)
        self.has_fixed_phase = "phase" in vars(self.layer)
        self._top_shapes = {tuple(shapes): [blob.shape for blob in self.top]}
        self.initial_blobs = self.read_blobs()

    @property
    def blobs(self) -> dict[str, Blob]:
        """The learnable blobs, by their names in ``params``."""
        return {f"blob{i}": blob for i, blob in enumerate(self.layer.blobs)}

    def read_blobs(self) -> dict[str, np.ndarray]:
        """A copy of each learnable blob's values."""
        return {name: blob.data.copy() for name, blob in self.blobs.items()}

    def select_replica(self, index: int, train: bool) -> "Instance":
        """The instance of device ``index``, in that mode. As in Caffe, each has its own object."""
        if index and index not in self._replicas:
            self._replicas[index] = Instance(*self._arguments)
        replica = self._replicas.get(index, self)
        if not replica.has_fixed_phase:
            replica.layer.phase = 0 if train else 1
        return replica

    def find_top_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        """The shapes that ``reshape`` assigns to the tops, for bottoms of these shapes."""
        if tuple(shapes) not in self._top_shapes:
            self.pass_count += 1  # The blobs no longer hold the latest forward pass.
            for blob, shape in zip(self.bottom, shapes, strict=True):
                blob.reshape(*shape)
            self.layer.reshape(self.bottom, self.top)
            self._top_shapes[tuple(shapes)] = [blob.shape for blob in self.top]
        return self._top_shapes[tuple(shapes)]

    def repeat_pass(
        self, index: int, params: dict[str, Any], xs: Sequence[np.ndarray]
    ) -> tuple[np.ndarray, ...]:
        """Call `run_pass` with the ``numpy.random`` state of pass ``index``."""
        saved_state = np.random.get_state()
        np.random.set_state(self._random_states.get(index, saved_state))
        try:
            return self.run_pass(params, xs)
        finally:
            np.random.set_state(saved_state)

    def forward(self) -> None:
        """One forward pass on the current bottoms."""
        self.pass_count += 1
        self.layer.reshape(self.bottom, self.top)
        self.layer.forward(self.bottom, self.top)

    def run_pass(self, params: dict[str, Any], xs: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """`forward` as a function. Blobs take the inputs' dtype, so checks can use float64."""
        dtype = np.result_type(np.float32, *xs, *params.values())
        for blob in (*self.bottom, *self.top, *self.layer.blobs):
            if blob.values.dtype != dtype:
                values, blob.values, blob.gradients = blob.data, Memory(dtype), Memory(dtype)
                blob.data[...] = values
        for name, blob in self.blobs.items():
            blob.data[...] = params[name]
        for blob, x in zip(self.bottom, xs, strict=True):
            blob.reshape(*x.shape)
            blob.data[...] = x
        self._random_states[self.pass_count + 1] = np.random.get_state()
        if len(self._random_states) > MAX_PENDING_PASSES:
            del self._random_states[next(iter(self._random_states))]
        self.forward()
        return tuple(blob.data.copy() for blob in self.top)


def _alias_caffe() -> Any:
    """A context in which ``import caffe``, in a layer's module, imports `jcaffe.pycaffe`."""
    return importlib.import_module("jcaffe.shim").alias_caffe()


def find_class(module: str, name: str) -> type[Layer]:
    """The subclass of `Layer` that ``python_param`` names."""
    if not (module and name):
        raise ValueError("python_param needs both module and layer")
    try:
        with _alias_caffe():
            attribute = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ValueError(
            f'python_param: there is no module "{module}". Add its directory to PYTHONPATH'
        ) from None
    if not (isinstance(attribute, type) and issubclass(attribute, Layer)):
        raise ValueError(f'python_param: "{module}" has no subclass of caffe.Layer named "{name}"')
    return attribute
