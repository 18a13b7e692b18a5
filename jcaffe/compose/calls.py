"""The graph of layer calls: each `Function` is a call, and each `Top` one of its results."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jcaffe import schema
from jcaffe.compose import fields, inference
from jcaffe.compose.arithmetic import Operators, compare_values
from jcaffe.compose.inference import Bottom, Unknown
from jcaffe.compose.losses import assign_loss_weights
from jcaffe.compose.python_values import create_constant_spec
from jcaffe.errors import Error, NetError, add_error_location, describe_value
from jcaffe.graph import Node, Shape
from jcaffe.graph.ir import Value
from jcaffe.registry import Layer
from jcaffe.schema import LayerParameter

_call_counter = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Top(Operators):
    """A symbolic output blob of a layer call.

    The operators ``+``, ``-``, ``*``, ``/``, ``**`` and ``@`` and the comparisons add layers. The
    other operand is a top, an array or a scalar, and shapes broadcast as in NumPy.

    Attributes:
        fn: The layer call that produces the blob.
        n: The index among that call's tops.
    """

    fn: "Function"
    n: int

    @property
    def shape(self) -> Shape:
        """The blob's shape. Raises `NetError` if only the complete net determines it."""
        return self._get_value().shape

    @property
    def dtype(self) -> np.dtype:
        """The blob's dtype, for float32 inputs and weights."""
        return self._get_value().dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def to_proto(self) -> Any:
        """Serialize the layers that compute this top.

        Returns:
            A ``NetParameter`` protobuf message.
        """
        return to_proto([self.fn], {})

    def _get_value(self) -> Value:
        value = self.fn.values[self.n]
        if isinstance(value, Unknown):
            raise NetError(f"the shape is unknown until the net is built, because {value.reason}")
        return value

    def _get_known_shape(self) -> Shape | None:
        return None if isinstance(self.fn.values[self.n], Unknown) else self.shape

    def _depends_on_data(self) -> bool:
        return self.fn.depends_on_data

    def _add_layer(self, type_name: str, *others: Any, **params: Any) -> "Top":
        call = call_layer(type_name, (self, *others), params)
        call.is_expression = True
        return call.tops[0]

    def _compare(self, symbol: str, other: Any) -> Any:
        # Lists, tuples and pycaffe scripts test tops for equality, and need the identity's result.
        is_identity_test = symbol in ("==", "!=") and (isinstance(other, Top) or not self.fn.spec)
        try:
            result = compare_values(symbol, self, other)
        except NetError:
            if is_identity_test:
                return NotImplemented
            raise
        if result is not NotImplemented:
            result.fn.truth_value = (
                (self is other) == (symbol == "==") if is_identity_test else None
            )
        return result

    def __bool__(self) -> bool:
        if self.fn.truth_value is None:
            raise NetError(
                f"the comparison {self!r} has no truth value; multiply by it, or use "
                "layers.Lambda(condition, x, y, fn=jnp.where)"
            )
        return self.fn.truth_value

    def _create_constant(self, array: np.ndarray) -> "Top":
        return create_call(create_constant_spec(array), (), 1).tops[0]

    def __repr__(self) -> str:
        names, value = self.fn.declared_top_names, self.fn.values[self.n]
        name = f' "{names[self.n]}"' if self.n < len(names) else ""
        if isinstance(value, Unknown):
            return f"<Top{name} of {self.fn.type_name}, shape unknown>"
        return f"<Top{name} {value.dtype}{list(value.shape)} of {self.fn.type_name}>"

    def __iter__(self) -> Iterator["Top"]:
        raise TypeError(f"{self!r} is one top; for several, pass ntop= to the layer")

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise NetError(f"{self!r} has no values; apply a function with layers.Lambda(x, fn=...)")


class Origin(NamedTuple):
    """The source of a call that applying a net created.

    Attributes:
        application: Identifies the call of the net, within which blob names are consistent.
        weight_keys: A key for each stored blob. Blobs with equal keys are shared.
        state_flags: Whether each stored blob is state.
        layer_key: Equal for the copies of one layer that share their weights, or would if they had
            any.
    """

    application: object
    weight_keys: tuple[Any, ...]
    state_flags: tuple[bool, ...]
    layer_key: Any


