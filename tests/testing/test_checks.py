"""The checkers accept correct gradients and reject incorrect ones."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.testing import check_layer, check_net


def register_gain(weight_error=1.0, input_error=1.0, **declarations):
    """``y = sin(x) * weight``, with its gradients scaled."""
    xp = np if declarations.get("host") else jnp
    layer = jcaffe.layer("Gain", params=("weight",), **declarations)(
        lambda cfg, params, x: xp.sin(x) * params["weight"]
    )
    layer.def_init(lambda cfg, key, x: {"weight": jnp.zeros(x.shape[1:], x.dtype)})

    @layer.def_backward
    def compute_gradients(cfg, params, x, y, dy):
        dw, dx = (dy * xp.sin(x)).sum(axis=0), dy * xp.cos(x) * params["weight"]
        return {"weight": weight_error * dw}, input_error * dx


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("host", [False, True])
def test_correct_gradient_matches_every_reference(host, dtype):
    register_gain(host=host)
    (layer,) = check_layer('type: "Gain"', (3, 200), dtype=dtype).layers
    assert len(layer.comparisons) == (2 if host else 4)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("host", [False, True])
@pytest.mark.parametrize(
    ("errors", "array_name"), [((1.01, 1), 'parameter "weight"'), ((1, 0.99), 'bottom 0 "x"')]
)
def test_one_percent_error_is_reported_with_array_name(errors, array_name, host, dtype):
    register_gain(*errors, host=host)
    with pytest.raises(AssertionError) as caught:
        check_layer('type: "Gain"', (3, 4), dtype=dtype)
    lines = str(caught.value).splitlines()
    assert len(lines) == (1 if host else 2)
    for line in lines:
        actual, expected = re.search(
            rf"{array_name} at \[.+\] is (\S+), but .* it is (\S+)", line
        ).groups()
        assert float(actual) / float(expected) == pytest.approx(np.prod(errors), abs=2e-3)


def test_message_names_element_with_largest_error():
    error_factors = np.ones((3, 4))
    error_factors[2, 1] = 2
    register_gain(input_error=error_factors)
    with pytest.raises(AssertionError, match=r'"x" at \[2, 1\]'):
        check_layer('type: "Gain"', (3, 4))


@pytest.mark.parametrize("error", [np.nan, 0.0, -1.0])
def test_nan_zero_and_reversed_gradients_fail(error):
    register_gain(input_error=error)
    with pytest.raises(AssertionError, match="bottom 0"):
        check_layer('type: "Gain"', (3, 4))


def test_tolerance_is_relative_to_gradient_scale():
    tiny = jcaffe.layer("Tiny")(lambda cfg, params, x: 1e-12 * x)
    tiny.def_backward(lambda cfg, params, x, y, dy: ({}, 1.01e-12 * dy))
    with pytest.raises(AssertionError):
        check_layer('type: "Tiny"', (3,))


def test_finite_differences_detect_wrong_custom_jvp_in_forward():
    square = jax.custom_jvp(lambda x: x * x)
    square.defjvps(lambda dx, y, x: dx * x)
    jcaffe.layer("Square")(lambda cfg, params, x: square(x))
    with pytest.raises(AssertionError, match="finite differences"):
        check_layer('type: "Square"', (3, 4))


def test_non_finite_forward_fails():
    root = jcaffe.layer("Root")(lambda cfg, params, x: jnp.sqrt(x))
    with pytest.raises(AssertionError, match="def_example"):
        check_layer('type: "Root"', (3, 4))
    root.def_example(lambda cfg, key, x: abs(x) + 0.1)
    assert check_layer('type: "Root"', (3, 4)).layers[0].comparisons


def test_a_bottom_for_which_backward_returns_none_is_a_label():
    weigh = jcaffe.layer("Weigh", bottoms=2, loss=True)(lambda cfg, p, x: (x[0] * x[1]).sum())
    weigh.def_backward(lambda cfg, params, x, y, dy: ({}, (dy * x[1], None)))
    (layer,) = check_layer('type: "Weigh"', (3,), (3,)).layers
    assert {c.array for c in layer.comparisons} == {'bottom 0 "x0"'}
    assert layer.note == 'backward returns None for bottom 1 "x1"'


@pytest.mark.parametrize(
    ("text", "message"),
    [('layer { type: "ReLU" }', "the fields of a layer"), ('type: "Input"', "data layer")],
)
def test_invalid_layer_text_is_rejected(text, message):
    with pytest.raises(jcaffe.Error, match=message):
        check_layer(text, (2,))


def test_both_phases_are_checked():
    mode = jcaffe.layer("Mode")(lambda cfg, params, x, *, train: 2 * x if train else x)
    mode.def_backward(lambda cfg, params, x, y, dy: ({}, dy))
    with pytest.raises(AssertionError, match="Mode, train"):
        check_layer('type: "Mode"', (3,))


@pytest.mark.parametrize("error", [1.0, 2.0])
def test_jax_config_is_unchanged(error):
    register_gain(error)
    before = dict(jax.config.values)
    try:
        check_layer('type: "Gain"', (3, 4))
    except AssertionError:
        assert error != 1
    assert jax.config.values == before
    assert jnp.zeros(1).dtype == jnp.float32


NET = """
layer { name: "x" type: "Input" top: "x" top: "label"
        input_param { shape { dim: 4 dim: 30 } shape { dim: 4 } } }
