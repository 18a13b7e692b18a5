"""The checker detects every planted bug, and passes correct layers at their kinks."""

import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.testing import check_layer, check_net
from tests.testing.planted_bugs import (
    BUGS,
    IMAGES,
    ROWS,
    check_planted_layer,
    register_channel_softmax,
    register_relu6,
    register_unary,
)


@pytest.mark.parametrize("register", BUGS, ids=lambda register: register.__name__)
def test_every_bug_is_detected_and_the_correct_layer_passes(register):
    assert check_planted_layer(register, None) == ""
    assert [bug for bug in BUGS[register] if not check_planted_layer(register, bug)] == []


@pytest.mark.parametrize(
    ("register", "bug", "context"),
    [
        (register_relu6, "no upper mask", "with bottoms of scale 10: "),
        (register_channel_softmax, "backward uses axis 1", "with channel_axis=-1: "),
    ],
)
@pytest.mark.parametrize("has_inputs", [False, True])
def test_check_net_names_the_inputs_or_the_layout(register, bug, context, has_inputs):
    register(bug)
    net = jcaffe.Net.from_string(
        f'input: "x" input_shape {{ dim: {list(IMAGES)} }} '
        'layer { name: "planted" type: "Planted" bottom: "x" top: "y" }'
    )
    inputs = {"x": np.random.default_rng(0).random(IMAGES)} if has_inputs else None
    (failure,) = check_net(net, inputs=inputs).failures
    assert f'(Planted): {context}the gradient of bottom 0 "x"' in failure.error_messages[0]


def select_last_median(x, y, dy):
    last_index = 2 - (x == y)[:, ::-1].argmax(1)
    return dy * (np.arange(3) == last_index[:, None])


CORRECT_LAYERS = {
    "slope of 1 at zero": (lambda x: x * (x > 0), lambda x, y, dy: dy * (x >= 0)),
    "median": (lambda x: np.median(x, 1, keepdims=True), select_last_median),
    "infinite slope": (lambda x: abs(x) ** 0.5, lambda x, y, dy: dy * y / x / 2),
    "saturation": (np.tanh, lambda x, y, dy: dy * (1 - y * y)),
    "cancellation": (lambda x: np.exp(x) - 1, lambda x, y, dy: dy * (y + 1)),
    "discontinuity": (lambda x: x + np.sign(x), lambda x, y, dy: dy),
    "oscillation": (np.sin, lambda x, y, dy: dy * np.cos(x)),
}


@pytest.mark.parametrize("name", CORRECT_LAYERS)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_finite_differences_have_no_false_positives(name, dtype):
    register_unary(*CORRECT_LAYERS[name], host=True)
    assert check_layer('type: "Planted"', (4, 3), dtype=dtype).ok


def test_a_tie_of_nested_extrema_passes():
    jcaffe.layer("Clamp")(lambda cfg, params, x: jnp.minimum(jnp.maximum(x[:2], x[2:4]), x[4:]))
    for seed in range(3):
        assert check_layer('type: "Clamp"', ROWS, seed=seed).ok


def test_a_given_tie_passes_unless_its_gradient_is_duplicated():
    tied = np.array([[3.0, 3.0, 1.0, 2.0]])
    assert check_layer('type: "Maxout" my_maxout_param { num_output: 2 }', tied).ok
    register_unary(lambda x: x.max(1, keepdims=True), lambda x, y, dy: dy * (x == y))
    with pytest.raises(AssertionError, match="bottom 0"):
        check_layer('type: "Planted"', tied)


def test_a_nan_from_autodiff_fails_a_layer_without_a_backward():
    jcaffe.layer("Norm")(lambda cfg, params, x: jnp.sqrt((x * x).sum(1)))
    with pytest.raises(AssertionError, match=r"with bottoms of zeros: .* is nan"):
        check_layer('type: "Norm"', ROWS)


def test_a_layer_without_tops_is_not_run():
    calls = []
    writer = jcaffe.layer("Writer", tops=0, host=True)(lambda cfg, params, x: calls.append(x))
    writer.def_shapes(lambda cfg, x: [])
    text = 'input: "x" input_shape { dim: 2 } layer { type: "Writer" bottom: "x" }'
    assert check_net(jcaffe.Net.from_string(text)).ok
    assert calls == []
