"""Times jcaffe beside eager and compiled PyTorch on a GPU, with the inputs already there.

    python -m benchmarks.gpu [NET[:BATCH] ...] [--precisions float32,tf32,bfloat16] [--json FILE]

NET is as for `benchmarks.compare`. Workers compile in parallel, and all the others are suspended
while one is timed. Training and a batch's forward pass are queued without waiting; one image waits
for each result. Every result is checked against the first side's at the first precision.
"""

import argparse
import concurrent.futures
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from benchmarks import compare, workload
from benchmarks.gpu.scheduler import Scheduler
from jcaffe._utils.tables import Table

# Slowest to compile first, so that no long compilation starts last.
DEFAULT_NETS = (
    "googlenet:128 resnet50:64 mobilenet:128 squeezenet:128 vgg16:64 caffenet:256 "
    "cifar_quick:256 lenet:256"
)
FRAMEWORKS = {"jcaffe": "core", "torch": "pytorch"}
SIDES = ("jcaffe", "eager", "compiled")
# The largest error allowed, as a fraction of the largest value in the reference.
TOLERANCES = {"float32": 1e-3, "tf32": 5e-2, "bfloat16": 0.5}


def get_device_memory():
    """The bytes of the first GPU."""
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query).split()[0]) * 2**20


def estimate_memory(net, batch_size, precision):
    """Bytes for a worker: its context, blobs, weights, gradients and momentum."""
    tops = (node.tops[0] for node in net.plan.nodes if node.spec.top != node.spec.bottom)
    blob_count = sum(math.prod(net.shapes[top]) for top in tops)
    if batch_size:
        blob_count *= batch_size / next(iter(net.inputs.values()))[0]
    weight_count = sum(math.prod(ref.shape) for ref in net.plan.parameter_refs)
    return 2**30 + blob_count * (3 if precision == "bfloat16" else 6) + weight_count * 16


def run_benchmark(args, root):
    """A row for each net, precision, job and side; and a message for each failure."""
    scheduler = Scheduler(0.8 * (args.memory * 2**30 if args.memory else get_device_memory()))
    env = os.environ | {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TORCHINDUCTOR_CACHE_DIR": str(root / "inductor"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    nets = list(compare.load_nets(args.nets))
    rows, failures = [], []

    def write_workload(index):
        (root / str(index)).mkdir()
        workload.write_workload(nets[index][1], root / str(index), nets[index][2])

    def run_worker(index, precision, framework):
        name, net, batch_size = nets[index]
        written[index].result()
        command = [sys.executable, "-m", "benchmarks.gpu.worker", FRAMEWORKS[framework]]
        command += [root / str(index), precision, args.jobs, args.seconds, args.profile]
        memory = estimate_memory(net, batch_size, precision)
        try:
            for row in scheduler.run_worker(command, memory, cwd=compare.ROOT, env=env):
                rows.append({"net": name, "index": index, "precision": precision, **row})
                print(name, precision, row["job"], row["side"], f"{row['ms']:.4g} ms", flush=True)
        except RuntimeError as error:
            failures.append(f"{framework} failed on {name} at {precision}:\n{error}")

    tasks = itertools.product(range(len(nets)), args.precisions, args.frameworks)
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        written = [pool.submit(write_workload, index) for index in range(len(nets))]
        futures = [pool.submit(run_worker, *task) for task in tasks]
        try:
            for future in concurrent.futures.as_completed(futures, args.timeout):
                future.result()
        except TimeoutError:
            failures.append(f"stopped at the timeout of {args.timeout} s")
        finally:
            scheduler.close()
    rows.sort(key=lambda row: (row["index"], list(TOLERANCES).index(row["precision"]), row["side"]))
    return rows, failures + check_results(rows, root, nets)


def check_results(rows, root, nets):
    """Add each row's ``error``, and list those above the tolerance."""
    references, failures = {}, []
    for row in rows:
        result = np.load(root / "{index}/{job}-{precision}-{side}.npy".format(**row)).ravel()
        reference = references.setdefault((row["index"], row["job"]), result)
        row["error"] = float(np.abs(result - reference).max() / np.abs(reference).max())
        is_random = any(node.layer.type == "Dropout" for node in nets[row["index"]][1].plan.nodes)
        tolerance = (
            math.inf if is_random and row["job"] == "train" else TOLERANCES[row["precision"]]
        )
        if not row["error"] <= tolerance:
            failures.append("{side} is off by {error:.1e}: {net}, {job}, {precision}".format(**row))
    return failures


def format_table(rows, job):
    """Milliseconds and speed-ups for one job, with geometric means for each precision."""
    times = {(r["precision"], r["net"], r["side"]): r["ms"] for r in rows if r["job"] == job}
    lines = []
    for precision in dict.fromkeys(key[0] for key in times):
        ratios = []
        for net in dict.fromkeys(key[1] for key in times if key[0] == precision):
            own, *peers = (times.get((precision, net, side), math.nan) for side in SIDES)
            ratios.append([peer / own for peer in peers])
            cells = [f"{ms:.4g}" for ms in (own, *peers)] + [f"{r:.2f}x" for r in ratios[-1]]
            lines.append([net, precision, *cells])
        means = [f"{statistics.geometric_mean(c):.2f}x" for c in zip(*ratios, strict=True)]
        lines.append(["geometric mean", precision, "", "", "", *means])
    header = [f"{job}, ms", "precision", *SIDES, "vs eager", "vs compiled"]
    return Table(header, lines, numeric=range(2, len(header))).to_text()


def parse_arguments(argv=None):
    def split_names(text):
        return text.split(",")

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nets", nargs="*", default=DEFAULT_NETS.split(), metavar="NET")
    parser.add_argument("--jobs", default=",".join(compare.JOBS))
    parser.add_argument("--precisions", type=split_names, default=list(TOLERANCES))
    parser.add_argument("--frameworks", type=split_names, default=list(FRAMEWORKS))
    parser.add_argument("--seconds", default="0.24", help="how long to time each figure")
    parser.add_argument("--profile", default="", metavar="JOBS", help="add kernel times to --json")
    parser.add_argument("--memory", type=float, help="GiB to share; by default the first GPU's")
    parser.add_argument("--timeout", type=float, help="seconds after which to report what is done")
    parser.add_argument("--json", type=Path, help="also write every figure to this file")
    return parser.parse_args(argv)


def main():
    args = parse_arguments()
    jax.config.update("jax_platforms", "cpu")  # This process only writes the workloads.
    with tempfile.TemporaryDirectory() as root:
        rows, failures = run_benchmark(args, Path(root))
    if args.json:
        args.json.write_text(json.dumps(rows))
    print("\n\n".join(format_table(rows, job) for job in args.jobs.split(",")))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
