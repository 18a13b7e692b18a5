"""The progress bar of the data tools."""

import contextlib
import sys
from types import SimpleNamespace
from typing import Any

_NO_BAR = SimpleNamespace(update=lambda count=1: None, external_write_mode=contextlib.nullcontext)


def make_progress_bar(total: int | None, unit: str) -> contextlib.AbstractContextManager[Any]:
    """Return a tqdm progress bar, or a no-op if stderr is not a terminal."""
    if not sys.stderr.isatty():
        return contextlib.nullcontext(_NO_BAR)
    from tqdm import tqdm  # Imported lazily: it takes about 10% of a short job's time.

    return tqdm(total=total, unit=unit)
