"""`solve` groups iterations and defers reading their results, without changing any value."""

import itertools
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jcaffe.errors import DataError, SolverError
from jcaffe.solvers import dispatch, grouping
from tests.support import datasets
from tests.support.compare import assert_close
from tests.support.training import (
    INPUT_LAYER,
    SGD_SETTINGS,
    STOCHASTIC_NET,
    assert_trees_equal,
    format_loss_head,
    get_training_batch,
    start_python,
    write_problem,
)


@pytest.fixture(autouse=True)
def disable_time_limits(monkeypatch):
    """Group sizes then depend on the settings alone, not on the speed of the machine."""
    for module in (dispatch, grouping):
        monkeypatch.setattr(module, "TARGET_SECONDS", 1e6)


def record_step_counts(solver):
    step_counts, step_group = [], solver.stepper.step_group

    def record_step_count(run, group, *args):
        step_counts.append(group.stop - group.start)
        return step_group(run, group, *args)

    solver.stepper.step_group = record_step_count
    return step_counts


def get_records(solver):
    history = solver.history
    return [record._replace(seconds=0) for record in history.train + history.tests[0]]


def test_results_are_bit_identical_for_any_grouping(make_solver, monkeypatch):
    settings = (
        "max_iter: 90 display: 30 average_loss: 7 snapshot: 37 test_iter: 2 test_interval: 45"
    )
    solver = make_solver(settings, STOCHASTIC_NET, snapshot_diff=True)
    step_counts, first_run = record_step_counts(solver), solver.init()
    expected, expected_records = solver.solve(first_run, show=None), get_records(solver)
    snapshots = {path: path.read_bytes() for path in Path().glob("*.caffemodel")}
    assert len(snapshots) == 3 and max(step_counts) >= 8

    assert_trees_equal(
        solver.solve(solver.restore("snap_iter_37.solverstate"), show=None), expected
    )
    monkeypatch.setattr(dispatch, "MAX_STEP_LIMIT", 1)
    step_counts.clear()
    assert_trees_equal(solver.solve(first_run, show=None), expected)
    assert max(step_counts) == 1 and get_records(solver) == expected_records
    assert {path: path.read_bytes() for path in snapshots} == snapshots
    loop = solver.stepper._group_loops[True]
    assert loop._jitted._cache_size() + len(loop._programs) == 1


def test_groups_end_at_shape_changes_and_read_no_extra_batch(make_solver):
    recurrent = """
        layer { name: "x" type: "Input" top: "x" top: "cont" input_param {
                shape { dim: 2 dim: 3 dim: 5 } shape { dim: 2 dim: 3 } } }
        layer { name: "rnn" type: "RNN" bottom: "x" bottom: "cont" top: "y"
                recurrent_param { num_output: 2 weight_filler { type: "xavier" } } }
        layer { name: "loss" type: "Reduction" bottom: "y" top: "loss" loss_weight: 0.1 }"""
    solver, rng = make_solver("max_iter: 99", recurrent), np.random.default_rng(0)
    batches = [
        {"x": rng.standard_normal((2, size, 5), np.float32), "cont": np.ones((2, size), np.float32)}
        for size in [3] * 14 + [1] * 6
    ]
    expected = solver.init()
    for each in batches[:19]:
        expected = solver.step(expected, each)[0]
    iterator = iter(batches)
    run = solver.solve(iterations=19, batches=iterator, show=None)
    assert_close((run.params, run.state), (expected.params, expected.state), 1e-6)
    assert next(iterator) is batches[19]


@pytest.mark.parametrize("is_grouped", [True, False])
def test_deferred_error_names_first_invalid_iteration_before_snapshot(make_solver, is_grouped):
    solver = make_solver("max_iter: 99 snapshot: 25", INPUT_LAYER + format_loss_head("data"))
    solver.stepper.is_grouped = is_grouped
    batches = [get_training_batch(index) for index in range(99)]
    batches[46]["label"][0] = 7
    with pytest.raises(DataError, match="label 7"):
        solver.solve(batches=batches, show=None)
    batches[44]["data"][0] = np.nan
    with pytest.raises(SolverError, match=r"nan at iteration 44\."):
        solver.solve(batches=batches, show=None)
    assert [path.name for path in Path().glob("*.solverstate")] == ["snap_iter_25.solverstate"]
    assert [record.iter for record in solver.history.train] == list(range(44))


def test_batches_may_be_on_the_device(make_solver):
    solver, batches = (
        make_solver("max_iter: 12", INPUT_LAYER + format_loss_head("data")),
        list(map(get_training_batch, range(12))),
    )
    expected = solver.solve(batches=batches, show=None)
    assert_trees_equal(solver.solve(batches=jax.device_put(batches), show=None), expected)


def test_in_flight_limit_follows_the_step_time(monkeypatch):
    monkeypatch.setattr(dispatch, "TARGET_SECONDS", 10)
    now, in_flight, read, indices = [0.0], dispatch.InFlight(), [], itertools.count()
    monkeypatch.setattr(dispatch, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    for step_seconds, expected_limit in [(1, 10), (0.01, dispatch.MAX_STEP_LIMIT), (30, 1)]:
        for index in itertools.islice(indices, 300):
            for result in in_flight.push(index, 1, ()):
                now[0] += step_seconds  # Reading a result waits for the device.
                read.append(result)
        assert in_flight.step_limit == expected_limit == index + 1 - len(read)
    assert read + list(in_flight.drain()) == list(range(900))


ON_TWO_DEVICES = """
import jax
from jcaffe import Solver
from jcaffe.solvers import loop_inputs
from jcaffe.solvers.feeds import derive_data_seed
from tests.support.compare import assert_close

loop_inputs.HOST_PLATFORM = None  # Prefetch to the devices, as on an accelerator.
solver = Solver.from_prototxt("solver.prototxt", mesh=jax.devices())
expected = solver.init()
seed = derive_data_seed(expected.key)
shards = [solver.net.batches(seed, shard=(index, 2)) for index in range(2)]
for _ in range(6):
    joined = jax.tree.map(lambda *parts: jax.numpy.concatenate(parts), *map(next, shards))
    expected = solver.step(expected, joined)[0]
for solver.stepper.is_grouped in (True, False):
    assert_close(solver.solve(iterations=6, show=None).params, expected.params, 1e-6)
"""


def test_uint8_batches_of_varying_size_are_sharded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    datasets.create_database(
        "db", [datasets.generate_images(1, (3, 5 + index, 6))[0] for index in range(3)]
    )
    net = """layer { name: "data" type: "Data" top: "data" top: "label"
                     data_param { source: "db" backend: LMDB batch_size: 1 }
                     transform_param { crop_size: 4 mirror: true mean_value: 99 scale: 0.01 } }"""
    write_problem(tmp_path, SGD_SETTINGS, net + format_loss_head("data"))
    with start_python("-c", ON_TWO_DEVICES, cwd=tmp_path, cpu_devices=2) as child:
        log = child.communicate(timeout=300)[1]
    assert child.returncode == 0, log[-3000:]
