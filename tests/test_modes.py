"""``train=`` selects the mode of one call."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe import Net
from jcaffe.layers import python
from tests.support.compare import assert_close

KEY = jax.random.key(0)
INPUT = 'input: "x" input_shape { dim: [4, 3] }\n'
INPUTS = {"x": np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)}


def build_net(layer_type, fields="", phase="train"):
    layer = f'layer {{ name: "a" type: "{layer_type}" bottom: "x" top: "y" {fields} }}'
    return Net.from_string(INPUT + layer, phase)


def compute_scale(net, **options):
    return float(net.apply({}, {}, {"x": np.ones((4, 3))}, **options)[0]["y"][0, 0])


@pytest.mark.parametrize("phase", ["train", "test"])
def test_train_argument_selects_batch_or_stored_statistics(phase):
    net, x = build_net("BatchNorm", "loss_weight: 1", phase), INPUTS["x"]
    out, state = net.apply(*net.init(KEY), INPUTS, train=True)
    assert_close(out["y"], (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5), 1e-5)
    expected = (2 * x - x.mean(0)) / np.sqrt(x.var(0, ddof=1) + 1e-5)
    loss, (_, unchanged) = net.loss({}, state, {"x": 2 * x}, train=False)
    assert_close((loss, unchanged), (expected.sum(), state), 1e-4)
    assert_close(net.predictor({}, state, train=False)({"x": 2 * x})["y"], expected, 1e-5)


def test_layer_phase_overrides_train_argument():
    net = build_net("Dropout", "phase: TEST")
    assert compute_scale(net, train=True) == 1


def test_each_mode_is_traced_once():
    traced_modes = []

    @jcaffe.layer("Moded")
    def forward(cfg, params, x, *, train):
        traced_modes.append(train)
        return x * (2 if train else 3)

    net = build_net("Moded")
    assert [compute_scale(net), compute_scale(net, train=False)] == [2, 3]
    traced_modes.clear()
    assert [compute_scale(net, train=mode) for mode in (True, False, None, False)] == [2, 3, 2, 3]
    assert traced_modes == []


def test_setup_that_reads_train_runs_outside_the_enclosing_trace():
    layer = jcaffe.layer("Moded")(lambda cfg, params, x: x * cfg)
    layer.def_setup(lambda cfg, x, *, train: jnp.ones(()) * (2 if train else 3))
    net = build_net("Moded")
    assert jax.jit(lambda x: net.apply({}, {}, {"x": x}, train=False)[0]["y"])(
        jnp.ones((4, 3))
    ).all()
    assert [compute_scale(net), compute_scale(net, train=False)] == [2, 3]


def test_other_mode_does_not_open_data_source():
    opened_modes = []

    @jcaffe.layer("Ones", data=True)
    def read_ones(cfg, *, train):
        opened_modes.append(train)
        return iter([np.ones((4, 3))])

    text = 'layer { type: "Ones" top: "x" } layer { type: "Dropout" bottom: "x" top: "y" }'
    assert compute_scale(Net.from_string(text, "train"), train=False) == 1
    assert opened_modes == [True]


@pytest.mark.parametrize(("reads_phase_in_setup", "object_count"), [(False, 1), (True, 2)])
def test_python_layer_is_shared_unless_its_setup_reads_phase(
    monkeypatch, reads_phase_in_setup, object_count
):
    objects = []

    class Moded(python.Layer):
        def setup(self, bottom, top):
            objects.append(self)
            self.saved_phase = self.phase if reads_phase_in_setup else None

        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].shape)

        def forward(self, bottom, top):
            top[0].data[...] = 2 + (self.saved_phase if reads_phase_in_setup else self.phase)

    monkeypatch.setitem(sys.modules, "moded", types.SimpleNamespace(Moded=Moded))
    net = build_net("Python", 'python_param { module: "moded" layer: "Moded" }')
    assert [compute_scale(net, train=mode) for mode in (None, False, True, False)] == [2, 3, 2, 3]
    assert len(objects) == object_count
    assert net != net.replace(level=0)  # Each has its own object, with its own state.
