"""Times `jcaffe train` from an LMDB against the bare step, on JAX's default device.

    python -m benchmarks.training [lenet:64 caffenet:256 resnet50:64] [--compute_dtype bfloat16]

The bare step is dispatched in a loop on one float32 batch that is on the device already. Every
process compiles at the same time, and is then suspended until it is timed alone. Unknown flags are
passed to `jcaffe train`.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.feeding import JCAFFE, ROOT, SOLVER
from jcaffe._utils.tables import Table

PHOTO_TRANSFORM = "mirror: true mean_value: [104, 117, 123] scale: 0.017 crop_size: "
# For each net: its source, its transform, and the `display` interval.
NETS = {
    "lenet": ("digits_lmdb", "scale: 0.004", 100),
    "caffenet": ("photos_lmdb", PHOTO_TRANSFORM + "227", 5),
    "resnet50": ("photos_lmdb", PHOTO_TRANSFORM + "224", 5),
}
WARM_UP_SECONDS = 0.5  # Consumes the batches that were prefetched during compilation.


def write_sources(encoded):
    import numpy as np

    from benchmarks.photos import write_lmdb, write_photos

    write_lmdb("photos_lmdb", write_photos()[1], 1024, encoded=encoded)
    digits = np.random.default_rng(0).integers(0, 256, (100, 28, 28, 1), np.uint8)
    write_lmdb("digits_lmdb", digits, 10000)


def write_solver(name, batch_size):
    """Write a net and its solver into a new directory, and return the directory."""
    source, transform, display = NETS[name]
    data_layer = f"""layer {{ name: "data" type: "Data" top: "data" top: "label"
        data_param {{ source: "../{source}" backend: LMDB batch_size: {batch_size} }}
        transform_param {{ {transform} }} }}"""
    lines = (ROOT / f"benchmarks/prototxt/{name}.prototxt").read_text().splitlines()
    directory = Path(tempfile.mkdtemp(dir="."))
    layers = [data_layer, *(line for line in lines if '"Input"' not in line)]
    (directory / "net.prototxt").write_text("\n".join(layers))
    (directory / "solver.prototxt").write_text(SOLVER.format(10**9, display))
    return directory


def run_bare_steps(compute_dtype):
    """Step until killed, and log the displayed iterations as `jcaffe train` does."""
    import jax

    from jcaffe import Solver

    solver = Solver.from_prototxt("solver.prototxt", compute_dtype=compute_dtype)
    with solver.net.batches() as batches:
        run, batch = solver.init(), jax.device_put(next(batches))
    previous_metrics = None
    for iteration in range(solver.settings.max_iter):
        # `Solver.step` would wait for the device, to check the labels.
        run, metrics = solver.stepper.step(run, batch, donate=True)
        if previous_metrics and (iteration - 1) % solver.settings.display == 0:
            loss = float(previous_metrics["loss"])
            print(f"Iteration {iteration - 1} (bare), loss = {loss}", file=sys.stderr, flush=True)
        previous_metrics = metrics


def read_iteration(process):
    """Wait for the next displayed iteration, and return its number."""
    lines = []
    for line in process.stderr:
        if match := re.search(r"Iteration (\d+) \(", line):
            return int(match[1])
        lines.append(line)
    sys.exit(f"{' '.join(process.args)} failed:\n{''.join(lines[-30:])}")


def suspend_after_compilation(process):
    read_iteration(process)
    process.send_signal(signal.SIGSTOP)


def measure_step_seconds(process, seconds):
    def run_for(duration):
        deadline, iteration = time.perf_counter() + duration, read_iteration(process)
        while time.perf_counter() < deadline:
            iteration = read_iteration(process)
        return iteration, time.perf_counter()

    process.send_signal(signal.SIGCONT)
    (first, start), (last, end) = run_for(WARM_UP_SECONDS), run_for(seconds)
    process.kill()
    process.wait()
    return (end - start) / (last - first)


def start_process(stack, command, directory):
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "XDG_CACHE_HOME": str(directory.absolute()),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The processes share the accelerator's memory.
    }
    options = {"cwd": directory, "env": environment, "stderr": subprocess.PIPE, "text": True}
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.kill)
    return process


def parse_net(text):
    name, _, batch_size = text.partition(":")
    if name not in NETS or not batch_size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NET:BATCH, with NET in {list(NETS)}")
    return name, int(batch_size)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    default_nets = [("lenet", 64), ("caffenet", 256), ("resnet50", 64)]
    parser.add_argument(
        "nets", nargs="*", type=parse_net, default=default_nets, metavar="NET:BATCH"
    )
    parser.add_argument("--compute_dtype")
    parser.add_argument("--encoded", action="store_true", help="store the photos as JPEG")
    parser.add_argument("--seconds", type=float, default=1.5, help="per measurement (default: 1.5)")
    parser.add_argument("--bare", action="store_true", help=argparse.SUPPRESS)
    args, train_flags = parser.parse_known_args()
    if args.bare:
        return run_bare_steps(args.compute_dtype)
    dtype_flags = ["--compute_dtype", args.compute_dtype] if args.compute_dtype else []
    commands = (
        [sys.executable, "-m", "benchmarks.training", "--bare", *dtype_flags],
        [*JCAFFE, "train", "--solver", "solver.prototxt", *dtype_flags, *train_flags],
    )
    rows = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        write_sources(args.encoded)
        pool = stack.enter_context(ThreadPoolExecutor(2 * len(args.nets)))
        directories = [write_solver(*net) for net in args.nets]
        pairs = [
            [start_process(stack, command, path) for command in commands] for path in directories
        ]
        list(pool.map(suspend_after_compilation, [process for pair in pairs for process in pair]))
        for (name, batch_size), pair in zip(args.nets, pairs, strict=True):
            bare, train = (measure_step_seconds(process, args.seconds) for process in pair)
            figures = f"{1000 * bare:.4g}", f"{1000 * train:.4g}", f"{train / bare - 1:+.0%}"
            rows.append([f"{name}:{batch_size}", *figures, f"{batch_size / train:,.0f}"])
    header = ["net", "bare step, ms", "jcaffe train, ms", "overhead", "images/s"]
    print(Table(header, rows, numeric=range(1, len(header))).to_text())


if __name__ == "__main__":
    main()
