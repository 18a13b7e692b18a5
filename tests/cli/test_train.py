"""``jcaffe train``, ``test``, ``time``, ``demo`` and ``device_query``, called in this process."""

import os
import re
from pathlib import Path

import jax
import pytest

from jcaffe import Solver, compile_cache
from jcaffe.cli import main
from jcaffe.solvers import read_log
from tests.support.training import (
    INPUT_LAYER,
    LINEAR_NET,
    ROOT,
    SGD_SETTINGS,
    format_inner_product,
    format_loss_head,
    generate_dataset,
    write_problem,
)


@pytest.fixture
def run_command(workdir, capsys, monkeypatch):
    """Return a function that runs a command line and returns its output."""
    monkeypatch.setattr(compile_cache, "enable", lambda: None)  # It would outlive the test.

    def run_line(line, expected_status=0):
        actual_status = main(line.split())
        output = capsys.readouterr()
        assert actual_status == expected_status, output.err
        return output.err + output.out

    return run_line


def parse_last_accuracy(log):
    return float(re.findall(r"accuracy = (\S+)", log)[-1])


def test_demo_accuracy_matches_test_command_and_caffe(run_command, monkeypatch, request):
    log = run_command("demo --out kept")
    assert parse_last_accuracy(log) >= 0.8
    monkeypatch.chdir("kept")
    for suggested in re.findall(r"configs/\S+", log.partition("What to try next")[2]):
        assert Path(suggested).is_file()
    flags = "-model configs/lenet/train_test.prototxt --iterations=10"
    flags += " --weights configs/lenet/lenet_iter_750.caffemodel"
    test_log = run_command(f"test {flags}")
    assert parse_last_accuracy(test_log) == parse_last_accuracy(log)
    assert "Batch 9, loss = " in test_log
    assert "not empty" in run_command("demo --out .", 1)

    caffe_log = request.getfixturevalue("caffe").run_tool("caffe", "test", *flags.split()).stderr
    assert parse_last_accuracy(caffe_log) == pytest.approx(
        parse_last_accuracy(log), abs=0.0011
    )  # One image.
    losses = [float(re.findall(r"\] Loss: (\S+)", text)[0]) for text in (test_log, caffe_log)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_train_fine_tune_and_resume(run_command, workdir):
    staged = format_inner_product(
        "extra", "scores", 1, 'include { min_level: 2 stage: ["a", "b"] }'
    )
    settings = 'max_iter: 4 snapshot: 2 display: 2 weights: "absent" solver_mode: CPU '
    write_problem(
        workdir,
        SGD_SETTINGS + settings + 'train_state { level: 2 stage: "a" }',
        LINEAR_NET + staged,
    )
    assert "absent" in run_command("train -solver solver.prototxt", 1)
    solver = Solver.from_prototxt("solver.prototxt")
    solver.net.save("first.caffemodel", *solver.net.init(jax.random.key(0)))

    log = run_command("train --solver=solver.prototxt -weights first.caffemodel -stage b")
    assert 'warning: first.caffemodel: no weights for "extra"' in log
    assert "Train net output #0: extra" in log
    log = run_command("train -solver solver.prototxt -weights first.caffemodel -stage b -level 0")
    assert "extra" not in log
    expected = Path("snap_iter_4.caffemodel").read_bytes()
    Path("snap_iter_4.caffemodel").unlink()
    Path("log").write_text(
        run_command("train -solver solver.prototxt -snapshot snap_iter_2.solverstate")
    )
    assert [record.iter for record in read_log("log").train] == [2, 4]
    assert Path("snap_iter_4.caffemodel").read_bytes() == expected


def test_gpu_mode_without_accelerator_logs_once(run_command, workdir):
    write_problem(workdir, SGD_SETTINGS + "max_iter: 1 solver_mode: GPU")
    log = run_command("train -solver solver.prototxt")
    assert log.count("no accelerator") == (jax.default_backend() == "cpu")
    assert "Optimization Done." in log


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train -solver absent.prototxt", "absent.prototxt: No such file"),
        ("train -solver net.prototxt", "net.prototxt: "),
        ("train -solver solver.prototxt -snapshot a -weights b", "not both"),
        ("train -solver solver.prototxt -snapshot net.prototxt", "net.prototxt: "),
        ("train -solver solver.prototxt -gpu 999", "there is no device 999"),
        ("train -solver solver.prototxt -process_id 0", "multi-host training requires"),
        ("train -solver solver.prototxt", "the loss is nan at iteration 0"),
        ("test -model net.prototxt -weights solver.prototxt", "solver.prototxt: "),
    ],
)
def test_failure_prints_one_error_message(run_command, workdir, line, message):
    write_problem(
        workdir,
        SGD_SETTINGS + "max_iter: 2",
        data=generate_dataset() | {"data": generate_dataset()["data"] * float("nan")},
    )
    assert message in run_command(line, 1).splitlines()[-1]
    assert not list(workdir.glob("snap*"))


def test_time_reports_layer_costs(run_command, workdir):
    frozen = format_inner_product("fixed", "data", 500, "param { lr_mult: 0 } param { lr_mult: 0 }")
    (workdir / "net.prototxt").write_text(INPUT_LAYER + frozen + format_loss_head("fixed"))
    log = run_command("time -model net.prototxt -iterations 2")
    rows = {
        (name, direction): rest for name, direction, rest in re.findall(r"(\S+)\t(\w+): (.*)", log)
    }
    assert [name for name, direction in rows if direction == "forward"] == [
        "data",
        "fixed",
        "scores",
        "loss",
    ]
    assert "0.02 MFLOP" in rows["fixed", "forward"]  # 2 * 4 * 5 * 500
    assert rows["fixed", "backward"] == "0.0000 ms."
    assert float(rows["scores", "backward"].split()[0]) > 0
    assert float(re.findall(r"Average Forward-Backward: (\S+) ms", log)[0]) > 0


def test_time_reports_layout_conversions(run_command):
    log = run_command("time -model configs/lenet/deploy.prototxt -phase TEST -iterations 1")
    for name in ("conv1", "pool2(layout)", "prob"):
        assert f" {name}\tbackward: " in log


def test_device_query(run_command):
    output = run_command("device_query")
    assert output.count("Device id:") == jax.local_device_count()
    assert jax.devices()[0].device_kind in output


def test_demo_removes_temporary_directory(run_command, monkeypatch):
    directories = []
    monkeypatch.setattr("jcaffe.cli.train.run_command", lambda args: directories.append(Path.cwd()))
    before = os.listdir()
    assert "jcaffe demo --out" in run_command("demo")
    assert os.listdir() == before
    assert not directories[0].exists() and ROOT not in directories[0].parents
