"""Times one side on one job, and prints the measurements as JSON."""

import importlib
import json
import re
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.sides import load_batches


def read_peak_megabytes():
    # `getrusage` would include the peak of the parent process.
    status = Path("/proc/self/status")
    if not status.exists():
        return None
    return int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) / 1024


def main(module, variant, job, directory, seconds):
    directory = Path(directory)
    batches = load_batches(directory, job)

    call = importlib.import_module(f"benchmarks.sides.{module}").create_call(
        directory, job, variant
    )
    start = time.perf_counter()
    result = np.array(call(batches[0]), np.float32)
    first_call_seconds = time.perf_counter() - start
    np.save(directory / "result.npy", result)

    def time_calls(duration, min_call_count):
        times, deadline = [], time.perf_counter() + duration
        while len(times) < min_call_count or time.perf_counter() < deadline:
            start = time.perf_counter()
            call(batches[len(times) % len(batches)])
            times.append(time.perf_counter() - start)
        return times

    time_calls(float(seconds) / 4, 1)
    times = time_calls(float(seconds), 3)
    step_seconds = statistics.median(times) / getattr(call, "steps", 1)
    print(
        json.dumps(
            {
                "ms": 1e3 * step_seconds,
                "first_s": first_call_seconds,
                "peak_mb": read_peak_megabytes(),
            }
        )
    )


main(*sys.argv[1:])
