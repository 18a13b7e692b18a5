"""``jcaffe check``, and the behaviour that all commands share: flags, ``--import`` and errors."""

import subprocess
import sys

import numpy as np
import pytest

import jcaffe
from jcaffe import compile_cache
from jcaffe.cli import COMMANDS, main

NET = """
layer { name: "in" type: "Input" top: "x" input_param { shape { dim: 2 dim: 3 } } }
layer { name: "bias" type: "Bias" bottom: "x" top: "x" }
layer { name: "gain" type: "Gain" bottom: "x" top: "y" include { stage: "gain" min_level: 1 } }
layer { name: "tanh" type: "TanH" bottom: "x" top: "z" include { phase: TEST } }
"""
MISSING_DATA_NET = """
layer { name: "in" type: "Data" top: "x" data_param { source: "no_data" batch_size: 2 } }
layer { name: "bias" type: "Bias" bottom: "x" top: "x" }
"""
DUMMY_DATA_NET = """
layer { name: "in" type: "DummyData" top: "x"
        dummy_data_param { shape { dim: 2 } data_filler { value: -1 } } }
layer { name: "log" type: "Log" bottom: "x" top: "y" }
"""
MODULE = """
import jcaffe
gain = jcaffe.layer("Gain")(lambda cfg, params, x: 3 * x)
gain.def_backward(lambda cfg, params, x, y, dy: ({{}}, {slope} * dy))
"""


@pytest.fixture
def run_command(tmp_path, capsys, monkeypatch):
    """Return a function that runs a command line in a prepared directory and returns its output."""
    monkeypatch.setattr(compile_cache, "enable", lambda: None)  # It would outlive the test.
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    files = {
        "net": NET,
        "test": NET,
        "no_data": MISSING_DATA_NET,
        "dummy": DUMMY_DATA_NET,
        "empty": "",
        "typo": "layr {}",
    }
    files |= {"right.py": MODULE.format(slope=3), "wrong.py": MODULE.format(slope=3.03)}
    for name, text in (files | {"json.py": ""}).items():
        (tmp_path / name).write_text(text)
    np.savez("batch.npz", x=np.ones((5, 3), np.uint8))
    np.savez("wide.npz", x=np.ones((5, 4)))
    np.savez("other.npz", y2=np.ones((5, 3)))
    np.save("one.npy", np.ones((5, 3)))

    def run_line(line, expected_status=0):
        try:
            actual_status = main(line.split())
        except SystemExit as error:
            actual_status = error.code
        output = capsys.readouterr()
        assert actual_status == expected_status, output
        return output.out + output.err

    yield run_line
    for name in ("right", "wrong"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "line",
    [
        "check -model net -phase test",
        "check --model=net --phase=TEST",
        "check --model net -phase=test",
        "-model test -phase test check",
    ],
)
def test_every_caffe_flag_syntax_is_accepted(run_command, line):
    assert "Layers checked: 2 of 2" in run_command(line)


def test_incorrect_backward_is_reported_with_status_1(run_command):
    line = "check --model net --stage gain,other --level 1 --inputs batch.npz --import"
    assert "Layers checked: 2 of 2" in run_command(f"{line} right")
    run_command(f"{line} wrong.py --rtol 0.02")
    del sys.modules["wrong"]
    output = run_command(f"{line} wrong.py", 1)
    assert output.count("FAILED") == 1
    assert 'layer "gain" (Gain): the gradient of bottom 0 "x" at [' in output


def test_weights_flag_loads_file(run_command):
    net = jcaffe.Net.from_prototxt("net")
    net.save("good", {"bias": {"bias": np.ones(3)}}, {})
    net.save("diverged", {"bias": {"bias": np.full(3, np.nan)}}, {})
    run_command("check --model net --weights good")
    assert "not finite" in run_command("check --model net --weights diverged", 1)


def test_data_flag_uses_data_layer_batch(run_command):
    run_command("check --model dummy")
    assert "not finite" in run_command("check --model dummy --data", 1)


def test_shape_flag_replaces_missing_data_source(run_command):
    assert "Layers checked: 1 of 1" in run_command("check --model no_data --shape x=2,3")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model absent", "absent"),
        ("--model .", "."),
        ("--model empty", "empty"),
        ("--model typo", "layr"),
        ("--model no_data", "--shape"),
        ("--model net --shape y=2,3", '"y", which is not an input'),
        ("--model net --stage gain --level 1", 'net:4: layer "gain" (Gain): unknown layer type'),
        ("--model net --engine Bias=fast", 'Bias has no engine "fast"'),
        ("--model net --weights net", "net"),
        ("--model net --import absent", "No module named 'absent'"),
        ("--model net --import absent.py", "no such file"),
        ("--model net --import json.py", 'another module is named "json"'),
        ("--model net --inputs empty", "empty: this is not a valid .npz file"),
        ("--model net --inputs one.npy", "one.npy: this is not a valid .npz file"),
        ("--model net --inputs other.npz", 'no blob "y2"'),
        ("--model net --inputs wide.npz", 'layer "bias" (Bias)'),
    ],
)
def test_invalid_file_prints_one_line_with_status_1(run_command, flags, message):
    (line,) = run_command(f"check {flags}", 1).splitlines()
    assert line.startswith("jcaffe check: error: ")
    assert message in line


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "COMMAND"),
        ("chek", "invalid choice"),
        ("check", "--model"),
        ("check --mod net", "--model"),
        ("check --model net --seed -1", "non-negative integer"),
        ("check --model net --shape 2,3", "data=1,3,224,224"),
        ("check --model net --engine fast", "PriorBox=faceboxes"),
        ("check --model net --phase deploy", "invalid choice"),
    ],
)
def test_invalid_flag_prints_usage_with_status_2(run_command, line, message):
    output = run_command(line, 2)
    assert output.startswith("usage: jcaffe")
    assert message in output.splitlines()[-1]


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_accepts_import_flag(run_command, name):
    assert "--import MODULE" in run_command(f"{name} --help")


def test_subprocess_error_has_no_traceback(workdir):
    line = [sys.executable, "-m", "jcaffe", "train", "-solver", "absent.prototxt"]
    process = subprocess.run(line, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("jcaffe train: error: ")
    assert process.stderr.count("\n") == 1
