"""Measures images/s per core from an LMDB and from JPEG files, against PyTorch's DataLoader.

    python -m benchmarks.decoding [--cores 1,4,16] [--seconds 1]

Each image is decoded, resized to 256 x 256 if it is a file, cropped to 224 x 224 at random,
mirrored at random, and normalised. The files are in the page cache. Linux only: the cores are
selected by CPU affinity.

uint8    what `solve` reads; the crop, mirror, mean and scale are left to the device
float32  what `Net.batches` reads, with the whole transform on the host
PyTorch  a DataLoader with a worker process for each core, and the transform in the workers
"""

import argparse
import contextlib
import importlib.util
import itertools
import os
import sys
import tempfile
import time
from pathlib import Path

import cv2

from benchmarks.photos import RESIZED_SIDE, write_lmdb, write_photos
from jcaffe import data
from jcaffe._utils.tables import Table

SOURCES = {"LMDB, raw": "raw_lmdb", "LMDB, JPEG": "jpeg_lmdb", "JPEG files": "list.txt"}
RECORD_COUNT = 1024
TRANSFORM = data.Transform(
    crop_size=224, train=True, mirror=True, mean=(104, 117, 123), scale=1 / 58
)


def write_sources():
    paths, images = write_photos()
    write_lmdb("raw_lmdb", images, RECORD_COUNT)
    write_lmdb("jpeg_lmdb", images, RECORD_COUNT, encoded=True)
    lines = (f"{paths[index % len(paths)]} {index % 10}\n" for index in range(RECORD_COUNT))
    Path("list.txt").write_text("".join(lines))


def set_affinity(cores):
    """Restrict every thread of this process, and so its future threads and children."""
    for thread_id in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread_id), cores)
    cv2.setNumThreads(len(cores))


def open_jcaffe(source, batch_size, defer_transform):
    options = {"transform": TRANSFORM, "defer_transform": defer_transform}
    if source.endswith("lmdb"):
        return data.from_database(source, batch_size, **options)
    return data.from_image_list(source, batch_size, size=(RESIZED_SIDE, RESIZED_SIDE), **options)


def measure_rate(batches, round_length, seconds):
    """Return images/s over whole rounds of batches, after two rounds that fill the queues."""

    def read_round():
        return sum(len(labels) for _, labels in itertools.islice(batches, round_length))

    for _ in range(2):
        read_round()
    image_count, start = 0, time.perf_counter()
    while not image_count or time.perf_counter() - start < seconds:
        image_count += read_round()
    return image_count / (time.perf_counter() - start)


def measure_pytorch(source, batch_size, core_count, seconds):
    """Return the DataLoader's rate, or None if PyTorch is missing or its workers fail."""
    if not importlib.util.find_spec("torch"):
        return None
    from benchmarks.sides.data_loader import open_data_loader

    try:  # A container's /dev/shm may be too small for the workers' batches.
        batches = open_data_loader(source, batch_size, core_count, TRANSFORM, RESIZED_SIDE)
        return measure_rate(batches, core_count, seconds)
    except RuntimeError as error:
        print(f"PyTorch failed on {source} with {core_count} workers: {error}", file=sys.stderr)
        return None


def measure_row(source, core_count, args):
    rates = [
        measure_rate(open_jcaffe(source, args.batch_size, defer_transform), 2, args.seconds)
        for defer_transform in (True, False)
    ]
    pytorch_rate = measure_pytorch(source, args.batch_size, core_count, args.seconds)
    cells = [f"{rate / core_count:,.0f}" if rate else "" for rate in (*rates, pytorch_rate)]
    ratios = [f"{rate / pytorch_rate:.2f}x" if pytorch_rate else "" for rate in rates]
    return [*cells, *ratios, f"{rates[0]:,.0f}"]


def main():
    available_cores = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--cores",
        type=lambda text: [int(count) for count in text.split(",")],
        default=sorted({1, len(available_cores)}),
        help="core counts, separated by commas (default: 1 and all)",
    )
    parser.add_argument("--seconds", type=float, default=1, help="per measurement (default: 1)")
    parser.add_argument("--batch_size", type=int, default=64)
    args = parser.parse_args()
    if not 1 <= min(args.cores) <= max(args.cores) <= len(available_cores):
        parser.error(f"--cores must be from 1 to {len(available_cores)}")
    header = ["images/s per core", "cores", "uint8", "float32", "PyTorch"]
    header += ["uint8 vs PyTorch", "float32 vs PyTorch", "uint8, all cores"]
    rows = []
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_sources()
        for (name, source), core_count in itertools.product(SOURCES.items(), args.cores):
            set_affinity(available_cores[:core_count])
            rows.append([name, f"{core_count}", *measure_row(source, core_count, args)])
            print(*rows[-1], sep=" | ", file=sys.stderr)
    print(Table(header, rows, numeric=range(1, len(header))).to_text())


if __name__ == "__main__":
    main()
