"""Commands protect their inputs, escape log records, handle signals and report a port in use."""

import contextlib
import os
import re
import signal
import socket
import time
from pathlib import Path

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jcaffe import compile_cache, formats
from jcaffe.cli import main
from jcaffe.cli.signal_handlers import raise_on_termination
from jcaffe.errors import escape_name, unescape_name
from jcaffe.solvers import read_log
from tests.support import datasets
from tests.support.training import SGD_SETTINGS, format_hdf5_layer, format_loss_head, write_problem


@pytest.fixture
def run_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compile_cache, "enable", lambda: None)  # It would outlive the test.
    write_problem(tmp_path, SGD_SETTINGS + "max_iter: 2")

    def run_command(line, status=1):
        assert main(line.split()) == status
        return capsys.readouterr().err

    return run_command


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("plot list.txt out.png", "list.txt"),
        ("draw net.prototxt out.png", "net.prototxt"),
        ("draw net.prototxt out.png", "data.h5"),
        ("upgrade net.prototxt out.png", "net.prototxt"),
        ("export -model net.prototxt -weights weights -output out.png", "weights"),
        ("export -model net.prototxt -weights weights -output out.png", "data.h5"),
    ],
)
def test_output_that_links_to_an_input_is_rejected(run_command, link, line, source):
    formats.write_weights("weights", [formats.StoredLayer("scores", [])])
    link(source, "out.png")
    content = Path(source).read_bytes()
    assert re.search(f"would overwrite the input .*{source}", run_command(line))
    assert Path(source).read_bytes() == content


def test_listed_image_is_an_input(run_command):
    source = datasets.write_image_list(datasets.generate_images(2, (1, 2, 2)), pattern="{}.png")
    Path("net.prototxt").write_text(datasets.format_data_layer("ImageData", f'source: "{source}"'))
    assert "would overwrite the input" in run_command("draw net.prototxt 1.png")


FORGED = (
    r"\033[2J\nI0101 00:00:00.000000 1 jcaffe] Solving\r] Iteration 7, loss = 99 "
    r"Iteration 8, Testing net (#3) Test loss: 5 Test net output #0: x = 1 lr = 4"
)


def test_names_cannot_forge_log_records(run_command):
    layers = f"""name: "{FORGED}" {format_hdf5_layer()} {format_loss_head("data")}
        layer {{ name: "{FORGED}" type: "Reduction" bottom: "scores" top: "{FORGED}"
                 relu_param {{}} }}"""
    Path("net.prototxt").write_text(layers)
    Path("solver.prototxt").write_text(
        f'net: "net.prototxt" {SGD_SETTINGS} max_iter: 2 display: 1 debug_info: true'
    )
    log = run_command("train -solver solver.prototxt", 0)
    assert "warning: " in log
    log += run_command("summary net.prototxt -shape absent=1")
    assert all(char.isprintable() for char in log.replace("\n", ""))
    # Caffe's parse_log.py searches each line for these patterns.
    assert set(re.findall(r"Iteration (\d+)", log)) == {"0", "1", "2"}
    assert set(re.findall(r"lr = (\S+)", log)) == {"0.1"}
    Path("log").write_text(log)
    history = read_log("log")
    assert [record.iter for record in history.train] == [0, 1, 2] and not history.tests
    assert set(history.train[0].outputs) == {"loss", FORGED.encode().decode("unicode_escape")}


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.characters() | st.sampled_from(["\\", "x20", "n", " = 1", "Iteration 1"])))
def test_escaped_name_is_printable_and_reversible(parts):
    escaped = escape_name(name := "".join(parts))
    assert escaped.isprintable() and not re.search(r"=|Iteration \d", escaped)
    assert unescape_name(escaped) == name


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.skipif(os.name != "posix", reason="needs SO_REUSEPORT")
def test_coordinator_port_in_use_is_an_error(run_command, monkeypatch, host):
    monkeypatch.delattr(jax.distributed, "initialize")  # It would crash the test process.
    # Another coordinator sets SO_REUSEPORT, with which gRPC would share the port.
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as server:
        flags = f"-coordinator {host}:{server.getsockname()[1]} -num_processes 2 -process_id 0"
        assert "already in use" in run_command(f"train -solver solver.prototxt {flags}")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_suppressed_exit_is_raised_again_without_interrupting_cleanup(number):
    events = []
    with pytest.raises((SystemExit, KeyboardInterrupt)), raise_on_termination():
        with contextlib.suppress(BaseException):
            signal.raise_signal(number)
        try:
            for _ in range(3000):
                time.sleep(0.01)
            events.append("completed")
        finally:
            signal.raise_signal(number)
            events.append("cleaned up")
    assert events == ["cleaned up"]
