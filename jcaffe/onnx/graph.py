"""The API for rules: a `Graph` of ONNX operators and the `Value` that each one returns."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from jcaffe.errors import format_suggestions

OPSET = 18
END = np.iinfo(np.int64).max  # As a slice's stop: the end of the axis.


def _create_binary_method(kind: str, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply_operator(self: "Value", other: Any) -> "Value":
        if kind in ("Add", "Mul") and isinstance(other, int | float) and other == (kind == "Mul"):
            return self
        pair = self.graph.promote_dtypes(self, other)
        return self.graph.op(kind, *(reversed(pair) if reflected else pair))

    return apply_operator


def widen_dtype(dtype: DTypeLike) -> np.dtype:
    """Return the element type that a model uses for ``dtype``: bool, int64 or float32."""
    kind = np.dtype(dtype).kind
    return np.dtype(bool if kind == "b" else np.int64 if kind in "iu" else np.float32)


class Value:
    """A symbolic tensor. Arithmetic and comparisons on it add operators to its graph.

    Args:
        graph: The `Graph` that it belongs to.
        dtype: The element type.
        array: The contents, if it is a constant.

    Attributes:
        shape: Defined only for a bottom. Each size is an int, or a scalar `Value` if dynamic.
        built: Defined only for a bottom: a `jax.ShapeDtypeStruct` with the shape that the net was
            built with, to pass to the layer's own helper functions.
    """

    __array_ufunc__ = None  # Makes NumPy defer `array * value` to this class.
    shape: tuple[Any, ...]
    built: Any

    def __init__(self, graph: "Graph", dtype: DTypeLike, array: np.ndarray | None = None) -> None:
        self.graph, self.dtype, self.array = graph, np.dtype(dtype), array
        self.name, self.layer = "", graph.layer

    @property
    def ndim(self) -> int:
        """The number of axes. Defined only for a bottom."""
        return len(self.shape)

    def astype(self, dtype: DTypeLike) -> "Value":
        """Convert the element type. Floats are truncated to integers.

        Args:
            dtype: The new element type.

        Returns:
            A tensor of the same shape.
        """
        if self.dtype == dtype:
            return self
        return self.graph.op("Cast", self, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, *sizes: "Size") -> "Value":
        """Reshape the tensor.

        Args:
            *sizes: The new shape, as ints or scalar values. One size may be -1.

        Returns:
            A tensor with the same elements and the shape ``sizes``.
        """
        current_shape = getattr(self, "shape", None)
        if current_shape == sizes:
            return self
        if 0 in sizes:
            return self.graph.op("Reshape", self, sizes, allowzero=1)
        # Runtimes optimise a constant shape best, so let 0 copy a size and -1 infer one.
        target_shape = list(sizes)
        if sum(isinstance(size, Value) or size == -1 for size in sizes) > 1:
            for i, size in enumerate(current_shape[: len(sizes)] if current_shape else ()):
                target_shape[i] = 0 if isinstance(size, Value) and size is sizes[i] else sizes[i]
        if sum(isinstance(size, Value) for size in target_shape) == 1 and -1 not in target_shape:
            target_shape = [-1 if isinstance(size, Value) else size for size in target_shape]
        return self.graph.op("Reshape", self, target_shape)

    def transpose(self, *order: int) -> "Value":
        """Permute the axes.

        Args:
            *order: A permutation of the axis indices.

        Returns:
            A tensor whose axis ``i`` is this tensor's axis ``order[i]``.
        """
        return self.graph.op("Transpose", self, perm=order)

    __add__, __radd__ = _create_binary_method("Add"), _create_binary_method("Add", reflected=True)
    __sub__, __rsub__ = _create_binary_method("Sub"), _create_binary_method("Sub", reflected=True)
    __mul__, __rmul__ = _create_binary_method("Mul"), _create_binary_method("Mul", reflected=True)
    __lt__, __le__ = _create_binary_method("Less"), _create_binary_method("LessOrEqual")
    __gt__, __ge__ = _create_binary_method("Greater"), _create_binary_method("GreaterOrEqual")
    __pow__, __mod__, __and__ = (
        _create_binary_method("Pow"),
        _create_binary_method("Mod"),
        _create_binary_method("And"),
    )

    def __truediv__(self, other: Any) -> "Value":
        return self.graph.op("Div", *self.graph.promote_dtypes(self.astype(np.float32), other))

    def __rtruediv__(self, other: Any) -> "Value":
        return self.graph.op("Div", *self.graph.promote_dtypes(other, self.astype(np.float32)))

    def __floordiv__(self, other: Any) -> "Value":
        if self.dtype.kind != "i":
            raise TypeError(f"// requires an integer tensor, but the dtype is {self.dtype}")
        return self if other == 1 else self.graph.op("Div", *self.graph.promote_dtypes(self, other))

    def __neg__(self) -> "Value":
        return self.graph.op("Neg", self)

    def __bool__(self) -> bool:
        raise ValueError(
            "its rule needs a size that is dynamic. Export with a fixed batch, height and width"
        )

    __index__ = __bool__


Size = int | Value
Values = tuple[Value, ...]
Weights = Mapping[str, np.ndarray]


@dataclasses.dataclass(eq=False)
class Operator:
    """One node of the model. ``None`` in ``inputs`` is an omitted optional input."""

    kind: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]
    layer: str
    has_layer_name: bool = False  # Writes the layer's first top, so it takes the layer's name.


@dataclasses.dataclass(eq=False)
class Subgraph:
    """The subgraph of an If, Scan or Loop operator."""

    inputs: list[Value]
    operators: list[Operator]
    outputs: list[Value]


class Graph:
    """The model under construction. Operators that no output depends on are removed on export."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self.layer = ""
        self._constants: dict[Any, tuple[Any, Value]] = {}

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> Value:
        """Add an operator with one output.

        Args:
            kind: The operator type in opset 18, such as ``"Relu"``.
            *inputs: Anything that `as_value` accepts, or None to omit an optional input.
            **attributes: The operator's ONNX attributes.

        Returns:
            The output tensor.

        Raises:
            ValueError: The opset has no operator ``kind``.
        """
        return self.ops(kind, 1, *inputs, **attributes)[0]

    def ops(self, kind: str, count: int, *inputs: Any, **attributes: Any) -> list[Value]:
        """Add an operator with several outputs.

        Args:
            kind: The operator type in opset 18, such as ``"Split"``.
            count: The number of outputs.
            *inputs: The inputs, as for `op`.
            **attributes: The operator's ONNX attributes.

        Returns:
            A list of ``count`` tensors.
        """
        values = [None if item is None else self.as_value(item) for item in inputs]
        while values and values[-1] is None:
            values.pop()
        outputs = [
            Value(self, _infer_output_dtype(kind, i, values, attributes)) for i in range(count)
        ]
        self.operators.append(Operator(kind, values, outputs, attributes, self.layer))
        return outputs

    def as_value(self, operand: Any) -> Value:
        """Convert an operand to a `Value`.

        Args:
            operand: A `Value`, an array, a number, or a list of numbers and scalar values.

        Returns:
            A `Value` unchanged, a 1-D tensor for a list that contains one, and otherwise a constant
            of type float32, int64 or bool.
        """
        if isinstance(operand, Value):
            return operand
        if isinstance(operand, list | tuple) and any(isinstance(item, Value) for item in operand):
            parts = [
                self.op("Unsqueeze", item, [0]) if isinstance(item, Value) else [item]
                for item in operand
            ]
            return self.op("Concat", *self.promote_dtypes(*parts), axis=0)
        is_array = isinstance(operand, np.ndarray)
        array = np.asarray(operand)
        if array.dtype.kind != "b":
            is_integer = array.dtype.kind in "iu" or not (is_array or array.size)
            array = array.astype(np.int64 if is_integer else np.float32, copy=False)
        key = id(operand) if is_array else (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:  # Holding a reference to `operand` keeps its id unique.
            self._constants[key] = operand, Value(self, array.dtype, array)
        return self._constants[key][1]

    def promote_dtypes(self, *operands: Any) -> list[Value]:
        """Convert operands to a common element type.

        Args:
            *operands: Values, arrays or numbers.

        Returns:
            One tensor per operand: float32 if any operand is a float, bool if all are bool, and
                otherwise int64.
        """
        kinds = {(x if isinstance(x, Value) else np.asarray(x)).dtype.kind for x in operands}
        dtype = np.float32 if "f" in kinds else np.bool_ if kinds == {"b"} else np.int64
        return [
            x.astype(dtype) if isinstance(x, Value) else self.as_value(_cast_constant(x, dtype))
            for x in operands
        ]

    def body(self, function: Callable[..., Sequence[Value]], count: int = 0) -> Subgraph:
        """Build a subgraph for an attribute of an If, Scan or Loop operator.

        Args:
            function: Takes the subgraph's inputs and returns a sequence of its outputs.
            count: The number of inputs, which are float32.

        Returns:
            The subgraph.
        """
        outer, self.operators = self.operators, []
        inputs = [Value(self, np.float32) for _ in range(count)]
        outputs = [self.op("Identity", output) for output in function(*inputs)]
        inner, self.operators = self.operators, outer
        return Subgraph(inputs, inner, outputs)

    def slice(self, x: Value, axis: int, start: Size, stop: Size = END) -> Value:
        """Slice a tensor along one axis.

        Args:
            x: The tensor.
            axis: The axis to slice.
            start: The first index. A negative index counts from the end.
            stop: The exclusive last index. The default is the end of the axis.

        Returns:
            The elements ``start:stop`` of ``x`` along ``axis``.
        """
        return self.op("Slice", x, [start], [stop], [axis])

    def flip(self, x: Value, *axes: int) -> Value:
        """Reverse the order of elements along axes.

        Args:
            x: The tensor.
            *axes: The axes to reverse.

        Returns:
            A tensor with the shape of ``x``.
        """
        steps = [-1] * len(axes)
        return self.op("Slice", x, steps, [-END] * len(axes), axes, steps) if axes else x

    def reduce(self, kind: str, x: Value, axes: Iterable[int], keepdims: bool = True) -> Value:
        """Add the operator ``Reduce<kind>``.

        Args:
            kind: The reduction, such as ``"Sum"``, ``"Mean"`` or ``"Max"``.
            x: The tensor.
            axes: The axes to reduce.
            keepdims: Whether the reduced axes remain, with size 1.

        Returns:
            The reduced tensor.
        """
        return self.op(f"Reduce{kind}", x, list(axes), keepdims=int(keepdims))

    def full(self, sizes: Sequence[Size], fill: float) -> Value:
        """Create a tensor that is filled with one number.

        Args:
            sizes: The shape, as ints or scalar values.
            fill: The number.

        Returns:
            A float32 tensor of shape ``sizes``.
        """
        return self.op("Expand", float(fill), list(sizes))

    def arange(self, size: Size) -> Value:
        """Create the sequence 0, 1, ..., ``size - 1``.

        Args:
            size: The length, as an int or a scalar value.

        Returns:
            A float32 tensor of shape (size,).
        """
        if isinstance(size, int):
            return self.as_value(np.arange(size, dtype=np.float32))
        return self.op("Range", 0, size, 1).astype(np.float32)


def multiply_sizes(sizes: Iterable[Size]) -> Size:
    """Return the product of ``sizes``."""
    return functools.reduce(operator.mul, sizes, 1)


def get_built_structs(x: Values) -> tuple[Any, ...]:
    """Return `Value.built` for each bottom."""
    return tuple(bottom.built for bottom in x)


def is_static(sizes: Iterable[Size]) -> bool:
    """Return whether all of ``sizes`` are static."""
    return not any(isinstance(size, Value) for size in sizes)


def _cast_constant(operand: Any, dtype: DTypeLike) -> Any:
    array = np.asarray(operand, dtype)
    return array if isinstance(operand, np.ndarray) else array.tolist()


def _infer_output_dtype(
    kind: str, index: int, inputs: list[Value | None], attributes: dict[str, Any]
) -> Any:
    """Return the dtype of output ``index``, from the operator's ONNX schema."""
    if not onnx.defs.has(kind, OPSET, ""):
        operator_types = (schema.name for schema in onnx.defs.get_all_schemas())
        raise ValueError(
            f'opset {OPSET} has no operator "{kind}".{format_suggestions(kind, operator_types)}'
        )
    if "to" in attributes:
        return onnx.helper.tensor_dtype_to_np_dtype(attributes["to"])
    schema = onnx.defs.get_schema(kind, OPSET)
    output = schema.outputs[min(index, len(schema.outputs) - 1)]
    for formal, value in zip(schema.inputs, inputs, strict=False):
        if value is not None and formal.type_str == output.type_str:
            return value.dtype
    fixed_dtypes = {"tensor(int64)": np.int64, "tensor(bool)": np.bool_}
    return fixed_dtypes.get(" ".join(output.types), np.float32)
