"""`check_net` finds bugs specific to the compiled net, and tolerates rounding at thresholds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.backends.base import Backend
from jcaffe.compose import layers as L
from jcaffe.testing import check_net
from jcaffe.testing.end_to_end import Arguments, compare_with_plain_plan

AGREEMENT = "The compiled net agrees with the plain plan under autodiff."


def make_chain(phase):
    x = L.InnerProduct(L.Input(shape=(4, 3), name="x"), num_output=3, name="fc")
    for name in ("a", "b", "c"):
        x = L.TanH(x, name=name)
    return jcaffe.Net.from_layers(x, phase=phase)


def add_faulty_pass(monkeypatch, transform, is_inference_only=False):
    """Make the passes apply ``transform`` to the top of the layer "b"."""
    apply_passes = Backend.apply_passes

    def rewrite_node(node):
        def forward(cfg, params, x):
            return transform(jnp.tanh(x))

        layer = dataclasses.replace(node.layer, forward=forward, backward=None)
        return dataclasses.replace(node, call=node.call._replace(layer=layer))

    def apply_faulty_passes(backend, plan, *, is_inference=False):
        plan = apply_passes(backend, plan, is_inference=is_inference)
        is_faulty = backend.training_passes and (is_inference or not is_inference_only)
        nodes = (rewrite_node(n) if is_faulty and n.name == "b" else n for n in plan.nodes)
        return dataclasses.replace(plan, nodes=tuple(nodes))

    monkeypatch.setattr(Backend, "apply_passes", apply_faulty_passes)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda y: 1.001 * y, 'in float64, output "b"'),
        (lambda y: 1.001 * y - jax.lax.stop_gradient(0.001 * y), "in float64, the gradient of"),
        (lambda y: y * (2 if y.dtype == jnp.float32 else 1), 'in float32, output "b"'),
    ],
    ids=["forward", "backward", "float32 only"],
)
def test_a_faulty_pass_fails_the_first_layer_that_differs(monkeypatch, transform, message):
    add_faulty_pass(monkeypatch, transform)
    report = check_net(make_chain("train"))
    (failure,) = report.failures
    assert failure.name == "b"
    assert message in failure.problem
    assert repr(report).count("FAILED") == 1


def test_predictor_output_is_compared(monkeypatch):
    add_faulty_pass(monkeypatch, lambda y: 1.01 * y, is_inference_only=True)
    (failure,) = check_net(make_chain("test")).failures
    assert failure.name == "b"
    assert "the predictor's output" in failure.problem


def test_relu_sign_change_from_rounding_is_tolerated(monkeypatch):
    add_faulty_pass(monkeypatch, lambda y: y + 8 * jnp.finfo(y.dtype).eps)
    x = L.TanH(L.Input(shape=(1, 2), name="x"), name="b")
    net = jcaffe.Net.from_layers(L.ReLU(L.Bias(x, name="bias"), name="y"), phase="train")
    inputs = {"x": np.float32([[0.5, 0.7]])}
    params = {"bias": {"bias": np.float32([-np.tanh(0.5) - 3e-7, 0.1])}}
    gradients = [
        jax.grad(lambda params, net=each: net.apply(params, {}, inputs)[0]["y"].sum())(params)
        for each in (net, net.replace(optimise=False))
    ]
    assert [float(gradient["bias"]["bias"][0]) for gradient in gradients] == [1, 0]
    arguments, rng = Arguments(params, {}, inputs), np.random.default_rng(0)
    result = compare_with_plain_plan(net, arguments, [], jax.random.key(0), rng)
    assert result.summary == AGREEMENT


def test_a_correct_net_passes_on_an_image_with_a_black_background():
    options = {"num_output": 4, "kernel_size": 3, "weight_filler": {"type": "xavier"}}
    x = L.ReLU(L.Convolution(L.Input(shape=(2, 1, 8, 8), name="x"), **options))
    x = L.Maxout(L.Pooling(x, kernel_size=2, stride=1), num_output=2)
    net = jcaffe.Net.from_layers(x, phase="train")
    image = np.zeros((2, 1, 8, 8), np.uint8)
    image[:, :, :2, :3] = 255
    report = check_net(net, *net.init(jax.random.key(0)), {"x": image})
    assert report.ok, report
    assert report.end_to_end == AGREEMENT


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_missing_gradient_fails_only_if_a_parameter_needs_it(is_trained):
    product = jcaffe.layer("Product", bottoms=2)(lambda cfg, params, x: x[0] * x[1])
    product.def_backward(lambda cfg, params, x, y, dy: ({}, (dy * x[1], None)))
    x, weights = (L.Input(shape=(2, 3), name=name) for name in ("x", "weights"))
    top = L.Product(x, L.Bias(weights) if is_trained else weights, name="product")
    report = check_net(jcaffe.Net.from_layers(top, phase="train"))
    assert [layer.name for layer in report.failures] == ["product"] * is_trained


def test_non_finite_net_is_reported_as_not_compared():
    net = jcaffe.Net.from_layers(L.Log(L.TanH(L.Input(shape=(2, 9), name="x")), name="y"))
    assert 'not compared with the plain plan: output "y" is not finite' in repr(check_net(net))
