"""`Solver.solve`: batches, the history, callbacks, interrupts, and error handling."""

import io
import itertools
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import jcaffe
from jcaffe.errors import DataError, FormatError, SolverError
from jcaffe.solvers import Signals, read_log, signals
from tests.support.compare import assert_close
from tests.support.training import (
    INPUT_LAYER,
    ROW_COUNT,
    assert_trees_equal,
    format_hdf5_layer,
    format_inner_product,
    format_loss_head,
    generate_dataset,
    get_training_batch,
)


def list_snapshot_iterations():
    return sorted(int(path.stem.rpartition("_")[2]) for path in Path().glob("*.solverstate"))


def test_solve_is_a_loop_of_steps(make_solver):
    solver = make_solver("max_iter: 5 display: 2 average_loss: 2 test_iter: 2 test_interval: 4")
    first = run = solver.init()
    losses, scores = [], []
    for i in range(5):
        scores += [solver.test(run)] if i % 4 == 0 else []
        run, metrics = solver.step(run, get_training_batch(i))
        losses.append(float(metrics["loss"]))
    for _ in range(2):  # The first run stays valid, and starting again rewinds the history.
        assert_close(solver.solve(first, show=None).params, run.params, 1e-6)
        train, (tests,) = solver.history.train, solver.history.tests
        assert [(r.iter, r.rate) for r in train] == [(t, pytest.approx(0.1)) for t in (0, 2, 4)]
        assert_close(
            [r.loss for r in train], [losses[0], np.mean(losses[1:3]), np.mean(losses[3:])]
        )
        assert_close([r.outputs["loss"] for r in train], losses[::2])
        assert_close([r.outputs for r in tests], [r.outputs for r in scores])
    assert list_snapshot_iterations() == [5]
    # The second test continues after the first test's batches.
    before = solver.solve(first, iterations=4, show=None)
    assert_close(
        solver.test(before, 0, iter([get_training_batch(2), get_training_batch(3)])).outputs,
        scores[1].outputs,
    )


def test_solve_accepts_user_batches(make_solver):
    solver = make_solver(
        "max_iter: 5 test_iter: 1 test_interval: 5", INPUT_LAYER + format_loss_head("data")
    )
    batch_list = [get_training_batch(i) for i in range(3)]
    with pytest.raises(DataError, match='no data layer outputs "data"'):
        solver.solve(batches=batch_list, show=None)
    assert not solver.history.train
    options = {"test_batches": {0: [get_training_batch(4)]}, "show": None}
    expected = solver.solve(batches=batch_list, **options)

    def generate_into_reused_buffer():
        buffer = get_training_batch()
        for source_batch in itertools.cycle(batch_list):
            for name in buffer:
                buffer[name][...] = source_batch[name]
            yield buffer

    assert_trees_equal(solver.solve(batches=generate_into_reused_buffer(), **options), expected)
    halfway = solver.solve(iterations=2, batches=batch_list, **options)
    assert_trees_equal(solver.solve(halfway, batches=batch_list, **options), expected)
    with pytest.raises(DataError, match="must be a dict"):
        solver.solve(batches=[(1, 2)], **options)


def test_iterator_of_max_iter_batches_returns_run(make_solver):
    solver = make_solver("max_iter: 4 display: 2")
    assert solver.solve(batches=map(get_training_batch, range(4)), show=None).iter == 4


def test_batch_source_error_writes_snapshot(make_solver):
    solver = make_solver("max_iter: 9 iter_size: 2")
    with pytest.raises(DataError, match="the batches ended after 7"):
        solver.solve(batches=map(get_training_batch, range(7)), show=None)
    assert list_snapshot_iterations() == [3]
    assert_trees_equal(
        solver.restore("snap_iter_3.solverstate"), solver.solve(iterations=3, show=None)
    )


