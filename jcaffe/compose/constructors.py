"""`layers`: a constructor for each layer type, with a signature and a docstring of its fields."""

import dataclasses
import functools
import inspect
import keyword
import textwrap
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from jcaffe import registry, schema
from jcaffe.compose import fields
from jcaffe.compose.calls import Top, call_layer
from jcaffe.compose.python_values import FunctionValue
from jcaffe.errors import NetError, format_suggestions
from jcaffe.schema.declare import Field, get_fields

MAX_CACHED_CONSTRUCTORS = 512

# Flax's and PyTorch's names, for suggestions.
_TYPE_SYNONYMS = {
    **dict.fromkeys(("Linear", "Dense"), "InnerProduct"),
    **dict.fromkeys(("Conv", "Conv2d"), "Convolution"),
    **dict.fromkeys(("MaxPool2d", "AvgPool2d"), "Pooling"),
    "Embedding": "Embed",
    "SiLU": "Swish",
}
_COMMON_FIELDS = {
    "name": (None, "The name of the layer and of its top. By default, the type and a number."),
    "ntop": (None, "The number of tops, where neither the type nor the fields imply it."),
    "in_place": (False, "Whether the tops have the names of the bottoms."),
    "param": ((), "A dict for each blob, of its name, lr_mult and decay_mult."),
    "loss_weight": ((), "The weight of each top in the loss."),
}
_OTHER_FIELDS = "**fields: The other fields of a layer, such as top and include, and whole blocks."


class Layers:
    """``layers.Type(*bottoms, **fields)`` returns the layer's `Top`, or a tuple of several.

    A field may belong to the layer or to its type's parameter block. Blocks are dicts, and repeated
    fields are lists. ``help(layers.Type)`` lists the fields. An unknown type or field, or an
    invalid shape, raises `NetError` at the call.
    """

    def __getattr__(self, type_name: str) -> Callable[..., Any]:
        if type_name.startswith("_"):
            raise AttributeError(type_name)
        try:
            variants = fields.list_variants(type_name)
        except NetError as error:
            names = [name for name in dir(self) if name.lower().startswith(type_name.lower())]
            names = [_TYPE_SYNONYMS[type_name]] if type_name in _TYPE_SYNONYMS else names
            hint = format_suggestions(type_name, names, cutoff=0)
            raise NetError(f'unknown layer type "{type_name}".{hint}' if hint else error) from None
        return _create_constructor(type_name, tuple(variants))

    def __dir__(self) -> list[str]:
        return sorted({*registry.list_types(), FunctionValue.layer.type})


#: One constructor for each layer type, such as ``layers.ReLU(x)``.
layers = Layers()


@functools.lru_cache(MAX_CACHED_CONSTRUCTORS)
def _create_constructor(type_name: str, variants: tuple[registry.Layer, ...]) -> Any:
    def construct_layer(*bottoms: Top, **params: Any) -> Any:
        try:
            return call_layer(type_name, bottoms, params).result
        except NetError as error:  # The traceback ends at the caller's line.
            raise error.with_traceback(None) from None

    arguments = _list_block_arguments(type_name) | _COMMON_FIELDS
    parameters = [
        Parameter("bottoms", Parameter.VAR_POSITIONAL),
        *(Parameter(name, Parameter.KEYWORD_ONLY, default=d) for name, (d, _) in arguments.items()),
        Parameter("fields", Parameter.VAR_KEYWORD),
    ]
    descriptions = (inspect.getdoc(v.forward) for v in fields.list_default_variants(type_name))
    lines = [f"{name}: {text}" for name, (_, text) in arguments.items()]
    lines = ["*bottoms: The tops that the layer reads.", *lines, _OTHER_FIELDS]
    constructor: Any = construct_layer
    constructor.__name__ = constructor.__qualname__ = type_name
    constructor.__signature__ = inspect.Signature(parameters)
    constructor.__doc__ = "\n\n".join(
        [
            f"Add a layer of the type {type_name}.",
            *dict.fromkeys(filter(None, descriptions)),
            "Args:\n" + textwrap.indent("\n".join(lines), "    "),
            "Returns:\n    The layer's top, or a tuple of several.",
        ]
    )
    return constructor


def _list_block_arguments(type_name: str) -> dict[str, tuple[Any, str]]:
    """The default and the description of each keyword argument that sets a field of a block."""
    if fields.is_lambda(type_name):
        return {"fn": (Parameter.empty, "The function, which takes an array for each bottom.")}
    # Only a dict of the whole block can set a field that has one of these names.
    shadowed = {*get_fields(schema.LayerParameter), *_COMMON_FIELDS, "bottoms", "fields"} - {"type"}
    arguments: dict[str, tuple[Any, str]] = {}
    for cls in fields.list_blocks(type_name):
        for name, field in get_fields(cls).items():
            if name in shadowed or keyword.iskeyword(name):
                continue
            default = Parameter.empty if field.default is dataclasses.MISSING else field.default
            if fields.has_default_filler(cls, name):
                default = {"type": fields.DEFAULT_WEIGHT_FILLER}
            arguments.setdefault(name, (default, _describe_field(field, default)))
    if type_name == "Input":
        arguments["dtype"] = ("float32", "float32, an integer type or bool. Default: float32.")
    return arguments


def _describe_field(field: Field, default: Any) -> str:
    if field.kind == "enum":
        text = "one of " + ", ".join(f'"{value}"' for value in field.values)
    elif field.kind is schema.FillerParameter:
        text = "a filler as a dict, or a JAX initializer"
    elif field.kind is schema.BlobShape:
        text = "a shape"
    else:
        text = field.kind if isinstance(field.kind, str) else f"{field.kind.__name__} as a dict"
    text += ", or a list of them" if field.repeated else ""
    if default is Parameter.empty:
        return f"{text}. Required."
    if default is None or default == ():
        default = field.proto_default
    return f"{text}." if default is None else f"{text}. Default: {default!r}."
