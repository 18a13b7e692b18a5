"""Pads a detector's regions to one of a few counts, so that a new count rarely compiles."""

import itertools
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jcaffe._utils.tracing import is_traced
from jcaffe.registry.values import as_array

# Each is multiplied by a power of ten. Nets limit their regions to round numbers, and most images
# reach the limit.
BASE_ROW_COUNTS = (10, 15, 20, 30, 40, 50, 75)


def round_up_row_count(count: int) -> int:
    """The padded row count for ``count`` regions."""
    candidates = (step * 10**power for power in itertools.count() for step in BASE_ROW_COUNTS)
    return next(candidate for candidate in candidates if candidate >= count)


class PaddedBlobStore:
    """The blobs of one pass. Rows stay padded until a partition without padding reads them."""

    def __init__(self, blobs: Mapping[str, Any]) -> None:
        self._blobs = dict(blobs)
        self._valid_row_counts: dict[str, int] = {}  # The number of valid rows in each padded blob.
        self._current_row_count: int | None = None

    def read_inputs(self, names: Iterable[str], rows: Collection[str] = ()) -> dict[str, Any]:
        """A partition's inputs. Those in ``rows`` are padded if their row counts are equal."""
        blobs = {name: self._blobs[name] for name in names}
        if not (rows or self._valid_row_counts):
            self._current_row_count = None
            return blobs
        counts = {
            self._valid_row_counts.get(name) or len(x) for name, x in blobs.items() if name in rows
        }
        self._current_row_count = count = counts.pop() if len(counts) == 1 else None
        for name, x in blobs.items():
            row_count = (
                round_up_row_count(count)
                if count and name in rows
                else self._valid_row_counts.get(name)
            )
            blobs[name] = x if row_count is None else _resize_rows(x, row_count)
        return blobs

    def write_outputs(self, tops: Mapping[str, Any]) -> None:
        """Store the outputs that a partition computed from the latest `read_inputs`."""
        self._blobs.update(tops)
        if self._current_row_count:
            self._valid_row_counts.update(dict.fromkeys(tops, self._current_row_count))


def _resize_rows(x: Any, count: int) -> Any:
    """Truncate ``x`` or repeat its last row. Rows of zeros could cause NaN gradients."""
    if len(x) == count:
        return x
    xp = jnp if is_traced(x) else np  # JAX would compile this for each count.
    y = xp.asarray(x)[np.arange(count).clip(max=len(x) - 1)]
    return y if isinstance(x, np.ndarray) else as_array(y)
