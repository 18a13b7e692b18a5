import dataclasses
from typing import Annotated, Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jcaffe.formats import parse_layer, to_text
from jcaffe.schema import (
    Enum,
    FillerParameter,
    Int64,
    LayerParameter,
    UInt,
    config,
    field,
    from_proto,
    get_block_name,
    get_message_class,
    message,
    to_proto,
)

CELL = """
from typing import Literal
from jcaffe.schema import config, message

def declare():
    @message
    class Inner:
        size: int = 2

    @config("cell_param")
    class Cell:
        inner: Inner | None = None
        mode: Literal["A", "B"] = "B"

    return Cell
"""


@pytest.fixture
def block_class():
    @message
    class Inner:
        size: int = 2

    @config("all_types_param")
    class AllTypes:
        required_value: UInt
        integer: int = -3
        long: Int64 = 0
        real: float = 0.5
        flag: bool = True
        text: str = "é"
        raw: bytes = b"\0\xff"
        optional: int | None = None
        reals: tuple[float, ...] = ()
        norm: Annotated[Literal["L1", "L2"], Enum("Norm", (1, 2))] = "L2"
        norms: tuple[Literal["L1", "MAX"], ...] = ()  # Shares the value L1 with `norm`.
        inner: Inner = Inner()
        fillers: tuple[FillerParameter, ...] = ()

    return AllTypes


def test_every_field_type_is_parsed(block_class):
    layer = parse_layer("""all_types_param {
        required_value: 1 long: 5000000000 real: 0.1 flag: 0 text: '' raw: "\\001" optional: 0
        reals: [1., 1e-9] norm: 1 norms: MAX norms: L1 inner { size: 7 } fillers { std: 0.01 } }""")
    assert dataclasses.asdict(layer.get_block(block_class)) == {
        "required_value": 1,
        "integer": -3,
        "long": 5_000_000_000,
        "real": 0.1,
        "flag": False,
        "text": "",
        "raw": b"\x01",
        "optional": 0,
        "reals": (1.0, 1e-9),
        "norm": "L1",
        "norms": ("MAX", "L1"),
        "inner": {"size": 7},
        "fillers": (dataclasses.asdict(FillerParameter(std=0.01)),),
    }


def test_protobuf_class_has_declared_defaults(block_class):
    block = get_message_class("LayerParameter")().all_types_param
    assert (block.integer, block.real, block.flag, block.norm) == (-3, 0.5, True, 2)
    assert (block.text, block.raw) == ("é", b"\0\xff")


@given(
    integer=st.integers(-(2**31), 2**31 - 1),
    real=st.floats(width=32, allow_nan=False),
    text=st.text(),
    raw=st.binary(),
    optional=st.none() | st.integers(0, 1),
    norms=st.lists(st.sampled_from(["L1", "MAX"])).map(tuple),
)
def test_text_and_messages_round_trip(block_class, real, **values):
    layer = LayerParameter(blocks=(block_class(required_value=0, real=real, **values),))
    for decoded in (parse_layer(to_text(layer)), from_proto(to_proto(layer))):
        block = decoded.get_block(block_class)
        assert np.float32(block.real) == np.float32(real)
        assert dataclasses.replace(block, real=real) == layer.blocks[0]


def test_error_names_missing_required_field(block_class):
    assert (
        parse_layer("all_types_param { }").parse_error
        == "all_types_param is missing the required field required_value"
    )
    with pytest.raises(
        ValueError, match="all_types_param is missing the required field required_value"
    ):
        parse_layer("").get_block(block_class)


def test_blocks_are_frozen_and_hashable(block_class):
    assert get_block_name(block_class) == "all_types_param"
    assert (
        len(
            {
                block_class(required_value=1),
                block_class(required_value=1),
                block_class(required_value=2),
            }
        )
        == 2
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        block_class(required_value=1).integer = 2


@pytest.mark.parametrize("future", ["", "from __future__ import annotations"])
def test_block_can_be_redeclared(future):
    cell = {"__name__": "not_a_module"}
    exec(future + CELL, cell)
    first = cell["declare"]()
    earlier = parse_layer("cell_param { mode: A }")
    second = cell["declare"]()
    assert second is not first
    assert earlier.get_block(second) == second(mode="A")
    assert parse_layer(to_text(earlier)).blocks == (second(mode="A"),)
    assert parse_layer("cell_param { inner { } }").get_block(second).inner.size == 2


def test_user_block_does_not_displace_stock_name_or_number():
    @config("colliding_param", 117)
    class InnerProductParameter:
        size: int = field(0, number=1)

    fields = get_message_class("LayerParameter").DESCRIPTOR.fields_by_name
    assert fields["inner_product_param"].number == 117
    assert get_message_class("InnerProductParameter")().bias_term
    layer = parse_layer("colliding_param { size: 2 }")
    assert layer.blocks == (InnerProductParameter(size=2),)
    assert to_proto(layer, numbered_only=True).SerializeToString() == b""


@pytest.mark.parametrize("hint", [list[int], dict, int | str, tuple[int, int], Literal[1, 2]])
def test_unsupported_field_type_is_rejected(hint):
    with pytest.raises(TypeError, match=r"Odd\.x"):
        config("odd_param")(type("Odd", (), {"__annotations__": {"x": hint}}))


def test_config_rejects_missing_or_reserved_name():
    with pytest.raises(TypeError, match="name of a block"):
        config(type("Bare", (), {}))
    with pytest.raises(ValueError, match="a field of every layer"):
        config("top")
