"""Random layers and graphs against Caffe 1.0: every blob, and every gradient that it computes.

``JCAFFE_SEEDS=50 pytest tests/layers/test_against_caffe.py`` tests more seeds.
"""

import copy
import os

import pytest

from tests.layers import record
from tests.layers.cases import list_caffe_types
from tests.support.caffe_passes import assert_matches_caffe, run_in_caffe
from tests.support.random_nets import LAYER_TYPES, generate_graph_sample, generate_layer_sample

SEED_COUNT = int(os.environ.get("JCAFFE_SEEDS", "2"))
RECORDED = {sample.name: (sample, expected) for sample, expected in record.read_recording()}


def test_all_caffe_types_are_sampled_and_recorded():
    # Clip and Swish came later, and have NumPy references. Python has no fixed computation.
    assert set(LAYER_TYPES) == list_caffe_types() - {"Clip", "Swish", "Python"}
    assert {name.split("-")[0] for name in RECORDED} == {*LAYER_TYPES, "graph"}


@pytest.mark.parametrize("name", RECORDED)
def test_matches_recorded_caffe_results(name):
    assert_matches_caffe(*RECORDED[name])


@pytest.mark.parametrize("part", ["data", "diff", "dweights"])
def test_comparison_detects_small_error(part):
    sample, expected = copy.deepcopy(next(v for k, v in RECORDED.items() if "InnerProduct" in k))
    array = expected[part]["innerproduct0"][0] if part == "dweights" else expected[part]["in0"]
    array *= 1.001
    with pytest.raises(AssertionError, match=part):
        assert_matches_caffe(sample, expected)


@pytest.fixture(scope="module")
def caffe_results(caffe):
    samples = {
        kind: [generate_layer_sample(kind, seed) for seed in range(SEED_COUNT)]
        for kind in LAYER_TYPES
    }
    samples["graph"] = [generate_graph_sample(seed) for seed in range(6 * SEED_COUNT)]
    results = iter(run_in_caffe([sample for group in samples.values() for sample in group]))
    return {kind: [(sample, next(results)) for sample in group] for kind, group in samples.items()}


@pytest.mark.parametrize("kind", [*LAYER_TYPES, "graph"])
def test_matches_installed_caffe(caffe_results, kind):
    for sample, expected in caffe_results[kind]:
        assert_matches_caffe(sample, expected)
