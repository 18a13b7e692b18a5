"""Compares random operation sequences with Caffe, to detect stale copies of blobs.

JCAFFE_SESSIONS sets the number of sequences.
"""

import importlib
import os
from pathlib import Path

import numpy as np

from jcaffe import shim

SCRIPTS = Path(__file__).parent / "scripts"
SEEDS = range(int(os.environ.get("JCAFFE_SESSIONS", 2)))
ACTION_COUNT = 70


def test_random_sessions_match_caffe(caffe, tmp_path, monkeypatch, forced_buffer_reuse):
    (tmp_path / "real").mkdir()
    expected = caffe.run_python(
        """
        sys.dont_write_bytecode = True
        sys.path.insert(0, given[0])
        import random_session
        result = [random_session.run_session(seed, given[2]) for seed in given[1]]
        """,
        (str(SCRIPTS), SEEDS, ACTION_COUNT),
        cwd=tmp_path / "real",
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SCRIPTS)
    with shim.alias_caffe():
        run_session = importlib.import_module("random_session").run_session
    for seed, expected_arrays in zip(SEEDS, expected, strict=True):
        actual_arrays = run_session(seed, ACTION_COUNT)
        assert [label for label, _ in actual_arrays] == [label for label, _ in expected_arrays]
        for index, ((label, a), (_, b)) in enumerate(
            zip(actual_arrays, expected_arrays, strict=True)
        ):
            context = f"seed {seed}, observation {index}: {label}"
            assert (a.shape, a.dtype) == (b.shape, b.dtype), context
            tolerance = 1e-4 * np.abs(b).max(initial=0) + 1e-6
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance, err_msg=context)
