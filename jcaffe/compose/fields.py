"""Converts the keyword arguments of a layer call to the layer's definition."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jcaffe import registry, schema
from jcaffe.compose.python_values import FunctionValue
from jcaffe.errors import NetError, add_error_location, format_suggestions
from jcaffe.fillers import Initializer
from jcaffe.layers.windows import make_convolution_window
from jcaffe.schema import FillerParameter, LayerParameter
from jcaffe.schema.declare import get_fields

DEFAULT_WEIGHT_FILLER = "xavier"
_INITIALIZER_TYPE = "jax"
# Flax's and PyTorch's names, for suggestions.
_FIELD_SYNONYMS = {
    **dict.fromkeys(("features", "out_features", "out_channels"), "num_output"),
    "use_bias": "bias_term",
    "kernel_init": "weight_filler",
    "bias_init": "bias_filler",
    "rate": "dropout_ratio",
}


def is_lambda(type_name: str) -> bool:
    """Whether ``type_name`` means compose's Lambda. A registered type of that name overrides it."""
    return type_name == FunctionValue.layer.type and type_name not in registry.list_types()


def list_variants(type_name: str) -> list[registry.Layer]:
    """Return the implementations of a type. Raises `NetError` if it is unknown."""
    return [FunctionValue.layer] if is_lambda(type_name) else registry.list_variants(type_name)


def list_default_variants(type_name: str) -> list[registry.Layer]:
    """Return the implementations that need no engine name, or else all of them."""
    # A replaced built-in layer stays registered under an engine name, but its `engine` is None.
    entries = {} if is_lambda(type_name) else registry.lookup.get_variants(type_name)
    defaults = [variant for (engine, _), variant in entries.items() if engine is None]
    return defaults or list_variants(type_name)


def list_blocks(type_name: str) -> list[type]:
    """Return the classes of the blocks that a type reads, those of its default first."""
    variants = (*list_default_variants(type_name), *list_variants(type_name))
    return list(dict.fromkeys(block for variant in variants for block in variant.blocks))


def create_spec(
    type_name: str, fields: Mapping[str, Any], bottom_shape: Sequence[int] | None = None
) -> LayerParameter:
    """Create the definition of a composed layer.

    Args:
        type_name: A registered type, or ``"Lambda"``.
        fields: Values by the name of a field of the layer or of its blocks. None means unset.
        bottom_shape: The shape of bottom 0, if it is known, for the default weight filler.

    Returns:
        The definition, in which an unset ``weight_filler`` has the variance 1 / fan-in.

    Raises:
        NetError: If the type or a field is unknown, or a value is invalid.
    """
    blocks = [block for variant in list_default_variants(type_name) for block in variant.blocks]
    fields = {name: value for name, value in fields.items() if value is not None}
    python_value = None
    if is_lambda(type_name):
        if not callable(function := fields.pop("fn", None)):
            raise NetError(f"fn must be a function, as in fn=jnp.sin, got {function!r}")
        python_value = FunctionValue(function)
    dtype = _parse_dtype(fields.pop("dtype", "float32") if type_name == "Input" else "float32")
    message = schema.get_message_class("LayerParameter")(type=type_name)
    initializers: list[Initializer] = []
    assign_fields(message, fields, initializers)

    def restore_initializer(filler: FillerParameter) -> FillerParameter:
        if filler.type != _INITIALIZER_TYPE or not initializers:
            return filler
        return FillerParameter(type=filler.type, initializer=initializers[filler.sparse])

    spec = schema.from_proto(message)
    if spec.parse_error:
        raise NetError(spec.parse_error)
    spec = dataclasses.replace(
        map_fillers(spec, restore_initializer), python_value=python_value, top_dtype=dtype
    )
    for cls in blocks:
        spec = _set_default_filler(spec, cls, bottom_shape)
    return spec


def _parse_dtype(dtype: Any) -> str:
    dtype = jax.dtypes.canonicalize_dtype(np.dtype(dtype))
    if dtype.kind not in "biu" and dtype != np.float32:
        raise NetError(f"dtype must be float32, an integer type or bool, got {dtype}")
    return dtype.name


def map_fillers(value: Any, function: Callable[[FillerParameter], FillerParameter]) -> Any:
    """Apply ``function`` to every filler in a message, a layer's blocks or a tuple of messages."""
    if isinstance(value, FillerParameter):
        return function(value)
    if isinstance(value, tuple):
        return tuple(map_fillers(item, function) for item in value)
    if isinstance(value, LayerParameter):
        return dataclasses.replace(value, blocks=map_fillers(value.blocks, function))
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    names = (
        name for name, field in get_fields(type(value)).items() if isinstance(field.kind, type)
    )
    return dataclasses.replace(
        value, **{name: map_fillers(getattr(value, name), function) for name in names}
    )


def has_initializer(spec: LayerParameter) -> bool:
    """Whether one of the layer's fillers is a JAX initializer."""
    return map_fillers(spec, lambda filler: dataclasses.replace(filler, initializer=None)) != spec


def has_default_filler(cls: type, field_name: str) -> bool:
    """Whether a composed layer sets this field of the block ``cls`` if the call does not."""
    field = get_fields(cls).get(field_name)
    return (
        field_name == "weight_filler"
        and field is not None
        and field.kind is FillerParameter
        and field.default is None
    )


