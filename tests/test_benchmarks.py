"""The benchmarks run, and the compared frameworks' outputs match. Nothing is timed."""

import argparse
import sys

import pytest

import jcaffe
from benchmarks import compare, varied, workload
from benchmarks.sides import core, flax, load_batches
from tests.support.compare import assert_close


def test_installed_frameworks_produce_matching_outputs():
    frameworks = ["jcaffe", "caffe", "torch", "onnxruntime"]
    args = argparse.Namespace(
        nets=["lenet:2"],
        jobs=["train", "single"],
        sides=frameworks,
        seconds="0",
        peer_python=sys.executable,
    )
    rows = list(compare.run_benchmarks(args))
    assert [row["job"] for row in rows if row["side"] == "jcaffe"] == args.jobs
    assert "lenet:2" in compare.format_table(rows, "train")


def test_language_model_matches_flax(tmp_path):
    ((_, net, _),) = compare.load_nets(["char_lm"])
    workload.write_workload(net, tmp_path, batch_size=2)
    batch = load_batches(tmp_path, "forward")[0]
    actual, expected = (
        side.create_call(tmp_path, "forward", "loop")(batch) for side in (core, flax)
    )
    assert_close(actual, expected)


def test_speedups_are_relative_to_fastest_competitor():
    times = {"jcaffe": 2, "caffe": 8, "torch": 6, "onnxruntime": 1, "torch.compile": 0.5}
    assert compare.compute_speedups(times) == [4, 0.5]


@pytest.mark.parametrize("name", varied.NETS)
def test_varied_benchmark_nets_build(name):
    assert len(jcaffe.Net.from_layers(varied.NETS[name]()).outputs) == 1
