"""Surrogate gradients, ``stop_gradient``, and forwards that JAX cannot differentiate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.lax import stop_gradient

import jcaffe
from jcaffe.compose import layers as L
from jcaffe.testing import check_layer, check_net
from tests.testing.planted_bugs import register_unary

SHAPE = (3, 4)


def register_binarizer(compute_dx=lambda x, dy: dy * (abs(x) < 5), **declarations):
    layer = jcaffe.layer("Binarize", **declarations)(lambda cfg, params, x: jnp.sign(x))
    layer.def_backward(lambda cfg, params, x, y, dy: ({}, compute_dx(x, dy)), surrogate=True)
    return layer


def test_surrogate_is_reported():
    report = check_layer(register_binarizer(), SHAPE, reference=lambda cfg, p, x: np.sign(x))
    assert report.layers[0].surrogate
    assert "declared surrogate" in repr(report)
    assert "gradients agree" not in repr(report)


@pytest.mark.parametrize(
    ("compute_dx", "message"),
    [
        (lambda x, dy: dy[0], "shape"),
        (lambda x, dy: dy * x / abs(x), "zeros and ties: the surrogate gradient .* is nan"),
        (lambda x, dy: dy - dy.mean(1, keepdims=True), "channel_axis=-1: .* by Caffe's layout"),
    ],
)
def test_invalid_surrogate_fails(compute_dx, message):
    with pytest.raises(AssertionError, match=message):
        check_layer(register_binarizer(compute_dx, elementwise=True), (2, 3, 2, 2))


def test_surrogate_is_compared_with_reference_at_each_scale():
    def binarize(cfg, params, x):
        return jnp.clip(x, -5, 5) + stop_gradient(jnp.sign(x) - jnp.clip(x, -5, 5))

    assert check_layer(register_binarizer(), SHAPE, reference=binarize).ok
    with pytest.raises(AssertionError, match=r"scale 10: .* by the reference"):
        check_layer(register_binarizer(lambda x, dy: dy), SHAPE, reference=binarize)


@pytest.mark.parametrize("slope", [2, 3])
def test_check_net_continues_after_a_surrogate(slope):
    register_binarizer()
    register_unary(lambda x: 2 * x, lambda x, y, dy: slope * dy)
    top = L.Planted(L.Binarize(L.Bias(L.Input(shape=SHAPE))), name="last")
    report = check_net(jcaffe.Net.from_layers(top, phase="train"))
    assert [layer.name for layer in report.failures] == ["last"] * (slope == 3)
    assert ("agrees" in report.end_to_end) == (slope == 2)


def multiply_in_loop(x):
    def run_step(carry, row):
        scaled = jax.lax.cond(row[0] > 0, stop_gradient, lambda row: 2 * row, row)
        return stop_gradient(carry) * 0.5 + row, jnp.tanh(carry) * scaled

    return jax.lax.scan(run_step, x[0], x)[1]


@pytest.mark.parametrize(
    "forward", [lambda x: x + stop_gradient(jnp.round(x) - x), jax.jit(multiply_in_loop)]
)
def test_stop_gradient_passes_and_is_reported(forward):
    (layer,) = check_layer(jcaffe.layer("Stop")(lambda cfg, params, x: forward(x)), SHAPE).layers
    assert layer.comparisons
    assert layer.remarks == ('stop_gradient changes the gradient of bottom 0 "x"',)


def test_backward_must_respect_stop_gradient():
    def clip(x):
        return x + stop_gradient(x.clip(-6, 6) - x)

    def square(x):
        return x * stop_gradient(x)

    correct = register_unary(square, lambda x, y, dy: dy * x)
    assert check_layer(correct, SHAPE, reference=lambda cfg, params, x: x * x).ok
    with pytest.raises(AssertionError, match=r"jax\.grad"):
        check_layer(register_unary(square, lambda x, y, dy: 2 * dy * x), SHAPE)
    with pytest.raises(AssertionError, match="scale 10"):
        check_layer(register_unary(clip, lambda x, y, dy: dy * (abs(x) < 6)), SHAPE)


def test_stop_gradient_of_an_index_allows_any_subgradient():
    layer = register_unary(
        lambda x: jnp.take_along_axis(x, stop_gradient(x).argmax(1, keepdims=True), 1),
        lambda x, y, dy: dy * (x == y) / (x == y).sum(1, keepdims=True),
    )
    assert check_layer(layer, SHAPE).layers[0].remarks == ()


@pytest.mark.parametrize("slope", [8, 7])
def test_finite_differences_check_a_forward_without_autodiff(slope):
    def double_thrice(x):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, 2 * c[1]), (0, x))[1]

    register_unary(double_thrice, lambda x, y, dy: slope * dy)
    report = check_net(jcaffe.Net.from_layers(L.Planted(L.Input(shape=SHAPE)), phase="train"))
    assert report.ok == ("jax.grad cannot differentiate" in repr(report)) == (slope == 8)