def test_callback_can_retain_runs_and_stop_training(make_solver):
    received_steps = []

    def record_and_stop(run, metrics):
        received_steps.append((run, metrics["loss"]))
        if run.iter == 3:
            raise StopIteration

    solver = make_solver("max_iter: 9")
    assert solver.solve(callback=record_and_stop, show=None).iter == 3
    assert list_snapshot_iterations() == [3]
    again, metrics = solver.step(received_steps[0][0], get_training_batch(1))
    assert_trees_equal((again, metrics["loss"]), received_steps[1])


def generate_batches_with_signal(after, number):
    """Yield batches, and raise signal ``number`` before the batch at index ``after``."""
    for i in itertools.count():
        if i == after:
            signal.raise_signal(number)
        yield get_training_batch(i)


def test_sigint_returns_current_run(make_solver):
    solver = make_solver("max_iter: 99 test_iter: 50 test_interval: 4 test_initialization: false")
    handler = signal.getsignal(signal.SIGINT)
    run = solver.solve(batches=generate_batches_with_signal(2, signal.SIGINT), show=None)
    assert (run.iter, list_snapshot_iterations()) == (3, [3])
    assert signal.getsignal(signal.SIGINT) is handler

    run = solver.solve(run, test_batches=generate_batches_with_signal(5, signal.SIGINT), show=None)
    assert (run.iter, list_snapshot_iterations(), solver.history.tests) == (4, [3, 4], [[]])
    assert_trees_equal(run, solver.solve(iterations=4, show=None))


@pytest.mark.parametrize(
    ("effect", "last_iteration", "expected_snapshots"),
    [("none", 5, []), ("snapshot", 5, [2]), ("stop", 2, []), ("terminate", 2, [2])],
)
def test_signal_effects(make_solver, effect, last_iteration, expected_snapshots):
    solver = make_solver("max_iter: 5 snapshot_after_train: false")
    with Signals(SIGTERM=effect) as signal_handler:
        run = solver.solve(
            batches=generate_batches_with_signal(1, signal.SIGTERM),
            signals=signal_handler,
            show=None,
        )
    assert (run.iter, list_snapshot_iterations()) == (last_iteration, expected_snapshots)


def test_signal_during_setup_is_handled_before_first_step(make_solver):
    solver = make_solver("max_iter: 5 snapshot_after_train: false")
    with Signals(SIGINT="stop") as signal_handler:
        signal.raise_signal(signal.SIGINT)
        assert solver.solve(signals=signal_handler, show=None).iter == 0


def test_second_sigint_raises_only_after_delay(monkeypatch):
    with Signals(SIGINT="stop") as signal_handler:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(signals, "FORCE_EXIT_DELAY_SECONDS", -1)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        assert (signal_handler.pop_request(), signal_handler.pop_request()) == (
            signals.STOP,
            signals.NONE,
        )


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_loss_stops_training(make_solver, value):
    data = generate_dataset()
    data["data"][ROW_COUNT - 8] = value  # In batch 3, after which a snapshot is due.
    solver = make_solver("max_iter: 9 snapshot: 2", data=data)
    with pytest.raises(
        SolverError, match=r"at iteration 3\..* snapshot is snap_iter_2\.solverstate"
    ):
        solver.solve(show=None)
    assert sorted(os.listdir())[-3:-1] == ["snap_iter_2.caffemodel", "snap_iter_2.solverstate"]
    assert len(list(Path().glob("snap*"))) == 2


@pytest.mark.parametrize("saves_last", [True, False])
def test_non_finite_weights_are_not_saved(make_solver, saves_last):
    layer = jcaffe.layer("InfiniteGradient")(lambda cfg, params, x: x)
    layer.def_backward(lambda cfg, params, x, y, dy: ({}, dy * np.inf))
    net = format_hdf5_layer() + format_inner_product("a", "data", 4)
    net += 'layer { name: "b" type: "InfiniteGradient" bottom: "a" top: "b" }' + format_loss_head(
        "b"
    )
    solver = make_solver("max_iter: 1", net, snapshot_after_train=saves_last)
    with pytest.raises(SolverError, match=r"params\['a'\]\['bias'\] is not finite after 1"):
        solver.solve(show=None)
    with pytest.raises(SolverError, match="not finite"):
        solver.snapshot(solver.step(solver.init(), get_training_batch())[0])
    assert not list(Path().glob("snap*"))


