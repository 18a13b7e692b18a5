"""Times training from real data sources, and the data tools, and measures peak memory.

    python -m benchmarks.feeding [caffenet] [lenet] [tools] [memory]

caffenet  `jcaffe train` from each source, against the bare jitted step on one fixed batch
lenet     the same, and against `caffe train`
tools     convert_imageset and compute_image_mean against Caffe's, start-up included
memory    the peak RSS of `jcaffe train` with ten times the data, and ten times the iterations
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from jcaffe._utils.tables import Table

ROOT = Path(__file__).absolute().parent.parent
CAFFE_BIN = Path(os.environ.get("JCAFFE_CAFFE", Path.home() / ".cache/jcaffe/caffe"), "bin")
JCAFFE = (sys.executable, "-m", "jcaffe")

SOURCES = {
    "LMDB": 'type: "Data" data_param {{ source: "{0}.lmdb" backend: LMDB batch_size: {1} }}',
    "LevelDB": 'type: "Data" data_param {{ source: "{0}.leveldb" batch_size: {1} }}',
    "image list": 'type: "ImageData" image_data_param {{ source: "{0}.txt" batch_size: {1} '
    "shuffle: true {2} }}",
    "HDF5": 'type: "HDF5Data" hdf5_data_param {{ source: "{0}.h5.txt" batch_size: {1} '
    "shuffle: true }}",
}
SOLVER = """net: "net.prototxt" base_lr: 1e-7 momentum: 0.9 lr_policy: "fixed" random_seed: 1
max_iter: {} display: {} snapshot_after_train: false"""
LINEAR_CLASSIFIER = """
layer { name: "fc" type: "InnerProduct" bottom: "data" top: "fc"
        inner_product_param { num_output: 10 } }
layer { name: "loss" type: "SoftmaxWithLoss" bottom: "fc" bottom: "label" top: "loss" }"""


class ProcessResult(NamedTuple):
    seconds: float
    megabytes: float
    log: str


def run_command(*command, **variables):
    """Run ``command`` to completion, with ``variables`` added to its environment."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "XDG_CACHE_HOME": os.getcwd()} | variables
    start = time.perf_counter()
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as child:
        log = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{log[-3000:]}")
    unit = 1 if sys.platform == "darwin" else 1024
    return ProcessResult(time.perf_counter() - start, usage.ru_maxrss * unit / 1e6, log)


