"""The checks of layers with nested parameters, with integer and boolean blobs, and of Lambda."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.compose import layers as L
from jcaffe.testing import check_layer, check_net


def compute_masked(cfg, params, x, *, state):
    values, mask = x
    y = values * params["stages"][0]["gain"] * mask * (1 + state["count"])
    return (y, y.argmax(1)), {"count": state["count"] + 1}


def register_masked_gain(error=1):
    """The layer has a nested parameter, an integer state, a boolean bottom and an integer top."""
    layer = jcaffe.layer(
        "MaskedGain", bottoms=2, tops=2, labels=(1,), params="stages", state="count"
    )(compute_masked)
    layer.def_init(lambda cfg, key, x: {"stages": [{"gain": np.ones(3)}], "count": np.int32(0)})

    @layer.def_backward
    def compute_gradients(cfg, params, x, y, dy, *, state):
        dy = dy[0] * x[1] * (1 + state["count"])
        dparams = {"stages": [{"gain": error * (dy * x[0]).sum(0)}]}
        return dparams, (dy * params["stages"][0]["gain"], None)

    return layer


def test_check_layer_names_a_nested_parameter():
    bottoms = (2, 3), np.array([[True, False, True]] * 2)
    report = check_layer(register_masked_gain(), *bottoms, reference=compute_masked)
    arrays = {c.array for c in report.layers[0].comparisons}
    assert {'parameter "stages/0/gain"', "top 1", 'state "count"'} <= arrays
    assert report.layers[0].cost.saved_bytes
    with pytest.raises(AssertionError, match='parameter "stages/0/gain"'):
        check_layer(register_masked_gain(1.01), *bottoms)


@pytest.mark.parametrize("inputs", [None, {"x": np.float32([[1, -2, 3], [-4, 5, 6]])}])
def test_check_net_keeps_integers_and_booleans(inputs):
    register_masked_gain()
    x = L.Input(shape=(2, 3), name="x")
    y, indices = L.MaskedGain(x, L.Lambda(x, fn=lambda x: x > 0))
    net = jcaffe.Net.from_layers(L.Lambda(y, fn=jnp.sin), indices, phase="train")
    report = check_net(net, inputs=inputs)
    assert [len(layer.comparisons) for layer in report.layers] == [0, 4, 1]
    assert "agrees" in report.end_to_end


def test_random_indices_are_not_negative():
    lookup = jcaffe.layer("Lookup", bottoms=2, labels=(1,))(lambda cfg, params, x: x[0][x[1]])
    lookup.def_backward(lambda cfg, p, x, y, dy: ({}, (jax.nn.one_hot(x[1], 3).T @ dy, None)))
    assert check_layer(lookup, (3, 2), (20,)).ok


def test_lambda_with_wrong_custom_rule_fails():
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, dy: (dy * x,))
    assert check_layer(L.Lambda, (3,), fn=lambda x: (x * x, -x)).ok
    assert check_layer(L.Lambda, (3,), fn=jnp.sin, reference=lambda cfg, p, x: np.sin(*x)).ok
    with pytest.raises(AssertionError, match="finite differences"):
        check_layer(L.Lambda, (3,), fn=square)
