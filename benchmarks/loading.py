"""Times loading VGG-16's weights and building deep nets, against Caffe if it is installed.

    python benchmarks/loading.py [--repeats 3]

Each measurement runs in a separate process. Imports count in the peak memory but not in the time.
"""

from __future__ import annotations  # Caffe's Python, 3.8, runs this file too.

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

VGG16 = Path(__file__).parent / "prototxt/vgg16.prototxt"
CAFFE_PYTHON = (
    Path(os.environ.get("JCAFFE_CAFFE", Path.home() / ".cache/jcaffe/caffe")) / "bin/python"
)

INPUT = 'layer { name: "x" type: "Input" top: "r0" input_param { shape { dim: [1, 8, 8, 8] } } }\n'
BLOCK = """
layer {{ name: "conv{i}" type: "Convolution" bottom: "r{before}" top: "c{i}"
        convolution_param {{ num_output: 8 kernel_size: 3 pad: 1 }} }}
layer {{ name: "norm{i}" type: "BatchNorm" bottom: "c{i}" top: "c{i}" }}
layer {{ name: "scale{i}" type: "Scale" bottom: "c{i}" top: "c{i}" }}
layer {{ name: "sum{i}" type: "Eltwise" bottom: "c{i}" bottom: "r{before}" top: "r{i}" }}
layer {{ name: "relu{i}" type: "ReLU" bottom: "r{i}" top: "r{i}" }}
"""


def write_weights(prototxt: str, weights: str) -> None:
    """Write constant weights for a net. Their values do not affect the load time."""
    import numpy as np

    from jcaffe import Net

    net = Net.from_prototxt(prototxt)
    params: dict[str, dict] = {}
    for ref in net.plan.parameter_refs:
        params.setdefault(ref.owner[0], {})[ref.name] = np.full(ref.shape, 0.01, np.float32)
    net.save(weights, params, {})


def time_jcaffe(prototxt: str, weights: str = "") -> dict[str, float]:
    """Return the seconds to build the net, and to load its weights onto the device."""
    import jax

    from jcaffe import Net, registry

    registry.list_types(), jax.devices()
    start = time.perf_counter()
    net = Net.from_prototxt(prototxt)
    built = time.perf_counter()
    jax.block_until_ready(net.load(weights) if weights else None)
    return {"build": built - start, "load": time.perf_counter() - built}


def time_caffe(prototxt: str, weights: str = "") -> dict[str, float]:
    """Return the same times for Caffe, whose build also allocates and fills the blobs."""
    import caffe

    start = time.perf_counter()
    net = caffe.Net(prototxt, caffe.TEST)
    built = time.perf_counter()
    if weights:
        net.copy_from(weights)
    return {"build": built - start, "load": time.perf_counter() - built}


def measure_task(task: str, *paths: Path, repeats: int = 1) -> dict[str, float]:
    """Return the minimum of each measurement of ``task`` over ``repeats`` new processes."""
    python = CAFFE_PYTHON if task == "time_caffe" else sys.executable
    command = [python, __file__, "--child", task, *paths]
    env = os.environ | {"GLOG_minloglevel": "2"}
    runs = [json.loads(subprocess.check_output(command, env=env)) for _ in range(repeats)]
    return {name: min(run[name] for run in runs) for name in runs[0]}


def print_report(directory: Path, repeats: int) -> None:
    """Print both tables."""
    sides = {"jcaffe": "time_jcaffe"} | ({"Caffe": "time_caffe"} if CAFFE_PYTHON.exists() else {})
    weights = directory / "vgg16.caffemodel"
    measure_task("write_weights", VGG16, weights)
    size = weights.stat().st_size
    print(f"| VGG-16, {size / 1e6:.0f} MB | Build (s) | Load (s) | Peak (MB) | Peak / file |")
    print("|---|---|---|---|---|")
    for side, task in sides.items():
        build, load, peak = measure_task(task, VGG16, weights, repeats=repeats).values()
        print(f"| {side} | {build:.2f} | {load:.2f} | {peak / 1e6:.0f} | {peak / size:.2f} |")

    print("\n| Building | Layers | Seconds | ms per layer |\n|---|---|---|---|")
    for layer_count in (500, 5000):
        deep_prototxt = directory / "deep.prototxt"
        deep_prototxt.write_text(
            INPUT + "".join(BLOCK.format(i=i + 1, before=i) for i in range(layer_count // 5))
        )
        for side, task in sides.items():
            seconds = measure_task(task, deep_prototxt, repeats=repeats)["build"]
            print(
                f"| {side} | {layer_count} | {seconds:.2f} | {1000 * seconds / layer_count:.2f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="processes per measurement")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        measurements = globals()[args.child[0]](*args.child[1:]) or {}
        unit = 1 if sys.platform == "darwin" else 1024
        measurements["peak"] = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(json.dumps(measurements))
    else:
        with tempfile.TemporaryDirectory() as directory:
            print_report(Path(directory), args.repeats)


if __name__ == "__main__":
    main()
