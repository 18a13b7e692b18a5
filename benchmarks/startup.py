"""Times whole scripts up to their first result, with an empty and a warm compile cache.

    python -m benchmarks.startup [--nets mobilenet resnet50] [--jobs pycaffe dnn train]

The scripts load a net and its weights, and then run one image or one training step. Real Caffe runs
the same pycaffe scripts if it is installed. ``--checkout`` times another version of jcaffe.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jcaffe
from benchmarks.loading import CAFFE_PYTHON
from benchmarks.workload import write_workload

ROOT = Path(__file__).parent.parent
DEFAULT_NETS = ["squeezenet", "mobilenet", "googlenet", "resnet50"]

# Each script prints the seconds of its first pass or step, and its result.
SCRIPT = """
import time
import numpy as np
{load}
inputs = np.load("{inputs}.npz")
start = time.perf_counter()
{run}
print(time.perf_counter() - start, float(np.max(result)))
"""
FEED = "for name in inputs: net.blobs[name].data[...] = inputs[name]\n"
JOBS = {
    "pycaffe": SCRIPT.format(
        load="import {caffe} as caffe\n"
        "net = caffe.Net('single.prototxt', caffe.TEST, weights='weights.caffemodel')",
        inputs="single",
        run=FEED + "result = net.forward()[net.outputs[0]]",
    ),
    "dnn": SCRIPT.format(
        load="from jcaffe import dnn\n"
        "net = dnn.readNetFromCaffe('single.prototxt', 'weights.caffemodel')",
        inputs="single",
        run="for name in inputs: net.setInput(inputs[name], name)\nresult = net.forward()",
    ),
    "train": SCRIPT.format(
        load="import {caffe} as caffe\nsolver = caffe.SGDSolver('solver.prototxt')\n"
        "net = solver.net\nnet.copy_from('weights.caffemodel')",
        inputs="train",
        run=FEED + "solver.step(1)\nresult = net.blobs['loss'].data",
    ),
}


def time_script(python, script, directory, **variables):
    """Return the seconds of a new process, the seconds of its first call, and its result."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("JAX_COMPILATION_")}
    environment |= {"GLOG_minloglevel": "2", "PYTHONPATH": "", **variables}
    start = time.perf_counter()
    output = subprocess.check_output([python, "-c", script], cwd=directory, env=environment)
    return time.perf_counter() - start, *map(float, output.split())


def measure_job(job, directory, checkout, repeats, tolerance):
    """Return `time_script`'s results for Caffe (or None), an empty cache and a warm cache."""
    caffe = None
    if CAFFE_PYTHON.exists():
        script = JOBS["pycaffe" if job == "dnn" else job].format(caffe="caffe")
        caffe = min(time_script(CAFFE_PYTHON, script, directory) for _ in range(repeats))
    script = JOBS[job].format(caffe="jcaffe.pycaffe")
    with tempfile.TemporaryDirectory() as cache:
        variables = {"XDG_CACHE_HOME": cache, "PYTHONPATH": str(checkout)}
        empty, *warm = (
            time_script(sys.executable, script, directory, **variables) for _ in range(1 + repeats)
        )
    for _, _, result in (empty, *warm):
        expected = (caffe or empty)[2]
        if not abs(result - expected) <= tolerance * abs(expected):
            raise SystemExit(f"{job}: the result is {result}, but {expected} is expected")
    return caffe, empty, min(warm)


def format_row(name, job, caffe, empty, warm):
    cells = [f"{caffe[0]:.2f}" if caffe else "-"]
    for seconds, _, _ in (empty, warm):
        cells.append(f"{seconds:.2f}" + (f" ({seconds / caffe[0]:.1f}x)" if caffe else ""))
    return "| " + " | ".join([name, job, *cells, f"{empty[1]:.2f}", f"{warm[1]:.2f}"]) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nets", nargs="+", default=DEFAULT_NETS, help="names in prototxt/")
    parser.add_argument("--jobs", nargs="+", default=list(JOBS), choices=JOBS)
    parser.add_argument("--repeats", type=int, default=2, help="processes for Caffe and when warm")
    parser.add_argument("--checkout", type=Path, default=ROOT, help="the jcaffe to time")
    args = parser.parse_args()
    print("| Net | Script | Caffe, s | Empty cache, s | Warm cache, s | First call, empty | Warm |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in args.nets:
        with tempfile.TemporaryDirectory() as directory:
            net = jcaffe.Net.from_prototxt(ROOT / f"benchmarks/prototxt/{name}.prototxt")
            write_workload(net, Path(directory))
            has_dropout = any(node.layer.type == "Dropout" for node in net.plan.nodes)
            for job in args.jobs:
                # Each side draws its own Dropout masks, so the training losses are not comparable.
                tolerance = math.inf if job == "train" and has_dropout else 1e-3
                checkout = args.checkout.absolute()
                results = measure_job(job, directory, checkout, args.repeats, tolerance)
                print(format_row(name, job, *results), flush=True)


if __name__ == "__main__":
    main()