def test_out_of_range_label_stops_training(make_solver):
    data = generate_dataset()
    data["label"][9] = 3
    with pytest.raises(DataError, match="label 3 is out of range"):
        make_solver("max_iter: 3", data=data).solve(show=None)
    assert not list_snapshot_iterations()


@pytest.mark.parametrize("prefix", ["absent/snap", "list.txt/snap", "x" * 300])
def test_unwritable_prefix_fails_before_training(make_solver, prefix):
    with pytest.raises(SolverError, match=r"snapshot_prefix .*: cannot write in"):
        make_solver("max_iter: 3", snapshot_prefix=prefix).solve(batches=iter(()), show=None)


def test_insufficient_disk_space_fails_before_training(make_solver, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=1e9, free=100))
    with pytest.raises(SolverError, match="the disk has 100 of the 144 bytes needed"):
        make_solver("max_iter: 3").solve(batches=iter(()), show=None)


def test_parsed_log_equals_history(make_solver, capsys):
    solver = make_solver(
        "max_iter: 6 display: 2 snapshot: 4 test_iter: 1 test_interval: 3 test_compute_loss: true"
    )
    solver.solve()
    solver.solve(solver.restore("snap_iter_4.solverstate"))
    Path("log").write_text(capsys.readouterr().err)
    parsed, recorded = read_log("log"), solver.history
    assert [r.iter for r in parsed.train + parsed.tests[0]] == [0, 2, 4, 6, 0, 3, 6]
    assert_close(
        *([r._replace(seconds=0) for r in h.train + h.tests[0]] for h in (parsed, recorded))
    )
    with pytest.raises(FormatError, match="not a training log"):
        read_log("net.prototxt")


def test_read_log_handles_year_rollover(tmp_path):
    (tmp_path / "log").write_text(
        "I1231 23:59:58.000000 1 solver.cpp:1] Solving net\n"
        "I1231 23:59:59.500000 1 solver.cpp:1] Iteration 0, loss = 1e+03\n"
        "I0101 00:00:01.000000 1 solver.cpp:1] Iteration 5 (3 iter/s, 1s/5 iters), loss = -nan\n"
        "I0101 00:00:01.000000 1 solver.cpp:1] Iteration 5, Testing net (#0)\n"
    )
    history = read_log(tmp_path / "log")
    assert_close([r[:3] for r in history.train], [(0, 1.5, 1000), (5, 3, np.nan)], 0)
    assert history.tests == [[]]


def test_terminal_shows_progress_bar(make_solver, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    make_solver("max_iter: 3 display: 1 test_iter: 1 test_interval: 3").solve()
    output = terminal.getvalue()
    for part in ("3/3, 00:00 left, loss ", "rate 0.1", "Iteration 3, test net #0: accuracy = "):
        assert part in output
    assert "net output" not in output


def test_debug_info_magnitudes_match_caffe(caffe, make_solver, capsys):
    net = format_hdf5_layer() + format_inner_product("a", "data", 4) + format_loss_head("a")
    solver = make_solver("max_iter: 2 display: 3 debug_info: true", net)
    run = solver.init()
    solver.net.save("first.caffemodel", run.params, run.state)
    solver.solve(run)
    caffe_result = caffe.run_tool(
        "caffe", "train", "-solver=solver.prototxt", "-weights=first.caffemodel"
    )

    def parse_magnitudes(log):
        pairs = (
            x.partition("]     [")[2].rpartition(": ") for x in log.split("\n") if "] Layer " in x
        )
        return {text: float(value) for text, _, value in pairs}

    assert_close(parse_magnitudes(capsys.readouterr().err), parse_magnitudes(caffe_result.stderr))
