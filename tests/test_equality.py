"""Nets are equal if and only if they compute the same results."""

import functools
import sys
import threading
import types

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe import Net
from jcaffe.compose import layers as L

TEXT = """
    input: "x" input_shape { dim: [2, 3] }
    layer { name: "fc" type: "InnerProduct" bottom: "x" top: "h"
            inner_product_param { num_output: 1 bias_term: false }
            blobs { shape { dim: [1, 3] } data: [1, 2, 3] } }
    layer { name: "act" type: "ReLU" bottom: "h" top: "y" }"""
USER_NET = 'input: "x" input_shape { dim: 1 } layer { type: "Mine" bottom: "x" top: "y" }'
CELL = """
import types
import jax, jax.numpy as jnp, jcaffe

SETTINGS, TABLE, calls = {"scale": 2}, jnp.arange(3.0), []
helpers = types.ModuleType("helpers")
helpers.shift = lambda x: x + 10

@jcaffe.config("mine_param")
class MineParameter:
    gain: float = 1.5

class Offset:
    value = 20

@jax.jit
def square(x, power=2):
    return x**power

def create_scaler(factor):
    return lambda x: x * factor

scale = create_scaler(30)

@jcaffe.layer("Mine", config=MineParameter)
def mine(cfg, params, x):
    calls.append(x)
    y = cfg.gain * square(jnp.sin(x)) * SETTINGS["scale"] + TABLE.sum()
    return scale(helpers.shift(y)) + Offset().value

@mine.def_backward
def backward(cfg, params, x, y, dy):
    return {}, 40 * dy
"""


def run_cell(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return Net.from_string(USER_NET), namespace


def test_nets_with_one_definition_are_equal(tmp_path):
    (tmp_path / "net.prototxt").write_text("\n\n" + TEXT)
    net = Net.from_string(TEXT)
    others = [
        Net.from_prototxt(tmp_path / "net.prototxt"),
        net.replace(),
        net.replace(phase="train", backward="auto").replace(phase="test", backward="hand"),
    ]
    assert {net, *others} == {net}
    assert net != TEXT


def test_each_option_and_field_distinguishes_nets():
    net = Net.from_string(TEXT)
    options = {
        "phase": "train",
        "level": 1,
        "stages": ["a"],
        "root": "..",
        "train": True,
        "backward": "auto",
        "compute_dtype": "bfloat16",
        "optimise": False,
        "shapes": {"x": (5, 3)},
    }
    edits = [("2, 3] }", "4, 3] }"), ("[1, 2, 3]", "[1, 2, 4]"), ("ReLU", "TanH"), ("act", "a")]
    nets = [net, *(net.replace(**{name: value}) for name, value in options.items())]
    nets += [Net.from_string(TEXT.replace(*edit)) for edit in edits]
    assert len(set(nets)) == len(nets)


def test_unchanged_cell_gives_equal_net():
    assert run_cell(CELL)[0] == run_cell("\n" + CELL)[0] == Net.from_string(USER_NET)


@pytest.mark.parametrize(
    "edit",
    [
        ("jnp.sin", "jnp.cos"),
        ('"scale": 2', '"scale": 3'),
        ("arange(3.0)", "ones(3)"),
        ("x + 10", "x - 10"),
        ("1.5", "2.5"),
        ("value = 20", "value = 21"),
        ("power=2", "power=3"),
        ("scaler(30)", "scaler(31)"),
        ("40 * dy", "41 * dy"),
    ],
)
def test_edited_cell_gives_unequal_net(edit):
    assert run_cell(CELL)[0] != run_cell(CELL.replace(*edit))[0]


def test_static_net_is_traced_again_only_after_a_change():
    traced_nets = []

    @functools.partial(jax.jit, static_argnums=0)
    def compute_output(net):
        traced_nets.append(net)
        return net.apply({}, {}, {"x": np.ones(1)})[0]["y"]

    net, namespace = run_cell(CELL)
    first, second = compute_output(net), compute_output(Net.from_string(USER_NET))
    assert first == second and len(traced_nets) == 1
    namespace["SETTINGS"]["scale"] = 5
    assert compute_output(Net.from_string(USER_NET)) > first


def test_layer_of_another_phase_distinguishes_nets():
    def build_net(factor):
        jcaffe.layer("Mine")(lambda cfg, params, x: factor * x)
        return Net.from_string(USER_NET.replace('top: "y"', 'top: "y" include { phase: TRAIN }'))

    assert build_net(1) == build_net(1) != build_net(2)


def test_net_with_opaque_object_equals_only_itself():
    lock = threading.Lock()
    jcaffe.layer("Mine")(lambda cfg, params, x: x + lock.locked())
    net = Net.from_string(USER_NET)
    assert net in {net} and net != Net.from_string(USER_NET)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_function_attributes_are_compared(wrap):
    def build_scaled_net(scale):
        function = wrap(lambda x: x * function.scale)
        function.scale = scale
        return Net.from_layers(L.Lambda(L.Input(shape=(1,)), fn=function))

    assert build_scaled_net(1.0) == build_scaled_net(1.0) != build_scaled_net(2.0)


def test_module_that_a_function_imports_is_compared(monkeypatch):
    module = types.ModuleType("user_settings")
    monkeypatch.setitem(sys.modules, "user_settings", module)

    def import_module(x):
        import user_settings

        return x * user_settings.SCALE

    def import_name(x):
        from user_settings import SCALE

        return x * SCALE

    def build_scaled_net(function, scale):
        module.SCALE = scale
        return Net.from_layers(L.Lambda(L.Input(shape=(1,)), fn=function))

    for function in import_module, import_name, lambda x, settings=module: x * settings.SCALE:
        first, second, third = [build_scaled_net(function, scale) for scale in (1.0, 1.0, 2.0)]
        assert first == second != third
