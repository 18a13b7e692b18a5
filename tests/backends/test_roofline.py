"""The operation counts of `benchmarks.roofline`, against XLA's own cost analysis."""

import jax
import pytest

import jcaffe
from benchmarks import roofline
from jcaffe.compose import layers as L


@pytest.fixture(scope="module")
def net():
    x = L.Input(shape=(4, 6, 9, 11), name="x")
    x = L.Convolution(x, num_output=10, kernel_size=3, group=2, bias_term=False)
    x = L.Deconvolution(x, num_output=7, kernel_size=1, bias_term=False)
    y = L.InnerProduct(x, num_output=5, transpose=True, bias_term=False, name="y")
    return jcaffe.Net.from_layers(y, optimise=False)


def test_forward_count_matches_xla(net):
    weights = jax.eval_shape(net.init, jax.random.key(0))
    inputs = {"x": jax.ShapeDtypeStruct(net.inputs["x"], "float32")}
    cost = jax.jit(net.apply).lower(*weights, inputs).cost_analysis()
    assert roofline.count_operations(net)["forward"] == cost["flops"]


def test_report_scales_with_the_batch_and_omits_the_first_input_gradient(net):
    first, others = 2 * 63 * 10 * 27, 2 * 63 * 70 + 2 * 63 * 7 * 5
    rows = [{"net": "n:8", "job": "train", "side": "jcaffe", "ms": 4}]
    rate = 8 * (2 * first + 3 * others) * 1e3
    assert roofline.format_report(rows, [("n:8", net, 8)], rate).split()[-1] == "25%"
