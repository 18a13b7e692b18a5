"""`Solver.solve` in a real Jupyter kernel."""

import re

import pytest

from tests.support.training import ROOT

manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")

CELL = """
import jcaffe
solver = jcaffe.Solver.from_prototxt("solver.prototxt")
run = solver.solve()
print("iteration", int(run.iter), flush=True)
"""


def test_notebook_shows_progress_bar_and_interrupt_returns_run(make_solver, monkeypatch):
    solver = make_solver("max_iter: 2000000000")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    printed, interrupted = [], []

    def handle_message(message):
        content = message["content"]
        if message["msg_type"] == "stream":
            printed.append((content["name"], content["text"]))
        elif not interrupted and re.search("<progress .*, rate 0.1", str(content)):
            interrupted.append(True)
            kernel.interrupt_kernel()

    kernel, client = manager.start_new_kernel(startup_timeout=120)
    try:
        reply = client.execute_interactive(CELL, output_hook=handle_message, timeout=120)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    assert {name for name, _ in printed} == {"stdout"}
    last = int("".join(text for _, text in printed).split()[-1])
    assert solver.restore(f"snap_iter_{last}.solverstate").iter == last > 0
