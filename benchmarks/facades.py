"""Times the pycaffe and cv2.dnn facades.

    python -m benchmarks.facades [overhead] [mtcnn] [programs] [--mtcnn DIRECTORY]

overhead   a call through each facade against the core API's, interleaved in one process
mtcnn      the three nets' time per photograph, each of a new size, against Caffe and OpenCV 4;
           first with an empty compile cache, then in a second run of the script
programs   the number of compiled programs in memory as the number of input shapes grows
"""

import argparse
import gc
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax.extend
import numpy as np

import jcaffe
from benchmarks import workload
from benchmarks.compare import CAFFE_PYTHON, CLASSIC_NETS, ROOT, SIDES
from jcaffe._utils.tables import Table

MTCNN_DIRECTORY = (
    "../shared/corpus/kpzhang93+MTCNN_face_detection_alignment/code/codes/MTCNNv2/model"
)
OVERHEAD_JOBS = {  # By net and batch size.
    ("lenet", 64): ("single", "forward", "train"),
    ("lenet", 1): ("train",),
    ("squeezenet", 1): ("single",),
    ("caffenet", 4): ("single", "train"),
}


def measure_interleaved_ms(calls, batch, seconds):
    """Return each call's median time in ms. Calls are interleaved, so noise affects all equally."""
    times = [[] for _ in calls]
    for call in calls * 3:
        call(batch)
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for call, durations in zip(calls, times, strict=True):
            start = time.perf_counter()
            call(batch)
            durations.append(time.perf_counter() - start)
    return [1e3 * statistics.median(durations) for durations in times]


def measure_overhead(args, directory):
    rows = []
    for (name, batch_size), jobs in OVERHEAD_JOBS.items():
        (net_directory := directory / f"{name}{batch_size}").mkdir()
        workload.write_workload(
            jcaffe.Net.from_prototxt(CLASSIC_NETS[name]), net_directory, batch_size
        )
        for job in jobs:
            sides = [side for side in ("jcaffe", "pycaffe", "dnn") if job in SIDES[side][2]]
            calls = [
                importlib.import_module(f"benchmarks.sides.{module}").create_call(
                    net_directory, job, variant
                )
                for module, variant, _ in map(SIDES.get, sides)
            ]
            core_ms, *facade_times = measure_interleaved_ms(
                calls, dict(np.load(net_directory / f"{job}.npz")), args.seconds
            )
            for side, ms in zip(sides[1:], facade_times, strict=True):
                measurements = (core_ms, ms, ms - core_ms, max(0.1, core_ms / 10))
                size = "1" if job == "single" else str(batch_size)
                rows.append([name, job, side, size, *(f"{value:.3f}" for value in measurements)])
    header = ["net", "job", "facade", "batch", "core, ms", "facade, ms", "overhead", "limit"]
    return Table(header, rows, numeric=range(3, 8))


def load_photographs():
    """Return scikit-image's photographs, followed by crops of them, all of different sizes."""
    data = importlib.import_module("skimage.data")
    originals = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket()]
    originals += [data.stereo_motorcycle()[0], np.dstack([data.camera()[:480]] * 3)]
    originals += [data.hubble_deep_field(), data.astronaut()[:250, 100:400]]
    return [photo[7 * i :, 11 * i :] for i in range(3) for photo in originals]


def measure_mtcnn(args, directory):
    np.savez(directory / "photos.npz", *load_photographs())
    jcaffe_launcher = [sys.executable, "-m", "jcaffe", "run"]
    importer_check = [sys.executable, "-c", "from cv2.dnn import readNetFromCaffe"]
    sides = {"Caffe": ([CAFFE_PYTHON], "caffe")} if CAFFE_PYTHON.exists() else {}
    if not subprocess.call(importer_check, stderr=subprocess.DEVNULL):
        sides["OpenCV 4"] = [sys.executable], "dnn"
    for name, interface in (("pycaffe", "caffe"), ("dnn", "dnn")):
        sides[f"{name}, empty cache"] = sides[f"{name}, second run"] = jcaffe_launcher, interface

    rows, results = [], {}
    for name, (launcher, interface) in sides.items():
        files = args.mtcnn, directory / "photos.npz", directory / "result.json"
        env = os.environ | {"GLOG_minloglevel": "2", "XDG_CACHE_HOME": str(directory / interface)}
        command = [*launcher, ROOT / "benchmarks/mtcnn.py", interface, *files]
        subprocess.run(command, cwd=ROOT, env=env, check=True)
        result = results[name] = json.loads(files[-1].read_text())
        first_seconds, *later_seconds = result["seconds"]
        reference = next(iter(results.values()))
        if list(map(len, result["faces"])) != list(map(len, reference["faces"])):
            sys.exit(f"{name} and {next(iter(results))} detect different face counts")
        row = [
            name,
            f"{result['loading']:.2f}",
            f"{first_seconds:.2f}",
            f"{1e3 * np.mean(later_seconds):.1f}",
        ]
        if "Caffe" in results:
            ratios = np.divide(reference["seconds"][1:], later_seconds)
            row += [f"{np.median(ratios):.2f}x", f"{ratios.min():.2f}x"]
        rows.append(row)
    header = ["MTCNN", "import and load, s", "first image, s", "later, mean ms"]
    header += ["vs Caffe, median", "worst"] if "Caffe" in results else []
    return Table(header, rows, numeric=range(1, len(header)))


def measure_program_count(args, directory):
    # A softmax over the batch cannot be padded, so each batch size needs a program.
    text = b"""input: "x" layer { name: "y" type: "Softmax" bottom: "x" top: "y"
                                  softmax_param { axis: 0 } }"""

    def count_live_executables():
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    net, initial_count, rows = (
        jcaffe.dnn.readNetFromCaffe(bufferProto=text),
        count_live_executables(),
        [],
    )
    for count in range(1, 101):
        net.setInput(np.ones((count, 2)))
        net.forward()
        if count in (10, 50, 100):
            rows.append([str(count), str(count_live_executables() - initial_count)])
    return Table(["shape count", "programs in memory"], rows, numeric=range(2))


def main():
    parts = {
        "overhead": measure_overhead,
        "mtcnn": measure_mtcnn,
        "programs": measure_program_count,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument(
        "--mtcnn", type=Path, default=ROOT / MTCNN_DIRECTORY, help="directory of det1.prototxt"
    )
    parser.add_argument("--seconds", type=float, default=1.5, help="duration of each measurement")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown PART {unknown.pop()!r}; expected one of {list(parts)}")
    for name in args.parts or parts:
        with tempfile.TemporaryDirectory() as directory:
            print(parts[name](args, Path(directory)).to_text(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