def call_in_subprocess(function, *arguments):
    """Call ``function`` in a new process, because a child inherits its parent's peak RSS."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def write_sources(name, images, files, count, rows=None, **storage):
    """Write ``count`` records that repeat ``images`` in every source format; HDF5 uses ``rows``."""
    import h5py
    import numpy as np

    from jcaffe import data

    labels = np.arange(count) % 10
    for backend in ("lmdb", "leveldb"):
        with data.write_database(f"{name}.{backend}", backend) as put:
            for i, label in enumerate(labels.tolist()):
                put(f"{i:08d}", images[i % len(images)], label)
    lines = (f"{files[i % len(files)]} {label}\n" for i, label in enumerate(labels))
    Path(f"{name}.txt").write_text("".join(lines))
    rows = images if rows is None else rows
    with h5py.File(f"{name}.h5", "w") as file:
        file.create_dataset("data", data=np.resize(rows, (count, *rows.shape[1:])), **storage)
        file["label"] = labels
    Path(f"{name}.h5.txt").write_text(f"{name}.h5")


def write_photo_sources():
    import numpy as np

    from benchmarks.photos import write_photos

    files, resized = write_photos()
    images = [image.transpose(2, 0, 1) for image in resized]
    write_sources("photos", images, files, 512, np.float32(images)[:, :, :227, :227] - 128)


def write_large_lmdb():
    """Write an LMDB of 2 GB that repeats the photos."""
    from jcaffe import data

    images = next(data.from_database("photos.lmdb", 64))[0].astype("u1")
    with data.write_database("large.lmdb") as put:
        for i in range(10000):
            put(f"{i:08d}", images[i % len(images)], i % 10)


def write_sample_sources(name, count):
    """Write ``count`` records that repeat the images of `jcaffe.sample`."""
    import cv2

    from jcaffe import data, sample

    images = next(data.from_hdf5(sample.TRAIN, 1000))[0].astype("u1")
    files = [f"small{i}.png" for i in range(len(images))]
    for file, image in zip(files, images, strict=True):
        cv2.imwrite(file, image[0])
    write_sources(name, images, files, count, chunks=(250, 1, 28, 28), compression=1)


def ensure_sources(name, count=6000):
    if not Path(f"{name}.txt").exists():
        call_in_subprocess(write_photo_sources) if name == "photos" else call_in_subprocess(
            write_sample_sources, name, count
        )


def write_net(body, source, name, batch_size, iterations, display):
    is_photo = name == "photos"
    image_options = "new_height: 256 new_width: 256" if is_photo else "is_color: false"
    transform = "crop_size: 227 mirror: true mean_value: 128" if is_photo else "scale: 0.004"
    layer_fields = SOURCES[source].format(name, batch_size, image_options)
    layer_fields += "" if source == "HDF5" else f" transform_param {{ {transform} }}"
    layers = [line for line in body.splitlines() if '"Input"' not in line]
    data_layer = f'layer {{ name: "data" top: "data" top: "label" {layer_fields} }}'
    Path("net.prototxt").write_text("\n".join([data_layer, *layers]))
    Path("solver.prototxt").write_text(SOLVER.format(iterations, display))


def time_bare_step(interval_count, interval):
    """Return the median ms of `Solver.step` with ``donate=True``, for a batch on the device."""
    import jax

    from jcaffe import Solver

    solver = Solver.from_prototxt("solver.prototxt")
    state = solver.init()
    batch, times = jax.device_put(next(solver.net.batches())), []
    for _ in range(interval_count):
        start = time.perf_counter()
        for _ in range(interval):
            state, _ = solver.step(state, batch, donate=True)
        jax.block_until_ready(state)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:]) / interval


def time_train_command(*program):
    """Return the median ms per iteration from the log, excluding the first two intervals."""
    log = run_command(*program, "train", "-solver", "solver.prototxt").log
    return 1000 / statistics.median(map(float, re.findall(r"\((\S+) iter/s", log)[2:]))


def benchmark_training(net, name, batch_size, interval_count, interval, with_caffe):
    ensure_sources(name)
    body, bare_ms, lines = (ROOT / f"benchmarks/prototxt/{net}.prototxt").read_text(), None, []
    for source in ("LMDB", "image list", "HDF5"):
        write_net(body, source, name, batch_size, interval_count * interval + 1, interval)
        bare_ms, jcaffe_time = (
            bare_ms or call_in_subprocess(time_bare_step, interval_count, interval),
            time_train_command(*JCAFFE),
        )
        lines.append(
            [
                source,
                f"{bare_ms:.4g}",
                f"{jcaffe_time:.4g}",
                f"{jcaffe_time / bare_ms - 1:+.0%}",
                "",
                "",
            ]
        )
        if with_caffe and CAFFE_BIN.exists():
            caffe_time = time_train_command(CAFFE_BIN / "caffe")
            lines[-1][-2:] = f"{caffe_time:.4g}", f"{caffe_time / jcaffe_time:.2f}x"
    return [
        f"{net}, ms",
        "bare step",
        "jcaffe train",
        "overhead",
        "caffe train",
        "vs Caffe",
    ], lines


def benchmark_tools():
    ensure_sources("photos")
    ensure_sources("many", 60000)
    call_in_subprocess(write_large_lmdb)
    resize = ("-resize_height=256", "-resize_width=256")
    Path("some.txt").write_text("".join(Path("many.txt").read_text().splitlines(True)[:100]))
    jobs = {
        "convert 512 photos": ("convert_imageset", *resize, "./", "photos.txt", "out"),
        "convert 60,000 small": ("convert_imageset", "-gray", "./", "many.txt", "out"),
        "convert 100 small": ("convert_imageset", "-gray", "./", "some.txt", "out"),
        "mean of 10,000 photos": ("compute_image_mean", "large.lmdb", "mean"),
        "mean of 512 photos": ("compute_image_mean", "photos.lmdb", "mean"),
        "mean of 60,000 small": ("compute_image_mean", "many.lmdb", "mean"),
    }

    def measure_min_seconds(*command):
        times = []
        for _ in range(2):
            # The second run finds Python's modules compiled, as they are after `pip install`.
            result = run_command(
                *command, PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX="compiled"
            )
            times.append(result.seconds)
            shutil.rmtree("out", ignore_errors=True)
        return min(times)

    lines = []
    for job, (tool, *arguments) in jobs.items():
        jcaffe_time = measure_min_seconds(*JCAFFE, tool, *arguments)
        caffe_time = (
            measure_min_seconds(CAFFE_BIN / tool, *arguments) if CAFFE_BIN.exists() else None
        )
        caffe_cells = (
            (f"{caffe_time:.2f}", f"{caffe_time / jcaffe_time:.2f}x") if caffe_time else ("", "")
        )
        lines.append([job, f"{jcaffe_time:.2f}", *caffe_cells])
    return ["tools, s", "jcaffe", "Caffe", "vs Caffe"], lines


def benchmark_memory():
    def measure_peak_megabytes(source, name, batch_size, iterations):
        write_net(LINEAR_CLASSIFIER, source, name, batch_size, iterations, 100)
        return run_command(*JCAFFE, "train", "-solver", "solver.prototxt").megabytes

    ensure_sources("few", 30000)
    ensure_sources("more", 300000)
    for batch_size in (1000, 10):  # Fills the compile cache for the runs below.
        measure_peak_megabytes("LMDB", "few", batch_size, 1)
    peaks = {
        f"data, {source}": [
            measure_peak_megabytes(source, "few", 1000, 30),
            measure_peak_megabytes(source, "more", 1000, 300),
        ]
        for source in SOURCES
    }
    peaks["iterations"] = [
        measure_peak_megabytes("LMDB", "few", 10, count) for count in (1000, 10000)
    ]
    lines = [
        [label, f"{a:.0f}", f"{b:.0f}", f"{b / a - 1:+.0%}"] for label, (a, b) in peaks.items()
    ]
    return ["peak memory, MB", "1x", "10x", "increase"], lines


PARTS = {
    "caffenet": lambda: benchmark_training(
        "caffenet", "photos", 32, interval_count=7, interval=1, with_caffe=False
    ),
    "lenet": lambda: benchmark_training(
        "lenet", "small", 64, interval_count=7, interval=40, with_caffe=True
    ),
    "tools": benchmark_tools,
    "memory": benchmark_memory,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="all four by default")
    parts = parser.parse_args().parts or PARTS
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"unknown PART {unknown[0]!r}; expected one of {list(PARTS)}")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for part in parts:
            header, lines = PARTS[part]()
            print(
                Table(header, lines, numeric=range(1, len(header))).to_text(),
                end="\n\n",
                flush=True,
            )


if __name__ == "__main__":
    main()
