"""Real processes: signals, a kill, a full disk, several devices and several hosts."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import pytest

from jcaffe import formats
from jcaffe.errors import FormatError
from tests.support import datasets
from tests.support.compare import assert_close
from tests.support.training import (
    BATCH_NORM_LAYERS,
    SGD_SETTINGS,
    STOCHASTIC_NET,
    format_hdf5_layer,
    format_inner_product,
    format_loss_head,
    start_python,
    write_problem,
)

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

WIDE = (
    format_hdf5_layer() + format_inner_product("wide", "data", 30_000) + format_loss_head("wide")
)  # Snapshots of 1 MB a file.
DEEP = (
    format_inner_product("a", "data", 6)
    + 'layer { name: "b" type: "TanH" bottom: "a" top: "b" }'
    + format_loss_head("b")
)


@contextlib.contextmanager
def start_training(*flags, cwd=".", **options):
    with start_python(
        "-m", "jcaffe", "train", "-solver", "solver.prototxt", *flags, cwd=cwd, **options
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def read_until(child, text):
    lines = []
    for line in child.stderr:
        lines.append(line)
        if text in line:
            return line
    pytest.fail(f"no {text!r} in:\n{''.join(lines[-30:])}")


def wait_for_success(child):
    log = child.communicate(timeout=120)[1]
    assert child.returncode == 0, log[-3000:]
    return log


@pytest.mark.parametrize(
    ("number", "after_train"), [(signal.SIGINT, True), (signal.SIGTERM, False)]
)
def test_sighup_snapshots_and_sigint_or_sigterm_stops(make_solver, number, after_train):
    solver = make_solver(f"max_iter: 2000000000 display: 200 snapshot_after_train: {after_train}")
    with start_training() as child:
        read_until(child, "lr = ")
        child.send_signal(signal.SIGHUP)
        early = read_until(child, ".solverstate").split()[-1]
        read_until(child, "lr = ")
        child.send_signal(number)
        assert "Optimization stopped early." in wait_for_success(child)
    (late,) = {path.name for path in Path().glob("*.solverstate")} - {early}
    run, last = solver.restore(early), solver.restore(late)
    assert_close(
        solver.solve(run, iterations=int(last.iter - run.iter), show=None).params, last.params
    )


def test_kill_leaves_only_complete_snapshots(make_solver):
    """After SIGSTOP, the files are in the state that SIGKILL would leave."""
    solver = make_solver(
        "max_iter: 2000000000 snapshot: 1", WIDE, base=SGD_SETTINGS.replace("0.1", "1e-6")
    )
    seen, partial_write_count = set(), 0

    def check_new_snapshots():
        for path in set(Path().glob("snap*")) - seen:
            seen.add(path)
            if path.suffix == ".solverstate":
                assert Path(formats.read_solver_state(path).learned_net).exists()
            else:
                solver.net.load(path)

    with start_training() as child:
        read_until(child, ".solverstate")
        for attempt in range(5000):
            time.sleep(0.0003 * (attempt % 7))
            child.send_signal(signal.SIGSTOP)
            os.waitpid(child.pid, os.WUNTRACED)
            check_new_snapshots()
            partial_write_count += any(Path().glob(".snap*.tmp"))
            if partial_write_count == 25:
                break
            child.send_signal(signal.SIGCONT)
    assert (partial_write_count, child.returncode) == (25, -signal.SIGKILL)
    check_new_snapshots()
    newest = max(Path().glob("*.solverstate"), key=lambda path: (len(path.name), path.name))
    run = solver.restore(newest)
    assert solver.solve(run, iterations=1, show=None).iter == run.iter + 1


@pytest.mark.parametrize("snapshot_format", ["BINARYPROTO", "HDF5"])
@pytest.mark.parametrize("max_file_bytes", [500_000, 1_500_000], ids=["weights", "state"])
def test_full_disk_leaves_only_complete_files(make_solver, snapshot_format, max_file_bytes):
    """RLIMIT_FSIZE causes a partial write, as a full disk does."""
    import resource

    solver = make_solver(
        "max_iter: 2 snapshot: 1", WIDE, type="Adam", snapshot_format=snapshot_format
    )
    run = solver.solve(iterations=1, show=None)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(FormatError, match=r"snap_iter_2.*too large"):
            solver.solve(run, show=None)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in before} == before
    added = set(Path().iterdir()) - set(before)
    assert len(added) == (max_file_bytes > 1e6)
    for path in added:
        solver.net.load(path)


ON_TWO_DEVICES = """
import jax, numpy as np, pytest
from jcaffe import Solver
from jcaffe.cli import main
from jcaffe.errors import DataError
from tests.support import datasets
from tests.support.compare import assert_close
from tests.support.training import assert_trees_equal, get_training_batch

assert main("train -solver solver.prototxt -gpu 0,1".split()) == 0

mesh = jax.make_mesh((1, 2), ("rows", "columns"))
changes = dict(net="random.prototxt", snapshot_prefix="r")
solver = Solver.from_prototxt("solver.prototxt", mesh=mesh, **changes)
uninterrupted = solver.solve(show=None)
assert uninterrupted.params["scores"]["weight"].sharding.device_set == set(jax.devices())
assert np.ptp(uninterrupted.state["rnn (each device)"]["h"], axis=0).max() > 0
assert_trees_equal(solver.solve(solver.restore("r_iter_3.solverstate"), show=None), uninterrupted)

