"""Snapshots: exact resume, their names, and files that have been moved or corrupted."""

import dataclasses
import shutil
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest

from jcaffe import Solver, formats
from jcaffe.errors import FormatError, SolverError
from jcaffe.solvers import extra
from tests.support.training import STOCHASTIC_NET, assert_trees_equal, get_training_batch


@pytest.mark.parametrize(
    ("suffix", "options"),
    [
        ("", {"type": "Adam", "iter_size": 2}),
        (".h5", {"snapshot_format": "HDF5"}),
        (
            "",
            {
                "optimizer": optax.chain(
                    optax.add_noise(0.1, 0.5, 0), optax.adam(0.1, mu_dtype=jnp.bfloat16)
                )
            },
        ),
    ],
    ids=["adam", "hdf5", "optax"],
)
def test_resume_is_exact(make_solver, suffix, options):
    """Covers shuffling, Dropout, BatchNorm, carries, and a seed that only the snapshot stores."""
    settings = "max_iter: 9 snapshot: 4 test_iter: 2 test_interval: 2 gamma: 0.5 stepvalue: [2, 7]"
    solver = make_solver(settings, STOCHASTIC_NET, random_seed=-1, lr_policy="multistep", **options)
    uninterrupted = solver.solve(show=None)
    files = {path: path.read_bytes() for path in Path().glob("snap_iter_9.*")}
    scores = [record.outputs for record in solver.history.tests[0]]
    for path in files:
        path.unlink()

    assert_trees_equal(
        solver.solve(solver.restore(f"snap_iter_4.solverstate{suffix}"), show=None), uninterrupted
    )
    assert len(files) == 2
    assert {path: path.read_bytes() for path in files} == files
    assert [record.outputs for record in solver.history.tests[0]] == scores


def test_snapshot_paths_follow_prefix(make_solver, tmp_path):
    (tmp_path / "out").mkdir()
    for prefix, name in (
        ("", "solver"),
        ("out", "out/solver"),
        ("out/", "out/solver"),
        ("out/a.b", "out/a.b"),
    ):
        solver = make_solver(snapshot_prefix=prefix)
        path = solver.snapshot(solver.init())
        assert path == tmp_path / f"{name}_iter_0.solverstate"
        assert formats.read_solver_state(path).learned_net == f"{name}_iter_0.caffemodel"

    text = 'net: "net.prototxt" lr_policy: "fixed" '
    before = sorted(tmp_path.iterdir())
    Solver.from_string(text).solve(show=None)
    assert sorted(tmp_path.iterdir()) == before
    with pytest.raises(SolverError, match="need a snapshot_prefix"):
        Solver.from_string(text + "snapshot: 1").solve(show=None)


def test_moved_snapshot_loads_weights_from_its_directory(make_solver, tmp_path):
    solver = make_solver()
    run = solver.step(solver.init(), get_training_batch())[0]
    solver.snapshot(run)
    (tmp_path / "kept").mkdir()
    for path in Path().glob("snap_*"):
        shutil.copy(path, "kept")
    solver.snapshot(solver.step(solver.init(), get_training_batch(1))[0])
    assert_trees_equal(solver.restore("kept/snap_iter_1.solverstate"), run)

    shutil.copy("kept/snap_iter_1.solverstate", "best.solverstate")
    Path("kept/snap_iter_1.caffemodel").rename("best.caffemodel")
    assert_trees_equal(solver.restore("best.solverstate"), run)

    with pytest.raises(SolverError, match="not those that this state was saved with"):
        solver.restore("kept/snap_iter_1.solverstate")
    Path("snap_iter_1.caffemodel").unlink()
    with pytest.raises(FormatError, match=r'learned_net is "snap_iter_1\.caffemodel"'):
        solver.restore("kept/snap_iter_1.solverstate")


def test_incompatible_state_is_rejected(make_solver, monkeypatch):
    solver = make_solver()
    path = solver.snapshot(solver.init())
    with pytest.raises(SolverError, match="solver type SGD, but type is Adam"):
        make_solver(type="Adam").restore(path)
    custom = make_solver(optimizer=optax.adam(0.1), snapshot_prefix="custom")
    with pytest.raises(SolverError, match="this solver has an optimizer="):
        custom.restore(path)
    custom_path = custom.snapshot(custom.init())
    with pytest.raises(SolverError, match="this solver has type SGD"):
        solver.restore(custom_path)
    with pytest.raises(SolverError, match="another optimizer="):
        make_solver(optimizer=optax.sgd(0.1, 0.9)).restore(custom_path)

    state = formats.read_solver_state(path)
    for changes, message in (
        ({"extra": state.extra[:-9]}, "corrupt"),
        ({"history": state.history[::-1]}, 'history of "weight" in layer "scores"'),
        ({"history": state.history * 2}, "4 history blobs, but SGD needs 2"),
        ({"iter": -1}, "negative"),
    ):
        formats.write_solver_state("bad.solverstate", dataclasses.replace(state, **changes))
        with pytest.raises(ValueError, match=rf"^bad\.solverstate: .*{message}"):
            solver.restore("bad.solverstate")
    monkeypatch.setattr(extra, "VERSION", 0)
    with pytest.raises(FormatError, match="format version 1"):
        solver.restore(path)
