"""The disk cache deletes corrupt entries and enforces its size limits."""

import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

import pytest

from jcaffe import compile_cache
from tests.conftest import ROOT

SCRIPT = """
import jax, numpy as np
from jcaffe import compile_cache
{settings}
compile_cache.enable()
hits = []
jax.monitoring.register_event_listener(lambda event: hits.append(event.endswith("cache_hits")))
for size in range(1, {program_count} + 1):
    assert jax.jit(lambda x: x + 1)(np.zeros(size)).sum() == size
print(sum(hits))
"""


def run_programs(environment, program_count=2, settings=""):
    """Return the cache hit count of a subprocess that treats warnings as errors."""
    code = SCRIPT.format(program_count=program_count, settings=settings)
    inherited = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, "-W", "error::UserWarning", "-c", code]
    return int(subprocess.check_output(command, cwd=ROOT, env=inherited | environment, timeout=300))


def write_entry(directory, index, content, age_seconds=0):
    path = Path(directory, f"jit_f-{index:064x}-cache")
    path.write_bytes(content)
    os.utime(path, (time.time() - age_seconds,) * 2)
    return path


def test_truncated_entry_is_replaced_and_others_are_reused(tmp_path):
    environment = {"XDG_CACHE_HOME": str(tmp_path)}
    assert run_programs(environment) == 0
    entries = list(tmp_path.glob("jcaffe/compiled/jit__lambda*-cache"))
    os.truncate(entries[0], 100)
    hit_count = run_programs(environment)
    assert hit_count == len(list(tmp_path.glob("jcaffe/compiled/*-cache"))) - 1
    assert entries[0].stat().st_size > 100


def test_only_corrupt_entries_are_deleted(tmp_path):
    valid = zlib.compress(bytes(range(256)) * 9)
    corrupt = [b"", valid[:1], valid[:-1], bytes(len(valid)), valid[:50] + bytes(9) + valid[59:]]
    for index, content in enumerate(corrupt):
        write_entry(tmp_path, index, content)
    expected = {write_entry(tmp_path, 99, valid), tmp_path / "users-own-cache"}
    (tmp_path / "users-own-cache").write_text("not an entry")
    compile_cache._delete_corrupt_entries(tmp_path)
    assert set(tmp_path.glob("*-cache")) == expected


@pytest.mark.parametrize("limit, value", [("MAX_BYTES", 400), ("MAX_ENTRY_COUNT", 4)])
def test_eviction_keeps_the_most_recently_used_entries(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(compile_cache, limit, value)
    paths = [write_entry(tmp_path, index, bytes(100), 1000 * index) for index in range(8)]
    os.utime(paths[7], (time.time(), paths[7].stat().st_mtime))
    compile_cache._evict_entries(tmp_path)
    assert set(tmp_path.iterdir()) == {paths[0], paths[1], paths[7]}


def test_entry_limit_is_enforced_within_one_process(tmp_path):
    settings = "compile_cache.MAX_ENTRY_COUNT, compile_cache.WRITES_PER_EVICTION = 4, 1"
    run_programs({"XDG_CACHE_HOME": str(tmp_path)}, 6, settings)
    assert len(list(tmp_path.glob("jcaffe/compiled/*-cache"))) == 4


def test_unwritable_cache_directory_does_not_warn(tmp_path):
    (tmp_path / "file").touch()
    assert run_programs({"XDG_CACHE_HOME": str(tmp_path / "file")}, 1) == 0


def test_directory_that_others_can_write_is_emptied_and_made_private(tmp_path):
    write_entry(tmp_path, 0, zlib.compress(b"valid"))
    tmp_path.chmod(0o777)
    assert compile_cache._make_private(tmp_path)
    assert not list(tmp_path.iterdir()) and tmp_path.stat().st_mode & 0o777 == 0o700
