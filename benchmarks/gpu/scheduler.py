"""Runs worker processes in parallel, and suspends all the others while one is being timed.

A worker prints `READY` when it has compiled, waits for a line on its standard input, and then
prints one line of JSON. It may repeat that.
"""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading

READY = "ready"


class Scheduler:
    """Admits workers while their memory estimates sum to at most ``memory_bytes``."""

    def __init__(self, memory_bytes):
        self._capacity = self._free = memory_bytes
        self._memory_released = threading.Condition()
        self._timing_lock = threading.Lock()
        self._processes = set()
        self._is_closed = False

    def run_worker(self, command, memory_bytes, **options):
        """Yield each row that the worker prints. Raise if it fails."""
        with self._reserve_memory(memory_bytes), tempfile.TemporaryFile("w+") as log:
            with self._timing_lock:
                if self._is_closed:
                    return
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    process_group=0,  # Signals then reach PyTorch's compiler processes too.
                    **options,
                )
                self._processes.add(process)
            with process:
                for line in process.stdout:
                    if line.strip() == READY and (row := self._time_exclusively(process)):
                        yield json.loads(row)
            self._processes.discard(process)
            if process.returncode:
                log.seek(0)
                raise RuntimeError(log.read()[-3000:])

    def close(self):
        """Kill the running workers, and start no more."""
        self._is_closed = True
        _send_signal(set(self._processes), signal.SIGKILL)

    @contextlib.contextmanager
    def _reserve_memory(self, size):
        size = min(size, self._capacity)
        with self._memory_released:
            self._memory_released.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._memory_released:
                self._free += size
                self._memory_released.notify_all()

    def _time_exclusively(self, process):
        with self._timing_lock:
            others = self._processes - {process}
            _send_signal(others, signal.SIGSTOP)
            try:
                print(file=process.stdin, flush=True)
                return process.stdout.readline()
            finally:
                _send_signal(others, signal.SIGCONT)


def _send_signal(processes, number):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
