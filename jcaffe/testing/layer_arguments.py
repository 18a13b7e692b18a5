"""Converts the arguments of `check_layer` to a net that ends with the layer."""

import copy
import dataclasses
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jcaffe import compose, formats, registry, schema
from jcaffe.compose import constructors
from jcaffe.compose.fields import is_lambda, list_blocks
from jcaffe.compose.inference import Bottom, count_tops
from jcaffe.errors import NetError, add_error_location, describe_value
from jcaffe.graph import Shape
from jcaffe.graph.ir import Value
from jcaffe.net import Net
from jcaffe.registry import Catalog, Layer
from jcaffe.registry.values import is_floating
from jcaffe.schema import LayerParameter, NetParameter
from jcaffe.schema.declare import get_fields
from jcaffe.testing.points import convert_to_numpy

SOURCE = "check_layer"


class LayerUnderTest:
    """The layer and the bottoms that `check_layer` was called with.

    Attributes:
        layer: The implementation.
        arrays: The bottoms that were given as arrays, by index.
    """

    def __init__(
        self,
        target: Any,
        bottoms: Sequence[Any],
        engine: str | None,
        config: Any,
        fields: Mapping[str, Any],
    ) -> None:
        pinned = target if isinstance(target, Layer) else None
        with add_error_location(SOURCE):
            if pinned and engine not in (None, pinned.engine):
                raise NetError("engine= applies to a type name, not to a layer object")
            settings = {name: value for name, value in fields.items() if name != "ntop"}
            spec = _define_layer(target, config, settings)
            parsed = [_parse_bottom(index, bottom) for index, bottom in enumerate(bottoms)]
            if spec.bottom and len(spec.bottom) != len(parsed):
                raise NetError(
                    f"the layer names {len(spec.bottom)} bottoms, but {len(parsed)} were passed"
                )
            names = tuple(f"x{i}" if len(parsed) > 1 else "x" for i in range(len(parsed)))
            spec = dataclasses.replace(
                spec, name=spec.name or spec.type, bottom=spec.bottom or names
            )
            self._catalog = Catalog()
            layer = (
                pinned or self._catalog.get_pinned(spec) or registry.get(spec.type, engine, spec)
            )
            if layer.data:
                raise NetError(f"{spec.type} is a data layer, and has no gradient")
            self.layer = layer
            self.arrays = {i: x for i, x in enumerate(parsed) if isinstance(x, np.ndarray)}
            self._bottoms = [
                Bottom(name, _get_bottom_type(layer, x))
                for name, x in zip(spec.bottom, parsed, strict=True)
            ]
            if not spec.top:
                top_count = fields.get("ntop") or _count_tops(spec, layer, self._bottoms)
                spec = dataclasses.replace(spec, top=tuple(f"y{i}" for i in range(top_count)))
        self._spec, self._engines = spec, {spec.type: engine} if engine and not pinned else {}
        if pinned:
            self._catalog.pin_layer(spec, copy.copy(pinned))

    def build_net(self, phase: str) -> Net:
        """Return a net whose last node is the layer."""
        types: dict[str, Any] = dict(self._bottoms)
        shapes = {name: value.shape for name, value in types.items() if is_floating(value)}
        specs = (
            [LayerParameter(name="(bottoms)", type="Input", top=tuple(shapes))] if shapes else []
        )
        # The tops of an Input layer are always floats.
        for name in types.keys() - shapes.keys():
            specs.append(LayerParameter(name=f"({name})", type="Constant", top=(name,)))
            self._catalog.pin_layer(specs[-1], _create_zeros_layer(types[name]))
        definition = NetParameter(layer=(*specs, self._spec), source=SOURCE)
        return Net(definition, phase, shapes=shapes, engines=self._engines, catalog=self._catalog)


def _create_zeros_layer(value: Value) -> Layer:
    zeros = np.zeros(value.shape, value.dtype)
    return Layer(type="Constant", forward=lambda cfg, params, x: zeros, bottoms=0)


