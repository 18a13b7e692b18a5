"""`check_layer` compares a layer with a NumPy, PyTorch or JAX function."""

import importlib
import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.testing import check_layer
from jcaffe.testing.report import REFERENCE

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def list_reference_subjects(report):
    comparisons = report.layers[0].comparisons
    return [f"{c.quantity} of {c.array}" for c in comparisons if c.reference == REFERENCE]


def compute_affine(cfg, params, x):
    return x @ params["weight"].T + params["bias"]


AFFINE_SUBJECTS = {
    "value of top 0",
    'gradient of parameter "weight"',
    'gradient of parameter "bias"',
    'gradient of bottom 0 "x"',
}


def test_numpy_reference_compares_values_and_gradients(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    report = check_layer("InnerProduct", (2, 3), num_output=2, reference=compute_affine)
    assert set(list_reference_subjects(report)) == AFFINE_SUBJECTS
    assert "torch" not in sys.modules


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda cfg, params, x: np.abs(x), r"\(ReLU\): the value of top 0 at"),
        (lambda cfg, params, x: x.clip(0, 6), "with bottoms of scale 10: the value of top 0"),
        (lambda cfg, params, x: x.clip(0).T, r"shape \(2, 3\), but the reference's has \(3, 2\)"),
        (lambda cfg, params, x: x * np.nan, "not finite"),
        (
            lambda cfg, params, x: jax.lax.stop_gradient(jnp.maximum(x, 0)),
            "by the reference it is 0",
        ),
    ],
)
def test_different_reference_fails(reference, message):
    with pytest.raises(AssertionError, match=message):
        check_layer("ReLU", (2, 3), reference=reference)


def test_reference_may_overflow_and_overwrite_its_argument():
    def compute_softmax(cfg, params, x):
        np.exp(x, out=x)
        return x / x.sum(1, keepdims=True)

    assert check_layer("Softmax", (2, 3), reference=compute_softmax).ok


def test_reference_state_is_compared_in_each_phase():
    @jcaffe.layer("Tracker", state=("peak",))
    def track_peak(cfg, params, x, *, state, train):
        return x, {"peak": x.max()} if train else state

    track_peak.def_init(lambda cfg, key, x: {"peak": np.zeros(())})

    def track_mean(cfg, params, x, *, state, train):
        return x, {"peak": x.mean()} if train else state

    with pytest.raises(AssertionError, match='the value of state "peak"') as caught:
        check_layer(track_peak, (3,), reference=track_mean)
    assert [layer.name for layer in caught.value.report.failures] == ["Tracker, train"]


@needs_torch
def test_torch_reference_uses_autograd():
    functional = importlib.import_module("torch.nn.functional")

    def compute_linear(cfg, params, x):
        return functional.linear(x, params["weight"], params["bias"])

    report = check_layer("InnerProduct", (2, 3), num_output=2, reference=compute_linear)
    assert set(list_reference_subjects(report)) == AFFINE_SUBJECTS
    check_layer(
        "SoftmaxWithLoss",
        np.arange(12.0).reshape(4, 3) % 5,
        (4,),
        reference=lambda cfg, params, x: functional.cross_entropy(x[0], x[1].long()),
    )
    with pytest.raises(AssertionError, match="by the reference it is 0"):
        check_layer("ReLU", (2, 3), reference=lambda cfg, params, x: x.relu_().detach())
