"""Declares protobuf messages as frozen dataclasses."""

import dataclasses
import inspect
import math
import sys
import types
import typing
from dataclasses import MISSING
from numbers import Integral, Real
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import numpy as np

from jcaffe._utils import builtin_loader

T = TypeVar("T")

UInt = Annotated[int, "uint32"]
Int64 = Annotated[int, "int64"]
Double = Annotated[float, "double"]

_SCALAR_TYPES = {int: "int32", float: "float", bool: "bool", str: "string", bytes: "bytes"}
_INTEGER_RANGES = {"int32": (-(2**31), 2**31), "uint32": (0, 2**32), "int64": (-(2**63), 2**63)}

# Protobuf requires a number for every field. Generated numbers start here.
FIRST_GENERATED_NUMBER = 500_000_000


class Enum(NamedTuple):
    """Annotates a ``Literal`` with its protobuf name and numbers.

    For example, ``Annotated[Literal["L1", "L2"], Enum("Norm", (1, 2))]``. A ``Literal`` without
    this annotation is named after its field.

    Attributes:
        name: The enum's name.
        numbers: One number per value. By default they count from 0.
        top_level: Whether the enum is declared in the package instead of in its message.
    """

    name: str
    numbers: tuple[int, ...] = ()
    top_level: bool = False


class Field(NamedTuple):
    """The protobuf description of one field of a message."""

    name: str
    kind: Any  # A scalar's protobuf name, "enum", a message class, or np.ndarray for a blob.
    number: int | None = None
    repeated: bool = False
    default: Any = None  # MISSING for a required field.
    proto_default: Any = None
    label: str | None = None
    enum: Enum = Enum("")
    values: tuple[str, ...] = ()


class Block(NamedTuple):
    """A registered block of a layer's definition, such as ``convolution_param``."""

    name: str
    number: int | None
    cls: type


_blocks: dict[str, Block] = {}


def field(
    default: Any = MISSING,
    *,
    number: int | None = None,
    proto_default: Any = None,
    label: Literal["required", "packed"] | None = None,
) -> Any:
    """Declare a field with its ``caffe.proto`` metadata.

    Args:
        default: The default value. A field without one is required.
        number: The field number in ``caffe.proto``, or None to generate one.
        proto_default: The value that ``caffe_pb2`` returns for an unset ``T | None`` field.
        label: The label, for fields that ``caffe.proto`` declares required or packed.

    Returns:
        A `dataclasses.field` to assign in the class body.
    """
    settings = {"number": number, "proto_default": proto_default, "label": label}
    return dataclasses.field(default=default, metadata=settings)


def metadata_field(default: Any, *, compare: bool = False) -> Any:
    """Declare an attribute that is not a protobuf field. ``compare`` includes it in ``==``."""
    return dataclasses.field(default=default, compare=compare, metadata={"is_metadata": True})


@typing.dataclass_transform(frozen_default=True, kw_only_default=True)
def message(cls: type[T]) -> type[T]:
    """Decorate a class as a nested message, for use as the type of a block's field.

    Args:
        cls: A class with annotated fields, of the types that `config` accepts.

    Returns:
        The class as a frozen, keyword-only dataclass.

    Raises:
        TypeError: If a field's type, default or number is invalid.
    """
    return declare_class(cls, sys._getframe(1))


def add_block(block: Block) -> None:
    """Register a block, replacing any block with the same name."""
    block.cls._block_name = block.name  # type: ignore[attr-defined]
    _blocks[block.name] = block


def list_registered_blocks() -> tuple[Block, ...]:
    """Return every block that a layer's definition can contain."""
    builtin_loader.load_builtin_layers()
    return tuple(_blocks.values())


def get_block_name(cls: type) -> str:
    """Return the name of a block in a prototxt.

    Args:
        cls: A class decorated with `config`.

    Returns:
        The registered name, such as ``"convolution_param"``.

    Raises:
        TypeError: If ``cls`` is not registered.
    """
    if not hasattr(cls, "_block_name"):
        raise TypeError(f'{cls} is not a block: decorate it with @jcaffe.config("..._param")')
    return cls._block_name


def get_fields(cls: type) -> dict[str, Field]:
    """Return the fields of a declared class, by name."""
    return cls._message_fields  # type: ignore[attr-defined]


def declare_class(cls: type[T], caller: types.FrameType) -> type[T]:
    """Make ``cls``, which the frame ``caller`` defines, a frozen dataclass with valid fields."""
    if not isinstance(cls, type):
        raise TypeError(f"a block must be a class with annotated fields, not {cls!r}")
    if "__dataclass_fields__" in vars(cls) and "_message_fields" not in vars(cls):
        raise TypeError(f"{cls.__name__}: remove @dataclass, since the decorator applies it")
    # String annotations may refer to classes in the caller's local scope.
    cls.__annotations__ = inspect.get_annotations(
        cls, globals=caller.f_globals, locals=dict(caller.f_locals), eval_str=True
    )
    for name, value in vars(cls).items():
        is_annotated = name in cls.__annotations__
        if is_annotated and isinstance(value, list):
            raise TypeError(f"{cls.__name__}.{name}: the default must be a tuple, not {value!r}")
        # An upper-case or private attribute is a class constant.
        is_setting = name[0].islower() and type(value) in _SCALAR_TYPES
        if is_setting and not is_annotated:
            raise TypeError(
                f"{cls.__name__}.{name}: a field needs a type annotation, as in "
                f"{name}: {type(value).__name__} = {value!r}"
            )
    cls = dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    cls._message_fields = {  # type: ignore[attr-defined]
        attribute.name: _describe_field(cls, attribute)
        for attribute in dataclasses.fields(cls)  # type: ignore[arg-type]
        if "is_metadata" not in attribute.metadata
    }
    for spec in get_fields(cls).values():
        _check_field(spec, f"{cls.__name__}.{spec.name}")
    return cls


