"""Reports each net's share of the matrix product's rate, from ``benchmarks.compare --json``.

    python -m benchmarks.roofline RESULTS.json [NET ...]

Run it on the machine that wrote the file, because it measures the rate of a large float32 matrix
product. Name each NET that is a prototxt as in that run. A net's operations are those of direct
convolutions and InnerProduct layers, so Winograd's algorithm can exceed 100%. Nets with other
matrix products, such as LSTM and attention, are omitted.
"""

import argparse
import json
import math
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks import compare
from jcaffe._utils.tables import Table

MATRIX_SIZE = 2048
COUNTED_TYPES = ("Convolution", "Deconvolution", "InnerProduct")
UNCOUNTED_TYPES = ("LSTM", "RNN", "MultiHeadAttention", "MatMul")


def measure_matmul_rate(call_count=10):
    """Return the operations per second of the fastest of ``call_count`` matrix products."""
    x = jax.device_put(np.random.default_rng(0).standard_normal((MATRIX_SIZE,) * 2, np.float32))
    multiply = jax.jit(lambda a, b: jax.numpy.matmul(a, b, precision="highest"))

    def time_call():
        start = time.perf_counter()
        multiply(x, x).block_until_ready()
        return time.perf_counter() - start

    return 2 * MATRIX_SIZE**3 / min(time_call() for _ in range(call_count))


def count_operations(net, batch_size=None):
    """Return the multiplications plus additions in each job of `benchmarks.compare`."""
    forward = train = 0
    has_gradient = set()
    for node in net.plan.nodes:
        needs_input_gradient = not has_gradient.isdisjoint(node.bottoms)
        if needs_input_gradient or any(ref.kind == "param" for ref in node.parameter_refs):
            has_gradient.update(node.tops)
        if node.layer.type in COUNTED_TYPES:
            weight_shape = node.parameter_refs[0].shape
            is_transposed = node.layer.type == "Deconvolution"
            blob_shape = net.shapes[(node.bottoms if is_transposed else node.tops)[0]]
            channel_count = weight_shape[0] if is_transposed else node.cfg.num_output
            count = 2 * math.prod(weight_shape) * math.prod(blob_shape) // channel_count
            forward, train = forward + count, train + count * (2 + needs_input_gradient)
    built_size = next(iter(net.inputs.values()))[0]
    scale = (batch_size or built_size) / built_size
    return {"train": train * scale, "forward": forward * scale, "single": forward / built_size}


def format_report(rows, nets, rate):
    """Tabulate jcaffe's measurements in ``rows``, for ``(name, net, batch size)`` in ``nets``."""
    lines = []
    for name, net, batch_size in nets:
        if any(node.layer.type in UNCOUNTED_TYPES for node in net.plan.nodes):
            continue
        counts, cells = count_operations(net, batch_size), []
        for job in compare.JOBS:
            milliseconds = compare.get_times_by_side(rows, name, job).get("jcaffe")
            cells.append(f"{1e3 * counts[job] / milliseconds / rate:.0%}" if milliseconds else "")
        lines.append([name, f"{counts['single'] / 1e9:.3g}", *cells])
    header = [f"share of {rate / 1e9:.0f} GFLOP/s", "GFLOP per item", *compare.JOBS]
    return Table(header, lines, numeric=range(1, len(header))).to_text()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("results", type=Path)
    parser.add_argument("nets", nargs="*", metavar="NET")
    args = parser.parse_args()
    rows = json.loads(args.results.read_text())
    builtin_names = [
        name
        for name in dict.fromkeys(row["net"] for row in rows)
        if any(name.partition(":")[0] in suite for suite in compare.SUITES.values())
    ]
    nets = compare.load_nets([*builtin_names, *args.nets])
    print(format_report(rows, nets, measure_matmul_rate()))


if __name__ == "__main__":
    main()
