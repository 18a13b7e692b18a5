"""Snapshots and writer layers never overwrite an input, another job's files, or earlier rows."""

import gc
import os
import signal
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

from jcaffe import Net, Solver, pycaffe
from jcaffe.errors import Error, NetError, SolverError
from jcaffe.solvers import Signals
from tests.support.snapshots import remove_optional_keys
from tests.support.training import (
    LINEAR_NET,
    ROW_COUNT,
    generate_dataset,
    get_training_batch,
    start_python,
)


def make_hdf5_output(file_name, phase="TRAIN", name="out"):
    rule = f"include {{ phase: {phase} }}" if phase else ""
    return f"""
    layer {{ name: "{name}" type: "HDF5Output" bottom: "data" bottom: "label" {rule}
             hdf5_output_param {{ file_name: "{file_name}" }} }}"""


def read_rows(path):
    with h5py.File(path) as file:
        assert len(file["label"]) == len(file["data"])
        return file["data"][:, :, 0, 0].tolist()


def get_expected_rows(count):
    return generate_dataset()["data"][np.arange(count) % ROW_COUNT].tolist()


def read_directory():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def save_weights(solver, path):
    run = solver.init()
    solver.net.save(path, run.params, run.state)


@pytest.mark.parametrize(("link", "iteration"), [(os.link, 2), (os.symlink, 5)])
def test_snapshot_over_the_fine_tuned_weights_is_rejected_before_training(
    make_solver, link, iteration
):
    solver = make_solver("max_iter: 5 snapshot: 2")
    save_weights(solver, "trained.caffemodel")
    link("trained.caffemodel", f"snap_iter_{iteration}.caffemodel")
    pycaffe_solver = pycaffe.get_solver("solver.prototxt")
    pycaffe_solver.net.copy_from("trained.caffemodel")
    before = read_directory()
    for train in (
        lambda: solver.solve(solver.init(weights="./trained.caffemodel")),
        Solver(solver.settings, weights="trained.caffemodel").solve,
        pycaffe_solver.solve,
    ):
        with pytest.raises(SolverError, match=f"iteration {iteration} would overwrite the input"):
            train()
    assert read_directory() == before


def test_unscheduled_snapshot_is_renamed_to_preserve_input(make_solver):
    solver = make_solver("max_iter: 5")
    save_weights(solver, weights := Path("snap_iter_1.caffemodel"))
    content = weights.read_bytes()

    def stop_training(run, metrics):
        raise StopIteration

    run = solver.solve(solver.init(weights=weights), callback=stop_training, show=None)
    with pytest.raises(Error, match="overwrite the input"):
        solver.snapshot(run)
    assert weights.read_bytes() == content
    assert solver.restore("snap_iter_1_1.solverstate").iter == 1


def test_resuming_finished_run_does_not_rewrite_snapshot(make_solver):
    solver = make_solver("max_iter: 0")
    path = solver.snapshot(solver.init())
    inodes = {file: file.stat().st_ino for file in Path().glob("snap*")}
    solver.solve(run := solver.restore(path), show=None)
    assert {file: file.stat().st_ino for file in Path().glob("snap*")} == inodes
    run.params["scores"]["bias"] += 1
    with pytest.raises(Error, match="overwrite the input"):
        solver.snapshot(run)


@pytest.mark.parametrize("target", ["data.h5", "list.txt", "net.prototxt", "solver.prototxt"])
def test_writer_over_an_input_is_rejected(make_solver, target):
    os.symlink(target, "link")
    writer = f'layer {{ type: "FloatWriter" bottom: "image" writer_param {{ file: "{target}" }} }}'
    image = 'layer { type: "DummyData" top: "image" dummy_data_param { shape { dim: [1,1,1,1] } } }'
    for layers in (make_hdf5_output("link", "TEST"), image + writer):
        with pytest.raises(NetError, match=f"would overwrite the input .*{target}"):
            make_solver("test_iter: 1 test_interval: 1", LINEAR_NET + layers)


def test_hdf5_output_over_the_weights_is_rejected(make_solver):
    solver = make_solver(net=LINEAR_NET + make_hdf5_output("weights.h5"))
    save_weights(solver, "weights.h5")
    with pytest.raises(NetError, match="would overwrite the input"):
        solver.init(weights="weights.h5")
    with pytest.raises(NetError, match="would overwrite the input"):
        solver.net.load("weights.h5")
    with pytest.raises(Error, match="would overwrite the input"):
        save_weights(solver, "data.h5")
    with pytest.raises(NetError, match="would overwrite the input"):
        pycaffe.Net("net.prototxt", "weights.h5", pycaffe.TRAIN)
    with pytest.raises(Error, match="would overwrite the input"):
        pycaffe.Net("net.prototxt", pycaffe.TEST).save_hdf5("data.h5")


def test_numbered_file_that_links_to_an_input_is_rejected(make_solver):
    make_solver()
    os.symlink("net.prototxt", "flow0000003.float3")
    Path("net.prototxt").write_text("""input: "x" input_dim: [1, 1, 1, 1]
        layer { type: "FloatWriter" bottom: "x" writer_param { prefix: "flow" } }""")
    with pytest.raises(NetError, match=r"flow0000003\.float3 would overwrite the input"):
        Net.from_prototxt("net.prototxt")


