"""Serialises a graph: removes unused operators, names the tensors and stores the weights."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

import jcaffe
from jcaffe.onnx.dynamic import DynamicShapes
from jcaffe.onnx.graph import OPSET, Graph, Operator, Subgraph, Value

IR_VERSION = 8  # The oldest version that supports this opset, for older runtimes.
MAX_INLINE_BYTES = 2**31 - 2**26  # Protobuf's limit is 2 GiB; 64 MiB is reserved for the graph.
MAX_SMALL_TENSOR_BYTES = (
    1024  # Tensors up to this size stay inline, where shape inference can read them.
)
ALIGNMENT = 2**16  # Lets a runtime memory-map each tensor of a data file.


class NameAllocator:
    """Allocates unique names by appending a numeric suffix to duplicates."""

    def __init__(self) -> None:
        self._used_names, self._duplicate_counts = {""}, collections.Counter[str]()

    def allocate_name(self, preferred_name: str) -> str:
        name = preferred_name = preferred_name.encode(errors="backslashreplace").decode()
        while name in self._used_names:
            self._duplicate_counts[preferred_name] += 1
            name = f"{preferred_name}_{self._duplicate_counts[preferred_name] + 1}"
        self._used_names.add(name)
        return name


class Model:
    """A graph that is ready to save. ``names`` maps each retained blob to its tensor name."""

    def __init__(
        self,
        g: Graph,
        blobs: Mapping[str, Value],
        dynamic_shapes: DynamicShapes,
        input_names: Mapping[str, str],
    ) -> None:
        """``input_names`` maps each input blob to its user-visible name."""
        self._blobs, self._dynamic_shapes, plan = blobs, dynamic_shapes, dynamic_shapes.plan
        self._live_values = {blobs[blob] for blob in (*plan.inputs, *plan.outputs)}
        self._operators = self._remove_dead_operators(g.operators)
        self._tensor_names, self._node_names = NameAllocator(), NameAllocator()
        self._constants: list[Value] = []
        self._value_names: dict[Value, str] = {}
        self.names: dict[str, str] = {}
        for blob in dict.fromkeys((*plan.inputs, *plan.outputs, *blobs)):
            if (value := blobs[blob]) in self._live_values:
                preferred_name = input_names.get(blob, blob)
                # An input that is modified in place.
                if blob not in input_names and preferred_name in input_names.values():
                    preferred_name = f"{blob}@{value.layer}"
                self.names[blob] = self._value_names[value] = self._tensor_names.allocate_name(
                    preferred_name
                )
        self._layer_node_names = {
            op: self._node_names.allocate_name(op.layer)
            for op in self._operators
            if op.has_layer_name
        }
        self._protos = [self._build_node(operator) for operator in self._operators]

    @property
    def operator_types(self) -> set[str]:
        """The set of the model's operator types."""
        return {operator.kind for operator in self._operators}

    def save(self, path: Path, graph_name: str) -> Path | None:
        """Write the model. Return the path of the external data file, if the weights need one."""
        plan = self._dynamic_shapes.plan
        intermediates = [blob for blob in self.names if blob not in (*plan.inputs, *plan.outputs)]
        inputs, outputs, value_infos = (
            self._build_value_infos(item) for item in (plan.inputs, plan.outputs, intermediates)
        )
        model = helper.make_model(
            helper.make_graph(
                self._protos,
                NameAllocator().allocate_name(graph_name),
                inputs,
                outputs,
                value_info=value_infos,
            ),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="jcaffe",
            producer_version=jcaffe.__version__,
        )
        arrays: dict[str, Any] = {self._value_names[item]: item.array for item in self._constants}
        data_path = None
        if sum(array.nbytes for array in arrays.values()) > MAX_INLINE_BYTES:
            data_path = path.with_name(f"{path.name}.data")
            with data_path.open("wb") as file:
                for name in [
                    name for name in arrays if arrays[name].nbytes > MAX_SMALL_TENSOR_BYTES
                ]:
                    model.graph.initializer.append(
                        _write_external_tensor(name, arrays.pop(name), file)
                    )
        for name, array in arrays.items():
            model.graph.initializer.append(numpy_helper.from_array(array, name))
        path.write_bytes(model.SerializeToString())
        return data_path

    def _build_value_infos(self, blobs: Iterable[str]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(
                self.names[b],
                helper.np_dtype_to_tensor_dtype(self._blobs[b].dtype),
                self._get_dims(b),
            )
            for b in blobs
        ]

    def _get_dims(self, blob: str) -> list[int | str]:
        return [
            d if isinstance(d, int) else NameAllocator().allocate_name(d)
            for d in self._dynamic_shapes.get_dims(blob)
        ]

    def _remove_dead_operators(self, operators: Sequence[Operator]) -> list[Operator]:
        kept = []
        for operator in reversed(operators):
            if not self._live_values.isdisjoint(operator.outputs):
                kept.append(operator)
                self._live_values.update(value for value in operator.inputs if value is not None)
                for body in _iterate_subgraphs(operator):
                    self._live_values.update(body.outputs)
                    body.operators = self._remove_dead_operators(body.operators)
        return kept[::-1]

    def _get_tensor_name(self, value: Value | None, preferred_name: str = "constant") -> str:
        if value is None:
            return ""
        if value not in self._value_names:
            self._value_names[value] = self._tensor_names.allocate_name(
                value.name or f"{value.layer}/{preferred_name}"
            )
            if value.array is not None:
                self._constants.append(value)
        return self._value_names[value]

    def _build_node(self, operator: Operator) -> onnx.NodeProto:
        attributes = {
            name: self._build_attribute(value) for name, value in operator.attributes.items()
        }
        return helper.make_node(
            operator.kind,
            [self._get_tensor_name(value) for value in operator.inputs],
            [self._get_tensor_name(value, operator.kind) for value in operator.outputs],
            self._layer_node_names.get(operator)
            or self._node_names.allocate_name(f"{operator.layer}/{operator.kind}"),
            **attributes,
        )

    def _build_attribute(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return numpy_helper.from_array(value)
        if not isinstance(value, Subgraph):
            return value

        def build_value_infos(
            values: list[Value], preferred_name: str
        ) -> list[onnx.ValueInfoProto]:
            return [
                helper.make_tensor_value_info(
                    self._get_tensor_name(item, preferred_name),
                    helper.np_dtype_to_tensor_dtype(item.dtype),
                    None,
                )
                for item in values
            ]

        inputs, outputs = (
            build_value_infos(value.inputs, "input"),
            build_value_infos(value.outputs, "output"),
        )
        nodes = [self._build_node(item) for item in value.operators]
        return helper.make_graph(nodes, self._node_names.allocate_name("body"), inputs, outputs)


def _iterate_subgraphs(operator: Operator) -> Iterator[Subgraph]:
    return (value for value in operator.attributes.values() if isinstance(value, Subgraph))


def _write_external_tensor(name: str, array: np.ndarray, file: BinaryIO) -> onnx.TensorProto:
    """Append an array to the external data file, and return the tensor that references it."""
    offset = file.seek(-file.tell() % ALIGNMENT, 1)
    file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
    tensor = onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    external_data = {"location": Path(file.name).name, "offset": offset, "length": array.nbytes}
    for key, value in external_data.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor
