"""Caffe's incorrect gradients and other bugs, which jcaffe does not reproduce."""

import math

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe.errors import DataError, JcaffeWarning
from jcaffe.testing import check_layer
from tests.support.compare import assert_close
from tests.support.layer_passes import (
    build_layer_net,
    format_layer_net,
    name_inputs,
    run_layer_passes,
)


def compute_gradients(layers, x):
    """The gradients of ``y.sum()`` with respect to the parameters and the input ``x``."""
    net = jcaffe.Net.from_string(f'input: "x" input_shape {{ dim: {list(np.shape(x))} }} {layers}')
    params, state = net.init(jax.random.key(0))

    def sum_output(params, x):
        return net.apply(params, state, {"x": x})[0]["y"].sum()

    return jax.jit(jax.grad(sum_output, (0, 1)))(params, np.float32(x))


@pytest.mark.parametrize(
    "first", ['"Reshape" reshape_param { shape { dim: [1, 2, 1] } }', '"Concat"', '"Slice"']
)
def test_gradient_passes_through_flatten_and_layer_before_it(first):
    layers = f'layer {{ bottom: "x" top: "a" type: {first} }}'
    layers += 'layer { bottom: "a" top: "y" type: "Flatten" }'
    assert compute_gradients(layers, [[3, 4]])[1].tolist() == [[1, 1]]


def test_shared_scale_sums_its_gradients_at_batch_size_one():
    scale = 'layer {{ name: "{1}" type: "Scale" bottom: "{0}" top: "{1}" param {{ name: "s" }} }}'
    dparams, _ = compute_gradients(scale.format("x", "a") + scale.format("a", "y"), [[3, 4]])
    assert dparams["a"]["scale"].tolist() == [6, 8]


def test_shared_parameter_layer_sums_its_gradients():
    fields = 'type: "Parameter" parameter_param { shape { dim: 1 } } param { name: "p" }'
    layers = f'layer {{ name: "a" top: "a" {fields} }} layer {{ name: "b" top: "b" {fields} }}'
    layers += 'layer { type: "Eltwise" bottom: ["x", "a", "b"] top: "y" }'
    assert compute_gradients(layers, [1])[0]["a"]["value"].tolist() == [2]


def test_eltwise_in_place_keeps_its_first_bottom():
    layers = 'layer { type: "Power" bottom: "x" top: "y" power_param { scale: 3 } }'
    layers += 'layer { type: "Eltwise" bottom: ["y", "x"] top: "y" }'
    assert compute_gradients(layers, [1])[1].tolist() == [4]


@pytest.mark.parametrize(
    ("power", "slopes"), [(3, [0, 48]), (1.5, [0, 3]), (0.5, [math.inf, 0.25])]
)
def test_power_has_gradient_where_its_base_is_zero(power, slopes):
    dx = run_layer_passes(f'type: "Power" power_param {{ power: {power} }}', [0, 4]).dx
    assert_close(dx, np.array(slopes))


def test_product_gradient_at_zero_ignores_stable_prod_grad():
    text = 'type: "Eltwise" eltwise_param { operation: PROD stable_prod_grad: false }'
    assert np.ravel(run_layer_passes(text, [0], [2], [3]).dxs).tolist() == [6, 0, 0]


def test_mvn_gradient_includes_eps():
    assert check_layer('type: "MVN" mvn_param { eps: 0.5 }', (2, 2, 3, 1)).ok


@pytest.mark.parametrize("backward", ["hand", "auto"])
def test_mvn_of_equal_values_has_finite_gradient(backward):
    net = build_layer_net('type: "MVN" mvn_param { eps: 0.5 }', (1, 1, 2), backward=backward)
    first = jax.grad(lambda x: net.apply({}, {}, {"x0": x})[0]["y0"].ravel()[0])
    assert jax.jit(first)(np.ones((1, 1, 2), np.float32)).tolist() == [[[1, -1]]]


def test_contrastive_loss_has_its_full_gradient_for_close_pair():
    assert_close(
        run_layer_passes('type: "ContrastiveLoss"', [[1e-4]], [[0]], [0]).dx, np.array([[-0.9999]])
    )


def test_forget_gate_has_its_true_gradient_for_fractional_cont():
    z = [[[0, 0, -100, 0]]]  # A closed output gate leaves only the gradient of c.
    assert_close(
        run_layer_passes('type: "LSTMUnit"', [[[1]]], z, [[0.5]], tops=2).dxs[1][0, 0, 1], 0.125
    )


def test_gradients_propagate_through_exposed_hidden_states():
    text = """type: "LSTM" recurrent_param { num_output: 1 expose_hidden: true
        weight_filler { value: 0 } }"""
    dxs = run_layer_passes(text, [[[1]]], [[1]], [[[0]]], [[[0]]], tops=3).dxs
    # Every gate is 1/2. The last c gets 1 as a top, and 1/2 through each of the two h tops.
    assert dxs[3].item() == 1


def test_second_backward_of_hinge_loss_repeats_first():
    net, inputs = build_layer_net('type: "HingeLoss"', (1, 2), (1,)), name_inputs([[0, 0]], [0])
    _, backward = jax.vjp(lambda inputs: net.loss({}, {}, inputs)[0], inputs)
    assert [backward(np.float32(1))[0]["x0"].tolist() for _ in range(2)] == [[[-1, 1]]] * 2


def test_stochastic_pooling_in_testing_has_gradient_of_its_average():
    text = 'type: "Pooling" pooling_param { pool: STOCHASTIC global_pooling: true }'
    assert_close(run_layer_passes(text, [[[[1, 3]]]]).dx.ravel(), np.array([-1 / 8, 7 / 8]))


@pytest.mark.parametrize("weights", ["", "loss_weight: 1", "loss_weight: [1, 0]"])
def test_second_top_of_softmax_loss_is_usable_and_has_no_weight(weights):
    net = build_layer_net(f'type: "SoftmaxWithLoss" {weights}', (1, 2), (1,), tops=2)
    loss, (out, _) = net.loss({}, {}, name_inputs([[0, math.log(3)]], [1]))
    assert_close([loss, out["y1"]], [-math.log(0.75), np.array([[0.25, 0.75]])])


@pytest.mark.parametrize("top_k", [1, 2])
def test_accuracy_counts_nan_as_incorrect(top_k):
    scores = [[math.nan, 0], [1, math.nan], [math.nan, math.nan], [1, 0]]
    assert (
        run_layer_passes(f'type: "Accuracy" accuracy_param {{ top_k: {top_k} }}', scores, [0] * 4).y
        == 0.25
    )


@pytest.mark.parametrize(
    "text",
    [
        *(f'type: "{kind}"' for kind in ("ReLU", "PReLU", "ELU", "AbsVal", "BNLL", "Dropout")),
        'type: "ReLU" relu_param { negative_slope: 0.1 }',
        'type: "Clip" clip_param { min: 0 max: 6 }',
    ],
)
def test_activation_propagates_nan(text):
    assert np.isnan(run_layer_passes(text, [[math.nan, 1]]).y).tolist() == [[True, False]]


EMBED = 'type: "Embed" embed_param { num_output: 2 input_dim: 3 }'


@pytest.mark.parametrize(
    ("text", "bottoms", "bottom_index"),
    [
        ('type: "Accuracy"', ([[1, 2]], [1]), 0),
        ('type: "ArgMax" argmax_param { out_max_val: true }', ([[1, 2]],), 0),
        ('type: "Threshold"', ([1, 2],), 0),
        (EMBED, ([1, 2],), 0),
        ('type: "BatchReindex"', ([5, 6], [1, 1]), 1),
    ],
)
def test_nondifferentiable_bottom_has_zero_gradient(text, bottoms, bottom_index):
    assert not run_layer_passes(text, *bottoms).dxs[bottom_index].any()


