import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import jcaffe
from jcaffe.data import prefetch


def generate_integers(read_items, finished):
    try:
        for number in itertools.count():
            read_items.append(number)
            yield number
    finally:
        finished.set()


def test_read_ahead_is_limited_to_depth():
    read_items = []
    with prefetch(generate_integers(read_items, threading.Event()), depth=2) as numbers:
        assert next(numbers) == 0
        deadline = time.monotonic() + 30
        while len(read_items) < 3 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.05)
        assert read_items == [0, 1, 2]


def test_exception_is_raised_after_preceding_items():
    numbers = prefetch(1 // n for n in (1, 1, 0, 1))
    assert [next(numbers), next(numbers)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(numbers)
    assert list(numbers) == []


@pytest.mark.parametrize("method", ["close", "delete"])
def test_thread_exits_and_releases_source(method):
    finished, before = threading.Event(), set(threading.enumerate())
    numbers = prefetch(generate_integers([], finished))
    (thread,) = set(threading.enumerate()) - before
    next(numbers)
    if method == "close":
        numbers.close()
        assert list(numbers) == []
    else:
        del numbers
    thread.join(30)
    assert finished.is_set() and not thread.is_alive()


def test_blocked_source_does_not_block_sigint_or_exit():
    code = """
import time
from jcaffe.data import prefetching
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
prefetching.JOIN_TIMEOUT_SECONDS = 0.1
blocked = prefetching.prefetch(map(time.sleep, [1000]))
try:
    print(flush=True)
    next(blocked)
except KeyboardInterrupt:
    raise SystemExit(7)
"""
    with subprocess.Popen(
        [sys.executable, "-c", code],
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(Path(jcaffe.__file__).parent.parent)},
    ) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert child.wait(60) == 7