# Each device has statistics and Dropout masks of its own, as each of iter_size passes has.
options = {"net": "normalised.prototxt", "test_iter": ()}
solver = Solver.from_prototxt("solver.prototxt", mesh=mesh, **options)
single_device = Solver.from_prototxt("solver.prototxt", iter_size=2, **options)
batch = get_training_batch(0, 8)
actual, expected = (each.step(each.init(), batch)[0] for each in (solver, single_device))
assert_close(actual.params, expected.params)
with pytest.raises(DataError, match="label 9"):
    solver.step(actual, batch | {"label": np.float32([0] * 7 + [9])})
"""
COMMON_SETTINGS = (
    "max_iter: 6 snapshot: 3 display: 1 weight_decay: 0.01 test_iter: 2 test_interval: 2 "
)


def train_on_combined_batch(make_solver, devices):
    """Return a single-device solver and its weights, with the total batch size of ``devices``."""
    solver = make_solver(COMMON_SETTINGS, format_hdf5_layer(4 * devices, "shuffle: true") + DEEP)
    return solver, solver.solve(iterations=6, show=None).params


def test_two_devices_match_the_combined_batch(make_solver, tmp_path):
    solver, expected = train_on_combined_batch(make_solver, 2)
    write_problem(
        tmp_path, SGD_SETTINGS + COMMON_SETTINGS, format_hdf5_layer(4, "shuffle: true") + DEEP
    )
    Path("random.prototxt").write_text(STOCHASTIC_NET)
    dropout = 'layer { name: "drop" type: "Dropout" bottom: "norm" top: "drop" }'
    Path("normalised.prototxt").write_text(
        format_hdf5_layer() + BATCH_NORM_LAYERS + dropout + format_loss_head("drop")
    )
    Path("snap_iter_6.caffemodel").unlink()
    with start_python("-c", ON_TWO_DEVICES, cwd=tmp_path, cpu_devices=2) as child:
        assert "Training on 2 devices" in wait_for_success(child)
    assert_close(solver.net.load("snap_iter_6.caffemodel")[0], expected)


@contextlib.contextmanager
def start_two_hosts(*extra_flags, directories=(".", "."), **options):
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    flags = f"-gpu all -coordinator 127.0.0.1:{port} -num_processes 2".split()
    with (
        start_training(
            *flags, *extra_flags, "-process_id=0", cwd=directories[0], **options
        ) as leader,
        start_training(
            *flags, *extra_flags, "-process_id=1", cwd=directories[1], **options
        ) as follower,
    ):
        yield leader, follower


def test_two_hosts_match_the_combined_batch_and_stop_together(make_solver, tmp_path):
    solver, expected = train_on_combined_batch(make_solver, 4)
    Path("snap_iter_6.caffemodel").unlink()
    settings = COMMON_SETTINGS.replace("max_iter: 6", "max_iter: 2000000000")
    write_problem(tmp_path, SGD_SETTINGS + settings, format_hdf5_layer(4, "shuffle: true") + DEEP)
    with start_two_hosts(cpu_devices=2) as (leader, follower):
        read_until(leader, "Iteration 7 (")
        follower.send_signal(signal.SIGTERM)
        assert "Optimization stopped early." in wait_for_success(leader)
        assert "jcaffe]" not in wait_for_success(follower)
    assert_close(solver.net.load("snap_iter_6.caffemodel")[0], expected)


def test_two_hosts_resume_and_snapshot_on_read_error(make_solver):
    source = datasets.write_image_list(datasets.generate_images(3, (1, 2, 2)))
    lines = Path(source).read_text().splitlines() * 2
    lines[5] = "absent.png 0"  # Process 1 takes the odd lines, so this one at iteration 2.
    Path("images.txt").write_text("\n".join(lines))
    net = datasets.format_data_layer(
        "ImageData", 'source: "images.txt" batch_size: 1'
    ) + format_loss_head("data")
    solver = make_solver("max_iter: 9", net)
    with start_two_hosts("-snapshot", solver.snapshot(solver.init()), cpu_devices=1) as hosts:
        logs = [host.communicate(timeout=120)[1].splitlines()[-1] for host in hosts]
    assert [host.returncode for host in hosts] == [1, 1]
    assert "another process has failed" in logs[0] and "images.txt:6" in logs[1]
    assert solver.restore("snap_iter_2.solverstate").iter == 2


@pytest.mark.parametrize(
    ("bad_line", "message"),
    [
        ("absent.png 0", "test.txt:2"),
        ("../0.png 7", "label 7"),
    ],
)
def test_bad_test_record_on_one_host_stops_both(make_solver, tmp_path, bad_line, message):
    datasets.write_image_list(datasets.generate_images(1, (1, 2, 2)), pattern="{}.png")
    good_line = "../0.png 0"
    for index, second_line in enumerate([good_line, bad_line]):
        (directory := tmp_path / f"host{index}").mkdir()
        settings = (
            SGD_SETTINGS + 'max_iter: 9 test_iter: 5 test_interval: 1 test_net: "test.prototxt"'
        )
        nets = {
            name: datasets.format_data_layer("ImageData", f'source: "{name}.txt"')
            + format_loss_head("data")
            for name in ("train", "test")
        }
        write_problem(directory, settings, nets["train"])
        (directory / "test.prototxt").write_text(nets["test"])
        (directory / "train.txt").write_text(good_line)
        (directory / "test.txt").write_text("\n".join([good_line, second_line, *[good_line] * 3]))
    with start_two_hosts(directories=("host0", "host1"), cpu_devices=1) as hosts:
        logs = [host.communicate(timeout=120)[1].splitlines()[-1] for host in hosts]
    assert [host.returncode for host in hosts] == [1, 1]
    assert "another process has failed" in logs[0]
    assert message in logs[1]
