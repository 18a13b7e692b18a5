"""The GPU benchmark's workers and scheduler, on whichever device JAX finds. Nothing is timed."""

import sys

import pytest

from benchmarks.gpu import __main__ as benchmark

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]


def test_each_precision_is_measured_and_checked(tmp_path):
    flags = "--frameworks jcaffe --precisions float32,bfloat16 --jobs single --seconds 0 --memory 8"
    args = benchmark.parse_arguments(["lenet:2", *flags.split()])
    rows, failures = benchmark.run_benchmark(args, tmp_path)
    assert failures == [] and [row["precision"] for row in rows] == args.precisions
    assert rows[0]["error"] == 0 < rows[1]["error"]
    assert "lenet:2" in benchmark.format_table(rows, "single")
