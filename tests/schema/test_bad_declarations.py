"""An invalid declaration raises immediately, and leaves the schema usable."""

import math
from typing import Annotated, Literal

import numpy as np
import pytest

from jcaffe import formats, registry
from jcaffe.schema import (
    Enum,
    FillerParameter,
    Int64,
    UInt,
    config,
    field,
    get_message_class,
    message,
)


def declare_block(hint, default, field_name="value", block_name="odd_param", number=None):
    members = {"__annotations__": {field_name: hint}, field_name: default}
    return config(block_name, number)(type("Odd", (), members))


def check_schema_is_usable():
    (layer,) = formats.parse_net('layer { type: "ReLU" relu_param { negative_slope: 2 } }').layer
    assert layer.blocks[0].negative_slope == 2


@pytest.mark.parametrize(
    "hint, default",
    [
        (int, 1e4),
        (int, 2**31),
        (int, True),
        (int, "3"),
        (UInt, -1),
        (Int64, 2**63),
        (float, 1e-50),
        (float, 1e-40),
        (float, 1e39),
        (float, 10**400),
        (float, "0.5"),
        (bool, "false"),
        (str, b"text"),
        (bytes, "text"),
        (Literal["A", "B"], 1),
        (tuple[int, ...], 3),
        (tuple[int, ...], (1, 2.5)),
        (FillerParameter, "xavier"),
        (int | None, field(None, proto_default=0.5)),
        (int, field(0, number=0)),
        (int, field(0, number=19000)),
        (int, field(0, number=2**29)),
        (int, field(0, label="optional!")),
        (Annotated[Literal["A", "B"], Enum("Kind", (1,))], "A"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_invalid_field_error_names_class_and_field(hint, default):
    with pytest.raises(TypeError, match=r"Odd\.value: "):
        declare_block(hint, default)
    check_schema_is_usable()


def test_invalid_nested_message_raises_at_declaration():
    with pytest.raises(TypeError, match=r"Inner\.count: the default 1\.5 is not an int"):

        @message
        class Inner:
            count: int = 1.5


@pytest.mark.parametrize(
    "hint, default, options",
    [
        (int, 1, {"field_name": "größe"}),
        (int, 1, {"number": -1}),
        (str, "\udc80", {}),
        (Annotated[Literal["TRAIN", "OTHER"], Enum("Mode", top_level=True)], "TRAIN", {}),
        (Annotated[Literal["A"], Enum("not a name")], "A", {}),
        (Annotated[Literal["A"], Enum("Kind", (2**40,))], "A", {}),
        (int, 1.5, {"block_name": "relu_param"}),
    ],
)
def test_block_rejected_by_protobuf_is_not_registered(hint, default, options):
    with pytest.raises(TypeError, match=r"Odd|odd_param"):
        declare_block(hint, default, **options)
    check_schema_is_usable()


@pytest.mark.parametrize(
    "hint, default",
    [
        (int, -(2**31)),
        (int, np.int64(7)),
        (UInt, 2**32 - 1),
        (float, 3),
        (float, -math.inf),
        (float, 3.4028235e38),
        (float, 1.17549435e-38),
        (str, 'größe "\\'),
    ],
)
def test_boundary_default_is_accepted(hint, default):
    assert declare_block(hint, default)().value == default
    expected = np.float32(default) if hint is float else default
    assert get_message_class("Odd")().value == expected


@pytest.mark.parametrize(
    "aliases, options, message",
    [
        ((FillerParameter,), {}, "an alias"),
        ((), {"when": 3}, "when"),
        ((), {"engine": 3}, "engine"),
    ],
)
def test_invalid_layer_declaration_leaves_registry_unchanged(aliases, options, message):
    expected = registry.list_types(), registry.get("ReLU")
    with pytest.raises(TypeError, match=f"{message} must be"):
        registry.layer("ReLU", *aliases, **options)(lambda cfg, params, x: x)
    assert (registry.list_types(), registry.get("ReLU")) == expected
