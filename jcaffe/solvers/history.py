"""Training losses and test scores, recorded by a solver or parsed from a log."""

import dataclasses
import datetime
import io
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jcaffe import formats
from jcaffe._utils.tables import Table
from jcaffe.errors import FormatError, unescape_name
from jcaffe.formats.files import FilePath

MAX_DISPLAYED_RECORDS = 10
LEARNING_RATE = "learning rate"


class Record(NamedTuple):
    """The metrics of one iteration or one test.

    Args:
        iter: The iteration number.
        seconds: The elapsed time since solving started.
        loss: The loss, or None if it is unknown.
        rate: The learning rate, or None if it is unknown.
        outputs: The net's outputs by name: a float for one element, otherwise a 1-D array.
    """

    iter: int
    seconds: float
    loss: float | None
    rate: float | None
    outputs: dict[str, Any]

    def get_scalars(self) -> dict[str, float]:
        """Return the known scalar values by name: the outputs, "loss" and "learning rate"."""
        values = {LEARNING_RATE: self.rate, **self.outputs}
        if self.loss is not None:
            values["loss"] = self.loss
        return {name: value for name, value in values.items() if isinstance(value, float)}


@dataclasses.dataclass
class History:
    """The records of a training run.

    Args:
        train: A `Record` for each displayed iteration.
        tests: For each test net, a `Record` for each test.
        is_kept: Whether `add` stores records.
    """

    train: list[Record] = dataclasses.field(default_factory=list)
    tests: list[list[Record]] = dataclasses.field(default_factory=list)
    # The command line disables this to keep memory use constant; its log has the same data.
    is_kept: bool = dataclasses.field(default=True, repr=False, compare=False)

    def add(self, record: Record, test: int | None = None) -> None:
        """Append a record, if ``is_kept`` is set.

        Args:
            record: The metrics of an iteration or a test.
            test: The index of the test net, or None for a training iteration.
        """
        if self.is_kept:
            (self.train if test is None else self.tests[test]).append(record)

    def rewind(self, iteration: int) -> None:
        """Delete the records that a new or resumed run will replace.

        Args:
            iteration: The first iteration to delete.
        """
        for records in (self.train, *self.tests):
            while records and records[-1].iter >= iteration:
                records.pop()

    def _repr_html_(self) -> str:
        tests = {f"Test net #{index}": records for index, records in enumerate(self.tests)}
        sections = {"Training": self.train, **tests}
        return "".join(_build_table(*section).to_html() for section in sections.items())


def _build_table(title: str, records: Sequence[Record]) -> Table:
    """Return a table of the last `MAX_DISPLAYED_RECORDS` records, with their scalar values."""
    displayed = records[-MAX_DISPLAYED_RECORDS:]
    scalars = [record.get_scalars() for record in displayed]
    names = list(dict.fromkeys(itertools.chain(*scalars)))
    rows = [
        [str(record.iter), *(f"{values[name]:#.4g}" if name in values else "" for name in names)]
        for record, values in zip(displayed, scalars, strict=True)
    ]
    title = f"{title}: last {len(displayed)} of {len(records)} records"
    return Table(["iteration", *names], rows, numeric=range(1 + len(names)), title=title)


def to_record_outputs(blobs: Mapping[str, Any]) -> dict[str, Any]:
    """Convert blobs to the format of `Record.outputs`."""
    flat = {name: np.array(value, np.float64).ravel() for name, value in blobs.items()}
    return {name: float(value[0]) if value.size == 1 else value for name, value in flat.items()}


_NUMBER = r"([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_TIMESTAMP = re.compile(r"\b[IWEF](?:\d{4})?(\d{4} \d\d:\d\d:\d\d\.\d{1,6})")
_START = re.compile(r"\] Solving\b")
_TEST = re.compile(r"Iteration (\d+), Testing net(?: \(#(\d{1,3})\))?")
_TRAIN = re.compile(rf"Iteration (\d+)(?: \([^()]*\))?, (loss|lr) = {_NUMBER}")
_TEST_LOSS = re.compile(rf"Test loss: {_NUMBER}")
_OUTPUT = re.compile(rf"(Train|Test) net output #\d+: (.*?) = {_NUMBER}")


def read_log(path: FilePath) -> History:
    """Parse a training log of Caffe or jcaffe.

    Args:
        path: The log file. A resumed run may follow the original run in the same file.

    Returns:
        The training and test records.

    Raises:
        FormatError: If the file contains no loss and no test output.
    """
    history = _parse_log_lines(io.StringIO(formats.read_text(path)))
    if not (history.train or any(history.tests)):
        raise FormatError(
            f"{path}: not a training log: no line has an iteration's loss or a test's output"
        )
    for records in (history.train, *history.tests):
        records[:] = [r._replace(outputs=to_record_outputs(r.outputs)) for r in records]
    return history


def _parse_log_lines(lines: Iterable[str]) -> History:
    history, seconds, previous_time, is_new_run = History(), 0.0, None, False
    test: list[Record] = []
    for line in lines:
        if not any(word in line for word in ("Iteration ", "net output", "Test loss", "Solving")):
            continue
        if (now := _parse_timestamp(line)) and previous_time and not _START.search(line):
            gap = (now - previous_time).total_seconds()
            seconds += gap + 366 * 86400 if gap < -86400 else max(gap, 0)  # A year may have ended.
        previous_time, is_new_run = now or previous_time, is_new_run or bool(_START.search(line))

        if (match := _TEST.search(line) or _TRAIN.search(line)) and is_new_run:
            history.rewind(int(match[1]))
            is_new_run = False
        if match and match.re is _TEST:
            index = int(match[2] or 0)
            history.tests += [[] for _ in range(index + 1 - len(history.tests))]
            test = history.tests[index]
            test.append(Record(int(match[1]), seconds, None, None, {}))
        elif match:
            train, field = history.train, "rate" if match[2] == "lr" else "loss"
            if not train or train[-1].iter != int(match[1]):
                train.append(Record(int(match[1]), seconds, None, None, {}))
            train[-1] = train[-1]._replace(**{field: float(match[3])})  # type: ignore[arg-type]
        elif (match := _TEST_LOSS.search(line)) and test:
            test[-1] = test[-1]._replace(loss=float(match[1]))
        elif (match := _OUTPUT.search(line)) and (
            records := history.train if match[1] == "Train" else test
        ):
            records[-1].outputs.setdefault(unescape_name(match[2]), []).append(float(match[3]))
    # A test that was interrupted has no scores.
    history.tests = [[r for r in rs if r.outputs or r.loss is not None] for rs in history.tests]
    return history


def _parse_timestamp(line: str) -> datetime.datetime | None:
    if match := _TIMESTAMP.search(line):
        try:  # Logs omit the year. In a leap year, every date is valid.
            return datetime.datetime.strptime(f"2000{match[1]}", "%Y%m%d %H:%M:%S.%f")
        except ValueError:
            pass
    return None