layer { name: "first" type: "InnerProduct" bottom: "x" top: "h"
        inner_product_param { num_output: 60 weight_filler { type: "xavier" } } }
layer { name: "relu" type: "ReLU" bottom: "h" top: "h" }
layer { name: "max" type: "Maxout" bottom: "h" top: "m" my_maxout_param { num_output: 20 } }
layer { name: "<b>gain</b>" type: "Gain" bottom: "m" top: "m" }
layer { name: "last" type: "InnerProduct" bottom: "m" top: "y"
        inner_product_param { num_output: 3 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "y" bottom: "label" top: "loss" }
"""
BATCH = {"x": np.random.default_rng(0).normal(size=(4, 30)), "label": np.array([0, 2, 1, 2])}


@pytest.mark.parametrize(("host", "inputs"), [(False, None), (False, BATCH), (True, None)])
def test_check_net_fails_only_the_faulty_layer(host, inputs):
    register_gain(input_error=1.01, host=host)
    report = check_net(jcaffe.Net.from_string(NET), inputs=inputs)
    assert [layer.name for layer in report.failures] == ["<b>gain</b>"]
    assert all(layer.comparisons for layer in report.layers)
    assert not report
    assert repr(report).count("FAILED") == 1
    assert "<b>" not in report._repr_html_()
    assert "&lt;b&gt;gain" in report._repr_html_()


@pytest.mark.parametrize("error", [1, 1.01])
def test_a_repeated_layer_is_checked_once_unless_it_fails(error):
    register_gain(input_error=error)
    text = 'input: "x" input_shape { dim: 2 dim: 3 }'
    text += "".join(f'layer {{ name: "{n}" type: "Gain" bottom: "x" top: "x" }}' for n in "ab")
    net = jcaffe.Net.from_string(text)
    report = check_net(net)
    assert [layer.name for layer in report.failures] == (["a", "b"] if error != 1 else [])
    assert ("ok, as a" in repr(report)) == (error == 1)
    assert not any(layer.same_as for layer in check_net(net, *net.init(jax.random.key(0))).layers)


def test_an_inconclusive_check_is_reported():
    jcaffe.layer("Coarse")(lambda cfg, params, x: x + 1e12)
    assert "(Coarse) was not fully checked: inconclusive" in repr(
        check_layer('type: "Coarse"', (2, 3))
    )
