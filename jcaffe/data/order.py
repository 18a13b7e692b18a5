"""Maps batches to record indices.

Every reader is a function from a batch's position to the batch. It does not depend on earlier
reads, so a stream can be resumed or sharded without saved state.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from jcaffe.errors import DataError

Batch = tuple[np.ndarray, ...]
Shard = tuple[int, int]  # (index, count): yield every count-th batch.


def make_rng(seed: int, purpose: str, *counters: int) -> "np.random.Generator":
    """Return a random number generator that is determined by these arguments only."""
    return np.random.default_rng([seed % 2**64, int.from_bytes(purpose.encode()), *counters])


def check_batch_size(batch_size: int) -> None:
    """Raise `DataError` unless ``batch_size`` is positive."""
    if batch_size < 1:
        raise DataError(f"batch_size must be at least 1, not {batch_size}")


def iterate_batch_positions(batch_size: int, start: int, shard: Shard) -> Iterator[int]:
    """Yield the position of each batch's first record in a shard, skipping ``start`` batches."""
    index, count = shard
    check_batch_size(batch_size)
    if start < 0 or not 0 <= index < count:
        raise DataError(
            f"start {start} must not be negative, and shard {shard} needs 0 <= index < count"
        )
    return itertools.count((start * count + index) * batch_size, count * batch_size)


class EpochSampler:
    """Cycles through ``size`` indices, permuted in each epoch unless ``seed`` is None."""

    def __init__(self, size: int, seed: int | None) -> None:
        self.size, self.seed = size, seed
        self._epoch, self._order = -1, np.arange(0)

    def sample_indices(self, position: int, count: int) -> np.ndarray:
        """Return the ``count`` indices that start at ``position``."""
        epochs, indices = np.divmod(np.arange(position, position + count), self.size)
        if self.seed is not None:
            for epoch in range(epochs[0], epochs[-1] + 1):
                if epoch != self._epoch:
                    self._order = make_rng(self.seed, "order", epoch).permutation(self.size)
                    self._epoch = epoch
                indices[epochs == epoch] = self._order[indices[epochs == epoch]]
        return indices