def test_two_nets_cannot_write_one_file(make_solver):
    with pytest.raises(NetError, match='also written by layer "out"'):
        make_solver(
            "test_iter: 1 test_interval: 1", LINEAR_NET + make_hdf5_output("out.h5", phase=None)
        )


BOTH_PHASES = LINEAR_NET + make_hdf5_output("train.h5") + make_hdf5_output("test.h5", "TEST")
TEST_SETTINGS = "max_iter: 5 snapshot: 3 iter_size: 2 test_iter: 3 test_interval: 2 "


@pytest.mark.parametrize("has_positions", [True, False])
def test_hdf5_output_has_each_row_once_after_a_resume(make_solver, has_positions):
    make_solver(TEST_SETTINGS, BOTH_PHASES).solve(
        iterations=4, show=None
    )  # One iteration past the snapshot.
    if not has_positions:
        remove_optional_keys("snap_iter_3.solverstate")
    solver = Solver.from_prototxt("solver.prototxt")
    run = solver.restore("snap_iter_3.solverstate")
    assert read_rows("train.h5") == get_expected_rows(4 * 2 * 4)
    solver.solve(run, show=None)
    assert read_rows("train.h5") == get_expected_rows(5 * 2 * 4)
    assert read_rows("test.h5") == get_expected_rows(3 * 3 * 4)


def test_interrupted_test_leaves_no_duplicate_rows(make_solver):
    solver = make_solver(TEST_SETTINGS, BOTH_PHASES)

    def generate_batches():
        for index in range(6):
            if index == 5:  # The last batch of the second test.
                signal.raise_signal(signal.SIGTERM)
            yield get_training_batch(index)

    with Signals(SIGTERM="terminate") as signals:
        solver.solve(test_batches=generate_batches(), signals=signals, show=None)
    assert len(read_rows("test.h5")) > 3 * 4
    solver = Solver.from_prototxt("solver.prototxt")
    solver.solve(solver.restore("snap_iter_2.solverstate"), show=None)
    assert read_rows("test.h5") == get_expected_rows(3 * 3 * 4)


def test_rows_are_kept_when_another_run_than_the_restored_one_continues(make_solver):
    solver = make_solver("snapshot: 1", LINEAR_NET + make_hdf5_output("out.h5"))
    run = solver.solve(iterations=2, show=None)
    solver.restore("snap_iter_1.solverstate")
    run = solver.solve(run, iterations=1, show=None)
    Solver(solver.settings).solve(run, iterations=1, show=None)
    assert read_rows("out.h5") == get_expected_rows(4 * 4)


def test_pycaffe_resume_keeps_rows_and_numbered_files(make_solver):
    writer = """
    layer { name: "image" type: "Reshape" bottom: "data" top: "image"
            reshape_param { shape { dim: [1, 1, 4, 5] } } }
    layer { name: "writer" type: "FloatWriter" bottom: "image" writer_param { folder: "out" } }"""
    make_solver("max_iter: 4 snapshot: 2", LINEAR_NET + make_hdf5_output("out.h5") + writer)
    pycaffe.get_solver("solver.prototxt").step(3)
    pycaffe.get_solver("solver.prototxt").solve("snap_iter_2.solverstate")
    # As in Caffe, pycaffe reads its data from the start again.
    assert read_rows("out.h5") == 2 * get_expected_rows(2 * 4)
    assert sorted(os.listdir("out")) == [f"{index:07}.float3" for index in range(4)]


HOLD_LOCK = """
import os, runpy, sys
from pathlib import Path
with runpy.run_path(sys.argv[1])["lock_prefix"](Path("snap_iter")):
    os.fork()  # A data worker, which outlives its parent.
    print(flush=True)
    sys.stdin.read()
"""


def start_lock_holder():
    """Runs the module by path, so that the process need not import JAX."""
    from jcaffe.solvers import lock

    return start_python("-c", HOLD_LOCK, lock.__file__, cwd=".", stdin=-1, stdout=subprocess.PIPE)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX locks")
def test_prefix_is_locked_until_its_job_is_killed(make_solver):
    os.symlink(".", "alias")
    solver = make_solver("max_iter: 0", snapshot_prefix="alias/snap")
    with start_lock_holder() as holder:
        assert holder.stdout.readline() and holder.stdout.readline()
        for train in (solver.solve, pycaffe.get_solver("solver.prototxt").snapshot):
            with pytest.raises(SolverError, match="another running job"):
                train()
        Solver(solver.settings, snapshot_prefix="snap2").solve(show=None)
        holder.kill()
        holder.wait()
        solver.solve(show=None)
    assert Path("snap_iter_0.solverstate").exists() and not list(Path().glob(".*"))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX locks")
def test_running_solvers_hold_the_lock(make_solver):
    def is_locked():
        with start_lock_holder() as holder:
            return "another running job" in holder.communicate()[1]

    def check_second_job(run, metrics):
        with pytest.raises(SolverError, match="another running job"):
            Solver(solver.settings).solve()
        solver.snapshot(run)
        assert is_locked()

    solver = make_solver("max_iter: 2 snapshot: 2")
    solver.solve(iterations=1, callback=check_second_job, show=None)
    pycaffe_solver = pycaffe.get_solver("solver.prototxt")
    pycaffe_solver.step(1)
    assert is_locked()
    del pycaffe_solver
    gc.collect()
    assert not is_locked()