def _set_default_filler(
    spec: LayerParameter, cls: type, bottom_shape: Sequence[int] | None
) -> LayerParameter:
    if not has_default_filler(cls, "weight_filler"):
        return spec
    block: Any = spec.get_block(cls)
    if block.weight_filler is not None:
        return spec
    # Caffe takes the fan-in from the stored layout, in which these weights have the inputs first.
    # An Embed weight has too, but there it gives the usual variance of 1 / num_output.
    filler = FillerParameter(type=DEFAULT_WEIGHT_FILLER)
    if spec.type == "InnerProduct" and getattr(block, "transpose", False):
        filler = dataclasses.replace(filler, variance_norm="FAN_OUT")
    elif spec.type == "Deconvolution":
        filler = _choose_deconvolution_filler(block, bottom_shape) or filler
    block_name = schema.get_block_name(cls)
    others = (other for other in spec.blocks if schema.get_block_name(type(other)) != block_name)
    block = dataclasses.replace(block, weight_filler=filler)
    return dataclasses.replace(spec, blocks=(*others, block))


def _choose_deconvolution_filler(
    block: Any, bottom_shape: Sequence[int] | None
) -> FillerParameter | None:
    """None means that FAN_IN is right, which it is for groups with as many inputs as outputs."""
    if block.group == 1:
        return FillerParameter(type=DEFAULT_WEIGHT_FILLER, variance_norm="FAN_OUT")
    if bottom_shape is None or not -len(bottom_shape) <= block.axis < len(bottom_shape):
        return None
    channels, *size = bottom_shape[block.axis :]
    if channels == block.num_output or min(channels, block.group) < 1:
        return None
    kernel = make_convolution_window(block, len(size)).kernel
    bound = float(f"{math.sqrt(3 * block.group / (channels * math.prod(kernel))):.6g}")
    return FillerParameter(type="uniform", min=-bound, max=bound)


def assign_fields(
    layer: Any, fields: Mapping[str, Any], initializers: list[Initializer] | None = None
) -> None:
    """Set ``fields`` in a ``LayerParameter`` message, or in the blocks of its type.

    A JAX initializer is valid only with ``initializers``. It is appended to that list, and its
    filler's ``sparse`` field holds its index.
    """
    candidates = _list_field_owners(layer)
    for field, value in fields.items():
        with add_error_location(field):
            owners = [owner for owner in candidates if field in owner.DESCRIPTOR.fields_by_name]
            if not owners:
                names = [name for owner in candidates for name in owner.DESCRIPTOR.fields_by_name]
                hint = format_suggestions(_FIELD_SYNONYMS.get(field, field), names)
                raise NetError(f"unknown field.{hint}")
            # The call has set the layer's own type, so `type` is a block's field if one has it.
            _assign_field(owners[-1 if field == "type" else 0], field, value, initializers)


def _list_field_owners(layer: Any) -> list[Any]:
    """Return the message ``layer``, followed by the blocks of its type."""
    classes = list_blocks(layer.type) if layer.type in registry.list_types() else ()
    blocks = [schema.get_block_name(cls) for cls in classes]
    blocks += [
        descriptor.name
        for descriptor in layer.DESCRIPTOR.fields
        if descriptor.message_type and descriptor.message_type.name == f"{layer.type}Parameter"
    ]
    return [layer, *(getattr(layer, block) for block in blocks)]


def _assign_field(
    message: Any, field: str, value: Any, initializers: list[Initializer] | None
) -> None:
    fields = message.DESCRIPTOR.fields_by_name
    if field not in fields:
        raise NetError(
            f'{message.DESCRIPTOR.name} has no "{field}".{format_suggestions(field, fields)}'
        )
    message_type, target = fields[field].message_type, getattr(message, field)
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    is_list = isinstance(value, list | tuple | range)
    if message_type and message_type.name == "BlobShape" and is_list and value:
        value = {"dim": value} if isinstance(value[0], numbers.Integral | None) else value
    enum_type = fields[field].enum_type
    if enum_type and isinstance(value, str) and value not in enum_type.values_by_name:
        raise NetError(f'"{value}" is not one of {", ".join(enum_type.values_by_name)}')
    if hasattr(target, "extend"):
        for item in value if isinstance(value, list | tuple | range) else [value]:
            if message_type:
                _populate_message(target.add(), field, item, initializers)
            else:
                target.append(item)
    elif message_type:
        _populate_message(target, field, value, initializers)
    else:
        setattr(message, field, value)


def _populate_message(
    message: Any, field: str, value: Any, initializers: list[Initializer] | None
) -> None:
    name = message.DESCRIPTOR.name
    if name == "BlobShape" and not isinstance(value, Mapping):
        value = {"dim": value}
    if name == "BlobShape" and None in np.ravel(np.array(value.get("dim", ()), object)):
        raise NetError("a size must be an integer, not None; a net also runs on other batch sizes")
    if name == "FillerParameter" and callable(value) and initializers is not None:
        initializers.append(Initializer(value, is_weight=field.endswith("weight_filler")))
        value = {"type": _INITIALIZER_TYPE, "sparse": len(initializers) - 1}
    if not isinstance(value, Mapping):
        is_filler_type = name == "FillerParameter" and isinstance(value, str)
        hint = f'; write {{"type": "{value}"}}' if is_filler_type else ""
        raise NetError(f"{name} must be a dict of fields, got {value!r}{hint}")
    message.SetInParent()
    for item_field, item in value.items():
        _assign_field(message, item_field, item, initializers)
