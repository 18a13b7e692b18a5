"""The ways to name a layer, its settings and its tolerances, and the errors for mistakes."""

import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.compose import layers as L
from jcaffe.testing import check_layer, check_net


@pytest.fixture
def gain():
    """A layer whose backward is correct only for ``factor=3``."""

    @jcaffe.config("gain_param")
    class GainParameter:
        factor: float = 1.0

    layer = jcaffe.layer("Gain", config=GainParameter)(lambda cfg, params, x: cfg.factor * x)
    layer.def_backward(lambda cfg, params, x, y, dy: ({}, 3 * dy))
    return layer


def test_settings_reach_the_layer(gain):
    assert check_layer(gain, (3,), config=gain.config(factor=3)).ok
    for target in (gain, "Gain", L.Gain):
        assert check_layer(target, (3,), factor=3).ok
    with pytest.raises(AssertionError):
        check_layer(gain, (3,))


def test_layer_object_is_checked_after_its_type_is_registered_again(gain):
    jcaffe.layer("Gain")(lambda cfg, params, x: x)
    with pytest.raises(AssertionError):
        check_layer(gain, (3,), factor=2)


def test_tolerances_admit_an_approximate_backward(gain):
    for options in ({"rtol": 0.02}, {"rtol": 0, "atol": 0.06}):
        (layer,) = check_layer(gain, (3,), factor=3.03, **options).layers
        assert len(layer.comparisons) == 2
    for options in ({"rtol": 0.005}, {"atol": 1e-3}):
        with pytest.raises(AssertionError):
            check_layer(gain, (3,), factor=3.03, **options)
    net = jcaffe.Net.from_layers(L.Gain(L.Input(shape=(3,)), factor=3.03), phase="train")
    assert not check_net(net)
    assert "agrees" in check_net(net, rtol=0.02).end_to_end


def test_step_size_sets_the_perturbation():
    inputs = []
    layer = jcaffe.layer("Spy", host=True)(lambda cfg, params, x: inputs.append(x.item()) or x)
    layer.def_backward(lambda cfg, params, x, y, dy: ({}, dy))
    check_layer(layer, np.array([2.0]), step_size=0.25)
    assert {1.5, 2.5} <= set(inputs)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((jnp.sin, (3,)), {}, "@jcaffe.layer"),
        (((3,), "ReLU"), {}, "first argument must be a layer"),
        (("Relu6x", (3,)), {}, "unknown layer type"),
        (("ReLU",), {}, "takes 1 bottom, not 0"),
        (("ReLU", 2, 3), {}, r"bottom 0 must be a shape, such as \(2, 3\)"),
        (("Eltwise", [(2, 3), (2, 3)]), {}, "one argument for each bottom"),
        (("ReLU", {"x": np.ones(3)}), {}, "bottom 0 must be"),
        (("ReLU", (2, -1)), {}, "bottom 0 must be"),
        (("ReLU", (3,)), {"negativ_slope": 1}, "negative_slope"),
        (('type: "ReLU"', (3,)), {"negative_slope": 1}, "prototxt text takes neither"),
        (("Lambda", (3,)), {}, "fn must be a function"),
        (("ReLU", (3,)), {"cfg": None}, "config="),
        (("ReLU", (3,)), {"config": {"negative_slope": 1}}, "an instance of ReLUParameter"),
        (("ReLU", (3,)), {"seed": np.zeros(2)}, "seed must be"),
        (("ReLU", (3,)), {"dtype": int}, "float64 or float32"),
        (("ReLU", (3,)), {"rtol": -1}, "rtol must be"),
        (("ReLU", (3,)), {"step_size": 0}, "step_size must be"),
        (("ReLU", (3,)), {"reference": np.ones(3)}, "reference must be a function"),
        (("ReLU", (3,)), {"reference": lambda x: x}, "reference must be a function"),
        (("ReLU", (3,)), {"reference": lambda cfg, params, x: x.relu()}, "on NumPy arrays, Attr"),
    ],
)
def test_invalid_argument_raises_one_line(arguments, options, message):
    with pytest.raises(jcaffe.Error, match=message) as caught:
        check_layer(*arguments, **options)
    assert "\n" not in str(caught.value)


def test_check_net_rejects_invalid_arguments():
    net = jcaffe.Net.from_layers(L.Bias(L.Input(shape=(2, 3), name="x")))
    with pytest.raises(jcaffe.Error, match=r"must be a jcaffe\.Net"):
        check_net("net.prototxt")
    with pytest.raises(jcaffe.Error, match='contains the input "x"'):
        check_net(net, {"x": np.ones((2, 3))})
    with pytest.raises(jcaffe.Error, match="use check_net"):
        check_layer(net)