class Function:
    """One layer call. As in pycaffe, constructing it validates no field and infers no shape.

    Args:
        type_name: The layer type, such as ``"ReLU"``.
        inputs: The layer's bottoms.
        params: Field values by name, and optionally ``ntop`` and ``in_place``.

    Attributes:
        tops: The call's tops.
        spec: The validated definition, which supersedes ``params``, or None for a pycaffe call.

    Raises:
        TypeError: If an element of ``inputs`` is not a `Top`.
    """

    def __init__(self, type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]) -> None:
        for index, bottom in enumerate(inputs):
            if not isinstance(bottom, Top):
                raise TypeError(f"{type_name} input {index} is not a Top (type is {type(bottom)})")
        self.type_name, self.inputs = type_name, tuple(inputs)
        self.params = dict(params)
        self.in_place = self.params.pop("in_place", False)
        self.ntop = self.params.pop("ntop", 1)
        self.tops = tuple(Top(self, n) for n in range(self.ntop))
        self.creation_index = next(_call_counter)
        self.spec: LayerParameter | None = None
        self.layer: Layer | None = None  # The implementation that an existing net selected.
        self.node: Node | None = None  # Its node, if `Net.top` created the call.
        self.origin: Origin | None = None
        self.is_expression = False  # Whether an operator or `layers.Lambda` created the call.
        self.truth_value: bool | None = True  # That of its tops. None makes `bool` raise.
        self.values: Sequence[Value | Unknown] = [
            Unknown("pycaffe's layer calls infer no shapes")
        ] * self.ntop
        self.depends_on_data: bool = (
            any(top.fn.depends_on_data for top in inputs)
            if inputs
            else type_name not in ("Constant", "Parameter")
        )

    @property
    def declared_name(self) -> str:
        """The layer's name, or an empty string if it is to be generated."""
        return self.spec.name if self.spec else self.params.get("name", "")

    @property
    def explicit_top_names(self) -> tuple[str, ...]:
        """The layer's ``top`` field."""
        names = self.spec.top if self.spec else self.params.get("top", ())
        return (names,) if isinstance(names, str) else tuple(names)

    @property
    def declared_top_names(self) -> tuple[str, ...]:
        """The ``top`` field, or else ``name``, ``name_1``, ..., or else an empty tuple."""
        stem = self.declared_name
        derived = (f"{stem}_{n}" if n else stem for n in range(self.ntop) if stem)
        return self.explicit_top_names or tuple(derived)

    @property
    def result(self) -> Any:
        """What the call returns: its top, a tuple of several, or itself if it has none."""
        return self if self.ntop == 0 else self.tops[0] if self.ntop == 1 else self.tops

    def __repr__(self) -> str:
        return f"<Function {self.type_name} with {self.ntop} tops>"


def _check_inputs(type_name: str, inputs: Sequence[Any]) -> None:
    for index, bottom in enumerate(inputs):
        if isinstance(bottom, Top):
            continue
        if isinstance(bottom, list | tuple) and any(isinstance(item, Top) for item in bottom):
            hint = f"pass each top as an argument, as in {type_name}(*tops)"
        elif isinstance(bottom, str) or hasattr(bottom, "shape"):
            hint = "a top comes from another layer, such as Input(shape=...), or from Net.top"
        else:
            hint = "pass fields by keyword, such as shape= or num_output="
        raise NetError(
            f"{type_name}: bottom {index} is {describe_value(bottom)}, not a Top; {hint}"
        )


def describe_bottoms(inputs: Sequence[Top]) -> list[Bottom]:
    """Return the name and the type of each top."""
    names = ((*top.fn.declared_top_names[top.n :], top.fn.type_name)[0] for top in inputs)
    return [Bottom(name, top.fn.values[top.n]) for name, top in zip(names, inputs, strict=True)]


def _format_location(name: Any, type_name: str) -> str:
    return f'layer "{name}" ({type_name})' if name else type_name


