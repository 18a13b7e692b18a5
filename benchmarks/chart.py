"""Plots the speedups in the files that ``benchmarks.compare --json`` wrote.

python -m benchmarks.chart RESULTS.json [...] OUT.png
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.compare import JOBS, compute_speedups, get_times_by_side

TITLES = ("Training step", "Forward, a batch", "Forward, one image")
BASELINE_COLOURS = {"Caffe": "#999999", "the faster of PyTorch and ONNX Runtime": "#1f77b4"}
TICKS = {0.25: "¼", 0.5: "½", 1: "1", 2: "2", 4: "4", 8: "8", 16: "16"}


def plot_speedups(rows):
    nets = list(dict.fromkeys(row["net"] for row in rows))
    figure = Figure((10, 1.2 + 0.24 * len(nets)), layout="constrained")
    for axes, job, title in zip(figure.subplots(1, 3, sharey=True), JOBS, TITLES, strict=True):
        ratios = [compute_speedups(get_times_by_side(rows, net, job)) for net in nets]
        for (baseline, colour), column in zip(
            BASELINE_COLOURS.items(), zip(*ratios, strict=True), strict=True
        ):
            axes.plot(column, nets, "o", color=colour, label=f"against {baseline}")
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=title, xscale="log", xlim=(0.15, 32), ylim=(len(nets) - 0.5, -0.5))
        axes.set_xticks(list(TICKS), list(TICKS.values()))
        axes.minorticks_off()
        axes.grid(color="#eeeeee")
    figure.suptitle("How many times as fast jcaffe is, on two CPU cores")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


if __name__ == "__main__":
    *input_paths, output_path = sys.argv[1:]
    plot_speedups(
        [row for path in input_paths for row in json.loads(Path(path).read_text())]
    ).savefig(output_path)
