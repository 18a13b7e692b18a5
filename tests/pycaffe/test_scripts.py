"""Typical pycaffe scripts, run unchanged under Caffe and under ``jcaffe run``."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.compare import assert_close

SCRIPTS = Path(__file__).parent / "scripts"


def run_script(name, directory, **variables):
    variables |= {"PYTHONPATH": str(SCRIPTS.parents[2]), "GLOG_minloglevel": "2"}
    process = subprocess.run(
        [sys.executable, "-m", "jcaffe", "run", f"{name}.py", "out.npz"],
        cwd=directory,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.parametrize(
    "name", ["classification", "surgery", "dream", "solver_loop", "python_loss"]
)
def test_script_output_matches_caffe(name, caffe, tmp_path):
    caffe_directory, jcaffe_directory = (
        shutil.copytree(SCRIPTS, tmp_path / name) for name in ("caffe_run", "jcaffe_run")
    )
    expected = caffe.run_tool("python", f"{name}.py", "out.npz", cwd=caffe_directory, log=False)
    process = run_script(name, jcaffe_directory)
    assert process.stdout == expected.stdout
    assert "Iteration" not in process.stderr
    assert_close(
        dict(np.load(jcaffe_directory / "out.npz")), dict(np.load(caffe_directory / "out.npz"))
    )


def test_second_training_run_reuses_compile_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    directory, cache, cached = (
        shutil.copytree(SCRIPTS, tmp_path / "scripts"),
        tmp_path / "cache",
        [],
    )
    for seed in "12":  # Programs must not depend on set iteration order.
        run_script("python_loss", directory, XDG_CACHE_HOME=str(cache), PYTHONHASHSEED=seed)
        cached.append(set(cache.rglob("*-cache")))
    assert cached[0] and cached[0] == cached[1]
