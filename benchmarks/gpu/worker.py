"""Times one framework on one net at one precision, under a `Scheduler`.

A framework's module has ``prepare_sides(directory, job, precision, batches)``, which yields
``(side, result, run)``. ``run(count)`` makes that many calls and waits for the last, and
``result`` is that of the first call. ``list_kernels(run)`` profiles it.
"""

import collections
import importlib
import json
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.gpu.scheduler import READY
from benchmarks.sides import load_batches

REPEAT_COUNT = 3


def measure_seconds(run, count):
    start = time.perf_counter()
    run(count)
    return (time.perf_counter() - start) / count


def measure_milliseconds(run, seconds):
    """The median time of a call, over `REPEAT_COUNT` runs that take ``seconds`` together."""
    run(1)  # Waits for the kernels that the suspended workers had queued.
    count = math.ceil(seconds / REPEAT_COUNT / measure_seconds(run, 2))
    if count > 16:  # Two short calls are mostly fixed cost.
        count = math.ceil(seconds / REPEAT_COUNT / measure_seconds(run, 16))
    count = max(count, 2)
    return 1e3 * statistics.median(measure_seconds(run, count) for _ in range(REPEAT_COUNT))


def summarize_kernels(events):
    """``[name, launches, microseconds]`` for each kernel in ``events``, slowest first."""
    durations = collections.defaultdict(list)
    for name, microseconds in events:
        durations[name].append(microseconds)
    rows = [[name, len(each), round(sum(each), 1)] for name, each in durations.items()]
    return sorted(rows, key=lambda row: -row[2])


def main(framework, directory, precision, jobs, seconds, profile):
    module, directory = importlib.import_module(f"benchmarks.gpu.{framework}"), Path(directory)
    for job in jobs.split(","):
        start = time.perf_counter()
        batches = load_batches(directory, job)
        for side, result, run in module.prepare_sides(directory, job, precision, batches):
            np.save(directory / f"{job}-{precision}-{side}.npy", result)
            run(3)  # PyTorch records its CUDA graphs in the second call.
            row = {"job": job, "side": side, "setup_s": round(time.perf_counter() - start, 1)}
            print(READY, flush=True)
            sys.stdin.readline()
            row["ms"] = measure_milliseconds(run, float(seconds))
            if job in profile.split(","):
                row["kernels"] = summarize_kernels(module.list_kernels(run))
            print(json.dumps(row), flush=True)
            start = time.perf_counter()


if __name__ == "__main__":
    main(*sys.argv[1:])