def _check_field(spec: Field, location: str) -> None:
    """All blocks share one protobuf schema, so a field that protobuf rejects would break it."""
    if not spec.name.isascii():
        raise TypeError(f"{location}: a field's name must be ASCII")
    check_field_number(spec.number, location)
    if spec.label not in (None, "required", "packed"):
        raise TypeError(f'{location}: label must be "required" or "packed", not {spec.label!r}')
    if len(spec.enum.numbers) != len(spec.values):
        raise TypeError(
            f"{location}: the enum has {spec.values} but the numbers {spec.enum.numbers}"
        )
    for default in (spec.default, spec.proto_default):
        if default is None or default is MISSING:
            continue
        if spec.repeated and not isinstance(default, tuple):
            raise TypeError(f"{location}: the default must be a tuple, not {default!r}")
        for value in default if spec.repeated else (default,):
            if expected := _find_default_mismatch(spec, value):
                raise TypeError(f"{location}: the default {value!r} is not {expected}")


def check_field_number(number: object, location: str) -> None:
    """Raise `TypeError` unless a field or a block can have this number, or it is None."""
    is_valid = _is_integer(number, 1, FIRST_GENERATED_NUMBER) and not _is_integer(
        number, 19000, 20000
    )
    if number is not None and not is_valid:
        raise TypeError(
            f"{location}: number must be an int from 1 to {FIRST_GENERATED_NUMBER - 1:,}, outside "
            f"protobuf's reserved 19,000 to 19,999, not {number!r}"
        )


def _is_integer(value: Any, start: int, stop: int) -> bool:
    return (
        isinstance(value, Integral) and not isinstance(value, bool) and start <= int(value) < stop
    )


def _find_default_mismatch(spec: Field, value: Any) -> str | None:
    """Describe the expected value if ``value`` is invalid for the field, else return None."""
    if spec.kind == "enum":
        return None if value in spec.values else f"one of {spec.values}"
    if spec.kind in _INTEGER_RANGES:
        start, stop = _INTEGER_RANGES[spec.kind]
        return None if _is_integer(value, start, stop) else f"an int from {start:,} to {stop - 1:,}"
    if spec.kind in ("float", "double"):
        if not isinstance(value, Real) or isinstance(value, bool):
            return "a float"
        limits = np.finfo("f4" if spec.kind == "float" else "f8")
        magnitude: Any = abs(value)  # An int may be too large for `float`.
        # The margins are for decimals that round to a limit. Protobuf rejects subnormal defaults.
        overflows = float(limits.max) * (1 + 2**-25) < magnitude < math.inf
        underflows = 0 < magnitude < float(limits.smallest_normal) * (1 - 2**-26)
        return f"in the normal range of {limits.dtype}" if overflows or underflows else None
    if spec.kind == "bool":
        return None if value in (False, True) else "True or False"
    expected_type = {"string": str, "bytes": bytes}.get(spec.kind, spec.kind)
    return None if isinstance(value, expected_type) else f"of type {expected_type.__name__}"


def _describe_field(cls: type, attribute: dataclasses.Field) -> Field:
    location = f"{cls.__name__}.{attribute.name}"
    default = attribute.default
    if attribute.default_factory is not MISSING:
        default = attribute.default_factory()
    spec = Field(attribute.name, None, default=default, **attribute.metadata)
    hint: Any = attribute.type
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        options = [option for option in typing.get_args(hint) if option is not type(None)]
        hint = options[0] if len(options) == 1 else hint
    if typing.get_origin(hint) is tuple and typing.get_args(hint)[1:] == (...,):
        hint, spec = typing.get_args(hint)[0], spec._replace(repeated=True)
    hint, *annotations = typing.get_args(hint) if typing.get_origin(hint) is Annotated else (hint,)

    if typing.get_origin(hint) is Literal:
        values = typing.get_args(hint)
        if not all(isinstance(v, str) and v.isidentifier() and v.isascii() for v in values):
            raise TypeError(f"{location}: an enum's values must be ASCII identifiers, not {values}")
        enums = (annotation for annotation in annotations if isinstance(annotation, Enum))
        enum = next(enums, Enum(attribute.name.title().replace("_", "")))
        enum = enum._replace(numbers=enum.numbers or tuple(range(len(values))))
        return spec._replace(kind="enum", enum=enum, values=values)
    if hint in _SCALAR_TYPES:
        widths = (
            annotation for annotation in annotations if annotation in ("uint32", "int64", "double")
        )
        return spec._replace(kind=next(widths, _SCALAR_TYPES[hint]))
    if hint is np.ndarray or hasattr(hint, "_message_fields"):
        return spec._replace(kind=hint)
    raise TypeError(
        f"{location}: unsupported type {attribute.type}. Use int, float, bool, str, bytes, "
        "Literal[...], a class decorated with jcaffe.schema.message, tuple[T, ...] or T | None"
    )
