"""Progress reporting, as Caffe's log lines or as a progress bar."""

import contextlib
import datetime
import functools
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from jcaffe.errors import SolverError, escape_controls, escape_message, escape_name
from jcaffe.formats.hdf5 import is_hdf5_name
from jcaffe.net import Net
from jcaffe.solvers.history import Record

Show = Literal["auto", "bar", "log"] | None


def log(message: str) -> None:
    """Write a line to stderr, with the prefix that parsers of Caffe's logs expect."""
    prefix = f"I{datetime.datetime.now():%m%d %H:%M:%S.%f} {os.getpid():5} jcaffe]"
    with contextlib.suppress(OSError):  # A closed terminal or pipe must not stop training.
        print(prefix, escape_controls(message), file=sys.stderr, flush=True)


def format_output_lines(net: Net, outputs: Mapping[str, Any]) -> Iterator[str]:
    """Yield ``name = value`` for each element of each output, with its weighted loss."""
    for name in net.outputs if outputs else ():
        weight = net.plan.loss_weights.get(name)
        for value in np.ravel(outputs[name]).tolist():
            weighted_loss = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
            yield f"{escape_name(name)} = {value:g}{weighted_loss}"


class Report:
    """Ignores all training events. Subclasses override the handlers that they need."""

    def write_message(self, message: str) -> None:
        """Report a message, such as the end of the run."""

    def on_snapshot(self, weights: str, state: str) -> None:
        """Handle a completed snapshot, given the paths of its two files."""

    def on_start(self, net: Net, first: int, last: int) -> None:
        """Handle the start of solving, for the iterations in ``range(first, last)``."""

    def on_step(self, loss: float, rate: Any) -> None:
        """Handle a completed iteration."""

    def on_display(self, net: Net, record: Record, is_last: bool) -> None:
        """Handle a completed iteration that is a multiple of ``display``."""

    def on_test_start(self, iteration: int, index: int) -> None:
        """Handle the start of a test of test net ``index``."""

    def on_test_end(self, net: Net, index: int, record: Record, with_loss: bool) -> None:
        """Handle the results of test net ``index``."""

    def close(self) -> None:
        """Release resources after solving has completed, stopped or failed."""


class Log(Report):
    """Caffe's log lines."""

    def write_message(self, message: str) -> None:
        log(escape_message(message))

    def on_snapshot(self, weights: str, state: str) -> None:
        kind = "HDF5" if is_hdf5_name(weights) else "binary proto"
        log(f"Snapshotting to {kind} file {escape_message(weights)}")
        log(f"Snapshotting solver state to {kind} file {escape_message(state)}")

    def on_start(self, net: Net, first: int, last: int) -> None:
        self._last_display = first, time.perf_counter()

    def on_display(self, net: Net, record: Record, is_last: bool) -> None:
        (previous_iteration, previous_time), self._last_display = (
            self._last_display,
            (record.iter, time.perf_counter()),
        )
        count, seconds = record.iter - previous_iteration, self._last_display[1] - previous_time
        speed = f" ({count / (seconds or 1):g} iter/s, {seconds:g}s/{count} iters)"
        log(f"Iteration {record.iter}{'' if is_last else speed}, loss = {record.loss:g}")
        for output_index, line in enumerate(format_output_lines(net, record.outputs)):
            log(f"    Train net output #{output_index}: {line}")
        if record.rate is not None:
            log(f"Iteration {record.iter}, lr = {record.rate:g}")

    def on_test_start(self, iteration: int, index: int) -> None:
        log(f"Iteration {iteration}, Testing net (#{index})")

    def on_test_end(self, net: Net, index: int, record: Record, with_loss: bool) -> None:
        if with_loss:
            log(f"Test loss: {record.loss:g}")
        for output_index, line in enumerate(format_output_lines(net, record.outputs)):
            log(f"    Test net output #{output_index}: {line}")


class ProgressBar(Report):
    """A progress bar with the loss, rate and remaining time, and a line for each test."""

    _bar: Any = None

    def __init__(self) -> None:
        # A notebook styles stderr as an error.
        self._file = sys.stdout if _is_notebook() else sys.stderr

    def write_message(self, message: str) -> None:
        with contextlib.suppress(OSError):  # As in `log`.
            (self._bar.write if self._bar is not None else print)(
                escape_controls(message), file=self._file
            )

    def on_snapshot(self, weights: str, state: str) -> None:
        self.write_message(f"Saved {weights}")

    def on_start(self, net: Net, first: int, last: int) -> None:
        if _is_notebook():
            from jcaffe.solvers.notebook_bar import NotebookBar

            create_bar: Any = NotebookBar
        else:
            from tqdm import tqdm

            create_bar = functools.partial(tqdm, file=self._file, dynamic_ncols=True)

        self._bar = create_bar(
            total=last,
            initial=first,
            miniters=1,
            smoothing=0.1,
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left{postfix}",
        )

    def on_step(self, loss: float, rate: Any) -> None:
        text = f"loss {loss:#6.4g}" + ("" if rate is None else f", rate {float(rate):.3g}")
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()

    def on_test_end(self, net: Net, index: int, record: Record, with_loss: bool) -> None:
        scores = [
            f"{name} = {np.mean(value):g}"
            + (f" (mean of {np.size(value)})" * (np.size(value) != 1))
            for name, value in record.outputs.items()
        ]
        self.write_message(f"Iteration {record.iter}, test net #{index}: {', '.join(scores)}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _is_notebook() -> bool:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return hasattr(shell, "kernel")


def create_report(show: Show) -> Report:
    """Return the report for ``show``. "auto" is a bar in a terminal or notebook, else the log."""
    if show not in ("auto", "bar", "log", None):
        raise SolverError(f'show must be "auto", "bar", "log" or None, not {show!r}')
    if show == "auto":
        show = "bar" if _is_notebook() or sys.stderr.isatty() else "log"
    return ProgressBar() if show == "bar" else Log() if show else Report()
