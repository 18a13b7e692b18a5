"""Times jcaffe, Caffe, PyTorch, Flax and ONNX Runtime on the same nets, weights and inputs.

    python -m benchmarks.compare [NET ...] [--jobs train,forward,single] [--sides jcaffe,torch]

A NET is the suite "classic" (the default), "varied" or "transformers", the name of a net in a
suite, or a deploy prototxt; ``NET:N`` sets the batch size. A side is a framework with one
configuration. Only the transformers run in Flax, and they do not run in Caffe. Each time is the
median over ``--seconds`` of calls, after a warm-up, in a separate process. Every side's output is
checked against that of the first side.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import jcaffe
from benchmarks import varied, workload
from jcaffe._utils.tables import Table

ROOT = Path(__file__).parent.parent
CAFFE_PYTHON = Path(
    os.environ.get("JCAFFE_CAFFE", Path.home() / ".cache/jcaffe/caffe"), "bin/python"
)
CLASSIC_NETS = {
    path.stem: path for path in sorted((ROOT / "benchmarks/prototxt").glob("*.prototxt"))
}
TRANSFORMER_NETS = {
    name: ROOT / "configs" / name / "train_test.prototxt" for name in ("vit", "char_lm")
}
SUITES = {"classic": CLASSIC_NETS, "varied": varied.NETS, "transformers": TRANSFORMER_NETS}
JOBS = TRAIN, *INFERENCE_JOBS = ("train", "forward", "single")

# Name: module, variant, jobs.
SIDES = {
    "jcaffe": ("core", "plain", JOBS),  # `Solver.step` as `solve` runs it, or `Net.predictor`.
    "pure": ("core", "pure", [TRAIN]),  # `Solver.step` without `donate`.
    "loop": ("core", "loop", JOBS),  # A user-written jitted step, or `Net.apply`.
    "scan": ("core", "scan", [TRAIN]),
    "bfloat16": ("core", "bfloat16", JOBS),
    "cached": ("core", "cached", JOBS),  # The second process to use one compile cache.
    "pycaffe": ("pycaffe", "jcaffe.pycaffe", JOBS),
    "dnn": ("core", "dnn", INFERENCE_JOBS),
    "caffe": ("pycaffe", "caffe", JOBS),
    "torch": ("pytorch", "last", JOBS),
    "torch-nchw": ("pytorch", "first", JOBS),
    "torch.compile": ("pytorch", "compile", JOBS),
    "flax": ("flax", "nnx", JOBS),
    "onnxruntime": ("onnx_runtime", "all", INFERENCE_JOBS),
}
BASELINE_SIDES = ("torch", "torch-nchw", "flax", "onnxruntime")


def load_nets(names):
    """Yield ``(name, net, batch size or None)`` for each NET argument."""
    for argument in names:
        name, _, batch_size = argument.partition(":")
        for net_name in SUITES.get(name, [name]):
            if net_name in varied.NETS:
                net = jcaffe.Net.from_layers(varied.NETS[net_name](), name=net_name)
            elif net_name in TRANSFORMER_NETS:
                net = jcaffe.Net.from_prototxt(TRANSFORMER_NETS[net_name], stages="deploy")
            else:
                net = jcaffe.Net.from_prototxt(CLASSIC_NETS.get(net_name, net_name))
            is_builtin = any(net_name in suite for suite in SUITES.values())
            label = net_name if is_builtin else net.name or Path(net_name).absolute().parent.name
            yield (
                f"{label}:{batch_size}" if batch_size else label,
                net,
                int(batch_size) if batch_size else None,
            )


def get_interpreter(side, args):
    module, variant, _ = SIDES[side]
    if variant == "caffe":
        return CAFFE_PYTHON
    return args.peer_python if module in ("pytorch", "onnx_runtime") else sys.executable


def is_installed(side, args):
    packages = {"pytorch": "torch", "flax": "flax", "onnx_runtime": "torch onnx onnxruntime"}.get(
        SIDES[side][0], ""
    )
    script = f"import importlib.util as u; assert all(map(u.find_spec, {packages.split()}))"
    python = get_interpreter(side, args)
    return Path(python).exists() and not subprocess.call(
        [python, "-c", script], stderr=subprocess.DEVNULL
    )


def measure_side(side, job, directory, args):
    module, variant, _ = SIDES[side]
    command = [
        get_interpreter(side, args),
        "-m",
        "benchmarks.sides",
        module,
        variant,
        job,
        directory,
    ]
    env = os.environ | {"GLOG_minloglevel": "2", "XDG_CACHE_HOME": str(directory)}
    for seconds in ("0", args.seconds) if side == "cached" else (args.seconds,):
        process = subprocess.run(
            [*command, seconds], cwd=ROOT, env=env, capture_output=True, text=True
        )
        if process.returncode:
            sys.exit(f"{side} failed on {job}:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1]), np.load(directory / "result.npy")


def run_benchmarks(args):
    sides = [side for side in args.sides if is_installed(side, args)]
    for side in sorted(set(args.sides) - set(sides)):
        print(f"{side} is not installed, and is skipped", file=sys.stderr)
    for name, net, batch_size in load_nets(args.nets):
        is_random = any(node.layer.type == "Dropout" for node in net.plan.nodes)
        is_transformer = name.partition(":")[0] in TRANSFORMER_NETS
        net_sides = [side for side in sides if side != ("caffe" if is_transformer else "flax")]
        with tempfile.TemporaryDirectory() as directory:
            workload.write_workload(net, Path(directory), batch_size)
            for job in args.jobs:
                reference = None
                for side in (side for side in net_sides if job in SIDES[side][2]):
                    measurements, result = measure_side(side, job, Path(directory), args)
                    reference = result if reference is None else reference
                    error = (
                        np.abs(result.ravel() - reference.ravel()).max() / np.abs(reference).max()
                    )
                    tolerance = (
                        np.inf if (job == TRAIN and is_random) or side == "bfloat16" else 1e-3
                    )
                    if not error <= tolerance:
                        sys.exit(
                            f"{side} differs from {net_sides[0]} by {error:.1e} on {name}, {job}"
                        )
                    row = {"net": name, "job": job, "side": side, **measurements}
                    print(json.dumps(row), file=sys.stderr, flush=True)
                    yield row


def get_times_by_side(rows, net, job):
    return {row["side"]: row["ms"] for row in rows if (row["net"], row["job"]) == (net, job)}


def compute_speedups(times):
    """Return the speedups over Caffe and over the fastest of `BASELINE_SIDES`, from ms by side."""
    baselines = (
        times.get("caffe"),
        min((times[s] for s in BASELINE_SIDES if s in times), default=None),
    )
    return [
        baseline / times["jcaffe"] if baseline and "jcaffe" in times else None
        for baseline in baselines
    ]


def format_table(rows, job):
    rows = [row for row in rows if row["job"] == job]
    sides = list(dict.fromkeys(row["side"] for row in rows))
    lines, ratios = [], []
    for net in dict.fromkeys(row["net"] for row in rows):
        times = get_times_by_side(rows, net, job)
        ratios.append(compute_speedups(times))
        cells = [f"{times[side]:.4g}" if side in times else "" for side in sides]
        lines.append([net, *cells, *(f"{ratio:.2f}x" if ratio else "" for ratio in ratios[-1])])
    means = [
        f"{statistics.geometric_mean(c):.2f}x" if all(c) else "" for c in zip(*ratios, strict=True)
    ]
    lines.append(["geometric mean", *[""] * len(sides), *means])
    header = [f"{job}, ms", *sides, "vs Caffe", "vs best other"]
    return Table(header, lines, numeric=range(1, len(header))).to_text()


def main():
    def parse_list(text):
        return text.split(",")

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("nets", nargs="*", default=["classic"], metavar="NET")
    parser.add_argument("--jobs", type=parse_list, default=JOBS)
    parser.add_argument(
        "--sides",
        type=parse_list,
        default=["jcaffe", "caffe", *BASELINE_SIDES],
        help=", ".join(SIDES),
    )
    parser.add_argument("--seconds", default="1", help="duration of each measurement")
    parser.add_argument("--peer-python", default=sys.executable, help="interpreter with PyTorch")
    parser.add_argument("--json", type=Path, help="also write the measurements to this file")
    args = parser.parse_args()
    rows = list(run_benchmarks(args))
    if args.json:
        args.json.write_text(json.dumps(rows))
    print("\n\n".join(format_table(rows, job) for job in args.jobs))


if __name__ == "__main__":
    main()