def call_layer(type_name: str, inputs: Sequence[Top], params: Mapping[str, Any]) -> Function:
    """Create a call whose fields are validated and whose tops have shapes."""
    _check_inputs(type_name, inputs)
    settings = dict(params)
    top_count, in_place = settings.pop("ntop", None), settings.pop("in_place", False)
    try:
        spec = fields.create_spec(
            type_name, settings, inputs[0]._get_known_shape() if inputs else None
        )
        if top_count is None:
            top_count = inference.count_tops(spec, describe_bottoms(inputs))
        elif not isinstance(top_count, int | np.integer) or top_count < 0:
            raise NetError(f"ntop must be a non-negative integer, got {top_count!r}")
        elif 0 < len(spec.top) < top_count:
            raise NetError(f"ntop is {top_count}, but top has only the names {list(spec.top)}")
    except (Error, ValueError, TypeError, IndexError) as error:
        raise NetError(f"{_format_location(params.get('name'), type_name)}: {error}") from None
    call = create_call(spec, inputs, top_count)
    call.params, call.in_place = settings, in_place
    call.is_expression = fields.is_lambda(type_name)
    if type_name == "Input" and settings.keys().isdisjoint({"shape", "input_param"}):
        call.values = [Unknown("an Input layer has no shape field")] * top_count
    return call


def create_call(
    spec: LayerParameter,
    inputs: Sequence[Top],
    top_count: int,
    layer: Layer | None = None,
    values: Sequence[Value | Unknown] | None = None,
) -> Function:
    """Create the call of a definition. The tops' types are inferred unless ``values`` is given."""
    call = Function(spec.type, inputs, {"ntop": top_count})
    if values is None:
        try:
            values = inference.infer_tops(spec, describe_bottoms(inputs), top_count, layer)
        except Error as error:
            raise NetError(f"{_format_location(spec.name, spec.type)}: {error}") from None
    call.spec, call.layer, call.values = spec, layer, values
    return call


def collect_upstream_calls(output_calls: Iterable[Function]) -> list[Function]:
    """Return ``output_calls`` and their transitive inputs, in topological order."""
    visited: dict[Function, None] = {}
    stack = [(fn, False) for fn in reversed(list(output_calls))]
    while stack:  # Iterative, because a net's depth can exceed Python's recursion limit.
        fn, is_expanded = stack.pop()
        if is_expanded:
            visited[fn] = None
        elif fn not in visited:
            stack += [(fn, True), *((top.fn, False) for top in reversed(fn.inputs))]
    return list(visited)


class Wiring(NamedTuple):
    """The names of a layer and of its blobs."""

    name: str
    bottoms: list[str]
    tops: list[str]


def assign_names(calls: Sequence[Function], names: Mapping[Any, str]) -> list[Wiring]:
    """Name topologically sorted calls. Tops not in ``names`` are named by type: ``ReLU1``."""
    reserved_names = {*names.values(), *(fn.declared_name for fn in calls if fn.layer)}
    type_counts: collections.Counter[str] = collections.Counter()
    blobs: dict[Top, str] = {}

    def assign_name(item: Any, type_name: str) -> str:
        while item not in names:
            type_counts[type_name] += 1
            if (name := f"{type_name}{type_counts[type_name]}") not in reserved_names:
                return name
        return names[item]

    wirings = []
    for fn in calls:
        bottoms = [blobs[top] for top in fn.inputs]
        new_names = [assign_name(item, fn.type_name) for item in fn.tops or [fn]]
        tops = new_names[: fn.ntop]
        if fn.in_place:  # pycaffe lists every bottom as a top, regardless of ntop.
            tops = [*bottoms, *tops[len(bottoms) :]][: fn.ntop] if fn.spec else bottoms
        blobs.update(zip(fn.tops, tops, strict=False))
        wirings.append(Wiring(fn.declared_name or new_names[0], bottoms, tops))
    return wirings


def to_proto(output_calls: Iterable[Function], names: Mapping[Any, str]) -> Any:
    """Return the ``NetParameter`` message of the calls, with tops named as in `assign_names`."""
    net, calls = schema.get_message_class("NetParameter")(), collect_upstream_calls(output_calls)
    loss_weights = assign_loss_weights(calls)
    for fn, wiring in zip(calls, assign_names(calls, names), strict=True):
        with add_error_location(_format_location(wiring.name, fn.type_name)):
            layer = net.layer.add(type=fn.type_name, bottom=wiring.bottoms)
            if not fn.spec:
                fields.assign_fields(layer, fn.params)
            elif fn.spec.python_value or fields.has_initializer(fn.spec):
                raise NetError("a message cannot hold a Python object; use Net.from_layers")
            else:
                layer.MergeFrom(schema.to_proto(dataclasses.replace(fn.spec, top=())))
            layer.name = wiring.name
            if fn in loss_weights:
                layer.loss_weight[:] = loss_weights[fn]
            if not layer.top:
                layer.top.extend(wiring.tops)
    return net
