"""Compares the solver with real Caffe: trained weights, log lines and snapshot exchange."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from jcaffe import Solver, formats
from jcaffe.solvers import read_log
from tests.solvers import record
from tests.support.compare import assert_close
from tests.support.training import (
    BATCH_NORM_LAYERS,
    format_hdf5_layer,
    format_inner_product,
    format_loss_head,
    write_problem,
)

LIVE_SEEDS = range(7, 15)


def train_in_jcaffe(text, directory):
    solver = Solver.from_string(text, root=directory)
    run = solver.init()
    refs = [ref for node in solver.net.plan.nodes for ref in node.parameter_refs]
    for number, ref in reversed(list(enumerate(refs))):
        if ref.kind == "param":
            layer, name = ref.owner
            run.params[layer][name] = record.make_initial_weights(number, ref.shape).astype(
                np.float32
            )
    run = solver.solve(run, iterations=record.STEPS, show=None)
    return [np.ravel(ref.read(run.params, run.state)) for ref in refs]


@pytest.mark.parametrize("case", json.loads(record.RECORDED.read_text()), ids=record.POLICIES)
def test_weights_match_recorded_caffe_results(case, tmp_path):
    write_problem(tmp_path)
    assert_close(train_in_jcaffe(case["solver"], tmp_path), list(map(np.array, case["blobs"])))


def test_weights_match_caffe_for_random_settings(caffe, tmp_path):
    texts = [record.make_random_solver(seed) for seed in LIVE_SEEDS]
    for text, blobs in zip(texts, record.train_in_caffe(texts, tmp_path), strict=True):
        assert_close(train_in_jcaffe(text, tmp_path), list(map(np.array, blobs)), label=text)


def parse_solver_lines(log):
    """Return the solver's log lines without timings, as templates and their numeric values."""
    texts = [
        re.sub(r" \(\S+ iter/s, .*?\)", " (pace)", x.partition("] ")[2]) for x in log.split("\n")
    ]
    line_pattern = re.compile(
        r"Solving|Iteration|Test loss|Snapshotting|    (Train|Test) net output"
    )
    texts = [text for text in texts if line_pattern.match(text)]
    number = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?")
    values = [float(match) for text in texts for match in number.findall(text)]
    return [number.sub("N", text) for text in texts], values


def test_log_with_three_test_nets_matches_caffe(caffe, make_solver, capsys):
    """Three test nets of each kind, with stages, levels, and outputs of several elements."""
    net = format_hdf5_layer() + BATCH_NORM_LAYERS + format_loss_head("norm")
    net += """
        layer { name: "spread" type: "Reduction" bottom: "scores" top: "spread" loss_weight: 0.01
                reduction_param { operation: SUMSQ axis: 1 } include { stage: "a" stage: "b" } }
        layer { name: "total" type: "Reduction" bottom: "data" top: "total"
                include { min_level: 2 } }
        state { stage: "a" }"""
    Path("other.prototxt").write_text(
        format_hdf5_layer(5) + BATCH_NORM_LAYERS + format_loss_head("norm")
    )
    solver = make_solver(
        f"""max_iter: 6 display: 2 average_loss: 3 iter_size: 2 test_interval: 4 snapshot: 4
        test_iter: [2, 1, 3] test_compute_loss: true train_state {{ stage: "b" }}
        test_net: "other.prototxt"
        test_net_param {{ {format_hdf5_layer(3) + BATCH_NORM_LAYERS + format_loss_head("norm")} }}
        test_state {{ }} test_state {{ }} test_state {{ stage: "b" level: 2 }}""",
        net,
    )
    run = solver.init()
    run.state["norm"] = {name: 1 + value for name, value in run.state["norm"].items()}
    solver.net.save("first.caffemodel", run.params, run.state)
    solver.solve(run, show="log")
    jcaffe_log = capsys.readouterr().err
    caffe_result = caffe.run_tool(
        "caffe", "train", "-solver=solver.prototxt", "-weights=first.caffemodel"
    )

    (texts, values), (caffe_texts, caffe_values) = (
        parse_solver_lines(jcaffe_log),
        parse_solver_lines(caffe_result.stderr),
    )
    assert texts == caffe_texts
    np.testing.assert_allclose(values, caffe_values, rtol=2e-4)
    Path("caffe.log").write_text(caffe_result.stderr)
    history = read_log("caffe.log")
    for parsed, recorded in zip(
        (history.train, *history.tests), (solver.history.train, *solver.history.tests), strict=True
    ):
        assert_close(
            [r._replace(seconds=0) for r in parsed], [r._replace(seconds=0) for r in recorded]
        )


@pytest.mark.parametrize(
    ("solver_type", "snapshot_format"), [("Adam", "BINARYPROTO"), ("Nesterov", "HDF5")]
)
def test_snapshots_resume_in_both_directions(caffe, make_solver, solver_type, snapshot_format):
    # Caffe restarts its data on a resume, so the snapshot is at an epoch boundary.
    net = (
        format_hdf5_layer(11)
        + BATCH_NORM_LAYERS
        + format_inner_product("a", "norm", 6, 'param { name: "tied" }')
    )
    net += format_inner_product("b", "a", 6, 'param { name: "tied" }') + format_loss_head("b")
    settings = f"""type: "{solver_type}" base_lr: 0.02 momentum: 0.9 lr_policy: "multistep"
        gamma: 0.5 stepvalue: [1, 6] max_iter: 8 snapshot: 4 snapshot_format: {snapshot_format}
        snapshot_prefix: "snap" snapshot_diff: true"""
    solver, suffix = make_solver(base=settings, net=net), ".h5" * (snapshot_format == "HDF5")
    first = solver.init()
    solver.net.save("first.caffemodel", first.params, first.state)
    last = solver.solve(first, show=None)

    def read_diffs():
        layers = formats.read_weights(f"snap_iter_8.caffemodel{suffix}")
        return [layer.blobs[0].diff for layer in layers if layer.name in ("a", "scores")]

    jcaffe_diffs = read_diffs()
    Path(f"snap_iter_8.caffemodel{suffix}").unlink()
    caffe.run_tool(
        "caffe", "train", "-solver=solver.prototxt", f"-snapshot=snap_iter_4.solverstate{suffix}"
    )
    caffe_result = solver.restore(f"snap_iter_8.solverstate{suffix}")
    assert_close(
        (caffe_result.params, caffe_result.state, caffe_result.opt),
        (last.params, last.state, last.opt),
    )
    assert_close(jcaffe_diffs, read_diffs())

    caffe.run_tool("caffe", "train", "-solver=solver.prototxt", "-weights=first.caffemodel")
    assert not formats.read_solver_state(f"snap_iter_4.solverstate{suffix}").extra
    resumed = solver.solve(solver.restore(f"snap_iter_4.solverstate{suffix}"), show=None)
    assert_close((resumed.params, resumed.state, resumed.opt), (last.params, last.state, last.opt))