def test_filter_selector_gradient_is_zero_with_force_backward():
    net = jcaffe.Net.from_string(
        "force_backward: true " + format_layer_net('type: "Filter"', (2,), (2,))
    )
    grads = jax.grad(lambda x: net.apply({}, {}, x)[0]["y0"].sum())(name_inputs([5, 6], [0, 2]))
    assert (grads["x0"].tolist(), grads["x1"].tolist()) == ([0, 1], [0, 0])


SCORES = np.full((2, 3), 1 / 3)
INDEXED = {  # Each has three classes or rows, and takes two indices as the bottom that is None.
    'type: "SoftmaxWithLoss" loss_param { ignore_label: 255 }': (SCORES, None),
    'type: "InfogainLoss"': (SCORES, None, np.eye(3)),
    'type: "MultinomialLogisticLoss"': (SCORES, None),
    'type: "HingeLoss"': (SCORES, None),
    'type: "Accuracy"': (SCORES, None),
    'type: "BatchReindex"': (SCORES.T, None),
    EMBED: (None,),
}


@pytest.mark.parametrize("text", INDEXED, ids=lambda text: text.split('"')[1])
def test_out_of_range_index_raises_or_returns_nan_under_jit(text):
    def make_bottoms(index):
        return [[0, index] if x is None else x for x in INDEXED[text]]

    net = build_layer_net(text, *map(np.shape, make_bottoms(0)))
    params, state = net.init(jax.random.key(0))
    jitted = jax.jit(lambda inputs: net.apply(params, state, inputs)[0]["y0"])
    assert np.isfinite(jitted(name_inputs(*make_bottoms(2.9)))).all()
    for index in (3, -1, math.nan, math.inf, 2.0**32):
        assert np.isnan(jitted(name_inputs(*make_bottoms(index)))).any()
        with pytest.raises(
            DataError, match=rf'"it".* {index:.9g} is out of range'.replace("+", ".")
        ):
            net.apply(params, state, name_inputs(*make_bottoms(index)))
    if "Accuracy" not in text:
        passes = run_layer_passes(text, *make_bottoms(3))
        assert np.isnan(passes.dparams.get("weight", passes.dx)).any()


@pytest.mark.parametrize("kind", ["ReLU", "Sigmoid", "TanH", "Softmax"])
def test_engine_is_ignored(kind):
    cudnn_text = f'type: "{kind}" {kind.lower()}_param {{ engine: CUDNN }}'
    assert_close(
        run_layer_passes(cudnn_text, [[1, -2]]), run_layer_passes(f'type: "{kind}"', [[1, -2]]), 0
    )


def test_coeff_of_maximum_is_ignored_with_warning():
    text = 'type: "Eltwise" eltwise_param { operation: MAX coeff: [5, -1] }'
    with pytest.warns(JcaffeWarning, match='"it".*coeff is ignored'):
        assert run_layer_passes(text, [1], [2]).y == 2


@pytest.mark.parametrize(
    "kind", ["EuclideanLoss", "HingeLoss", "MultinomialLogisticLoss", "ContrastiveLoss"]
)
def test_unused_loss_param_emits_warning(kind):
    bottoms = [[0.25], [0.5]], [0, 0], *[[1, 0]] * (kind == "ContrastiveLoss")
    with pytest.warns(JcaffeWarning, match='"it".*loss_param has no effect'):
        y = run_layer_passes(
            f'type: "{kind}" loss_param {{ normalization: NONE ignore_label: 0 }}', *bottoms
        ).y
    assert y == run_layer_passes(f'type: "{kind}"', *bottoms).y > 0


def test_another_types_block_is_ignored_with_warning():
    with pytest.warns(JcaffeWarning, match='"it".*relu_param has no effect on a PReLU'):
        assert run_layer_passes('type: "PReLU" relu_param { negative_slope: 0.5 }', [[-4]]).y == -1