def _get_bottom_type(layer: Layer, x: Shape | np.ndarray) -> Value:
    if not isinstance(x, np.ndarray):
        return Value(x)
    if is_floating(x) or layer.is_builtin:
        return Value(x.shape)
    return Value(x.shape, np.dtype(jax.dtypes.canonicalize_dtype(x.dtype)))


def _count_tops(spec: LayerParameter, layer: Layer, bottoms: Sequence[Bottom]) -> int:
    if layer.pairwise:
        return len(bottoms)
    return (
        layer.tops if isinstance(layer.tops, int) else max(layer.tops[0], count_tops(spec, bottoms))
    )


def _parse_bottom(index: int, bottom: Any) -> Shape | np.ndarray:
    if isinstance(bottom, tuple | list) and all(
        isinstance(size, numbers.Integral) and int(size) >= 0 for size in bottom
    ):
        return tuple(map(int, bottom))
    hint = "pass one argument for each bottom"
    if isinstance(bottom, compose.Top):
        hint = "pass its shape"
    elif dataclasses.is_dataclass(bottom):
        hint = "pass a block as config="
    elif hasattr(bottom, "dtype"):
        array = convert_to_numpy(bottom)
        if array.dtype.kind in "biu" or is_floating(array):
            return array
    raise NetError(
        f"bottom {index} must be a shape, such as (2, 3), or an array of real numbers, not "
        f"{reprlib.repr(bottom)}; {hint}"
    )


def _define_layer(target: Any, config: Any, fields: Mapping[str, Any]) -> LayerParameter:
    """Return the definition, without defaults for its name, bottoms and tops."""
    if isinstance(target, str) and not target.isidentifier():
        if config is not None or fields:
            raise NetError("prototxt text takes neither config= nor keyword fields")
        if not (spec := formats.parse_layer(target)).type:
            raise NetError("""text must hold the fields of a layer, such as 'type: "ReLU"'""")
        return spec
    if "cfg" in fields:
        raise NetError("pass a block as config=, not as cfg=")
    type_name = _get_type_name(target)
    classes = target.blocks if isinstance(target, Layer) else list_blocks(type_name)
    given = _parse_config(config, type_name, classes)
    settings = dict(fields)
    # The registry may have a newer layer of this type name, with other blocks.
    for cls in classes if isinstance(target, Layer) else ():
        if values := {name: settings.pop(name) for name in get_fields(cls) if name in settings}:
            settings[schema.get_block_name(cls)] = values
    if not (settings or is_lambda(type_name)):
        return LayerParameter(type=type_name, blocks=given)
    spec = compose.create_spec(type_name, settings)
    if given and any(name in get_fields(type(block)) for block in given for name in fields):
        raise NetError("pass a block's fields either as keywords or in config=, not both")
    blocks = {schema.get_block_name(type(block)): block for block in (*spec.blocks, *given)}
    return dataclasses.replace(spec, blocks=tuple(blocks.values()))


def _get_type_name(target: Any) -> str:
    if isinstance(target, str | Layer):
        return target if isinstance(target, str) else target.type
    if callable(target) and getattr(target, "__module__", None) == constructors.__name__:
        return target.__name__
    hint = ""
    if isinstance(target, Net):
        hint = "; use check_net"
    elif isinstance(target, compose.Top):
        hint = "; use check_net(jcaffe.Net.from_layers(top))"
    elif callable(target):
        hint = '; decorate a forward with @jcaffe.layer, or pass "Lambda" and fn='
    raise NetError(
        "the first argument must be a layer, a type name or prototxt text, not "
        f"{describe_value(target)}{hint}"
    )


def _parse_config(config: Any, type_name: str, classes: Sequence[type]) -> tuple[Any, ...]:
    blocks = () if config is None else config if isinstance(config, tuple) else (config,)
    # A notebook cell may have declared a class again, so classes are compared by name.
    names = dict.fromkeys(cls.__name__ for cls in classes)
    for block in blocks:
        if type(block).__name__ not in names:
            expected = f"an instance of {' or '.join(names)}" if names else "None"
            raise NetError(f"config of {type_name} must be {expected}, not {describe_value(block)}")
    return blocks
