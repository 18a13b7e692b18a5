"""An expression of loss layers is the net's loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jcaffe import Net
from jcaffe.compose import layers as L
from jcaffe.errors import NetError
from jcaffe.pycaffe import net_spec

X = np.float32([[1, 2, 0], [-1, 0, 2]])
A, B = 2.5, 10.0  # The values of the two losses.


def create_losses(**fields):
    x = L.Input(shape=X.shape, name="x")
    return L.EuclideanLoss(x, x * 2, name="a", **fields), L.EuclideanLoss(x, x * 3, name="b")


def assert_loss(net, expected):
    assert float(net.loss({}, {}, {"x": X})[0]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda a, b: [a + 0.01 * b], A + 0.01 * B),
        (lambda a, b: [a - b, a, b], A - B),
        (lambda a, b: [0.5 * a, b], 0.5 * A + B),
        (lambda a, b: [L.Log(a) + b], np.log(A) + B),
        (lambda a, b: [L.Eltwise(a, 2 * b)], A + 2 * B),
        (lambda a, b: [L.Lambda(a, b, fn=jnp.maximum)], B),
        (lambda a, b: [L.Power(a * b, loss_weight=3), a / b], 3 * A * B),
        (lambda a, b: [L.Lambda(a * b, fn=jnp.exp, loss_weight=0)], A * B),
        (lambda a, b: [a, a > 1, L.Lambda(a, fn=jnp.exp, loss_weight=0)], A),
        (lambda a, b: [L.Eltwise(a, b, coeff=[1, 5])], A + B),  # As in Caffe.
    ],
)
def test_expression_is_the_loss(build, expected):
    assert_loss(Net.from_layers(*build(*create_losses())), expected)


def test_regularizer_has_a_gradient_also_after_to_prototxt():
    weight = L.Parameter(shape=(3,), name="w")
    net = Net.from_layers(create_losses()[0] + L.Reduction((weight - 1) ** 2))
    net = Net.from_string(net.to_prototxt())
    grads = jax.grad(lambda p: net.loss(p, {}, {"x": X})[0])({"w": {"value": X[0]}})
    np.testing.assert_allclose(grads["w"]["value"], 2 * (X[0] - 1))


def test_explicit_weight_is_unchanged():
    a, b = create_losses(loss_weight=2)
    assert_loss(Net.from_layers(a * 5, b), 2 * A + B)
    with pytest.raises(NetError, match="would count twice"):
        Net.from_layers(b + 0.1 * a)


@pytest.mark.parametrize(
    "build", [lambda a, b: [a + b, a / b], lambda a, b: [2**a, a], lambda a, b: [a, a / b]]
)
def test_ambiguous_objective_is_rejected(build):
    with pytest.raises(NetError, match="could be the loss"):
        Net.from_layers(*build(*create_losses()))


def test_expression_extends_and_edits_an_existing_net():
    a, b = create_losses()
    net, x = Net.from_layers(a + 0.1 * b), L.Input(shape=X.shape, name="x")
    assert_loss(Net.from_layers(net(x, prefix="l/") + 2 * net(x, prefix="r/")), 3 * (A + 0.1 * B))
    assert_loss(Net.from_layers(net.top("b")), B)
    for base, weight in (net, 0.1), (Net.from_layers(a, b), 1):
        assert_loss(base.insert_layers(lambda y: y * 4, after="b"), A + 4 * weight * B)
        edited = base.replace_layers("b", lambda y, z: 4 * L.EuclideanLoss(y, z))
        assert_loss(edited, A + 4 * weight * B)


def test_pycaffe_expression_is_the_loss():
    x = net_spec.layers.Input(shape={"dim": X.shape})
    spec = net_spec.NetSpec()
    spec.x = x
    spec.loss = net_spec.layers.EuclideanLoss(x, x * 2)
    spec.total = spec.loss * 3
    assert_loss(Net.from_string(str(spec.to_proto())), 3 * A)
