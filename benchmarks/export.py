"""Times the export of a net, and its model in ONNX Runtime against PyTorch's export of that net.

    python -m benchmarks.export [--net resnet50] [--seconds 20] [--peer-python PYTHON]

The export time covers the whole command in a new process, with its check and an empty compile
cache. Calls of the two models are then interleaved in one process, so both run under the same load.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import jcaffe
from benchmarks import workload

ROOT = Path(__file__).parent.parent
PYTORCH_EXPORT_SCRIPT = """
import pathlib, sys
from benchmarks.sides.onnx_runtime import export_model
for job in sys.argv[2:]:
    export_model(pathlib.Path(sys.argv[1]), job)
"""
JOBS = ("single", "forward")


def time_export(directory):
    files = {"model": "forward.prototxt", "weights": "weights.caffemodel", "output": "jcaffe.onnx"}
    command = [sys.executable, "-m", "jcaffe", "export"]
    command += [f"--{flag}={directory / name}" for flag, name in files.items()]
    start = time.perf_counter()
    subprocess.run(
        command, cwd=ROOT, env=os.environ | {"XDG_CACHE_HOME": str(directory)}, check=True
    )
    return time.perf_counter() - start


def create_non_spinning_session(path):
    """Create a session whose idle threads do not spin on the cores that another side needs."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def time_models(paths, batch, seconds):
    """Return each model's median time in milliseconds."""
    sessions = [create_non_spinning_session(path) for path in paths]
    actual, expected = (session.run(None, batch)[0] for session in sessions)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3 * np.abs(expected).max())
    rounds, deadline = [], time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        timestamps = [time.perf_counter()]
        for session in sessions:
            session.run(None, batch)
            timestamps.append(time.perf_counter())
        rounds.append(np.diff(timestamps))
    return 1e3 * np.median(rounds, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--net", default="resnet50", help="a name in benchmarks/prototxt")
    parser.add_argument("--seconds", type=float, default=20, help="duration per batch size")
    parser.add_argument("--peer-python", default=sys.executable, help="interpreter with PyTorch")
    args = parser.parse_args()
    net = jcaffe.Net.from_prototxt(ROOT / f"benchmarks/prototxt/{args.net}.prototxt")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        workload.write_workload(net, directory)
        print(f"{args.net}: exported and checked in {time_export(directory):.1f} s", flush=True)
        command = [args.peer_python, "-W", "ignore", "-c", PYTORCH_EXPORT_SCRIPT, directory, *JOBS]
        subprocess.run(command, cwd=ROOT, check=True)
        for job in JOBS:
            with np.load(directory / f"{job}.npz") as arrays:
                batch = dict(arrays)
            jcaffe_ms, pytorch_ms = time_models(
                [directory / "jcaffe.onnx", directory / f"{job}.onnx"], batch, args.seconds
            )
            print(
                f"batch {len(next(iter(batch.values())))}: {jcaffe_ms:.1f} ms; PyTorch's export "
                f"{pytorch_ms:.1f} ms: {jcaffe_ms / pytorch_ms:.2f}x"
            )


if __name__ == "__main__":
    main()
