"""Batches from arrays in memory."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jcaffe.data.order import Batch, EpochSampler, Shard, iterate_batch_positions
from jcaffe.errors import DataError


def from_arrays(
    arrays: Sequence[ArrayLike],
    batch_size: int,
    *,
    shuffle: bool = False,
    seed: int = 0,
    start: int = 0,
    shard: Shard = (0, 1),
) -> Iterator[Batch]:
    """Iterate over batches of rows from arrays in memory.

    The arrays are not copied, so they may be memory-mapped. Batches wrap around at the last row.

    Args:
        arrays: Arrays of shape (row_count, ...), such as ``(images, labels)``.
        batch_size: The number of rows per batch, N.
        shuffle: Whether to permute the rows in each epoch.
        seed: The seed for ``shuffle``.
        start: The number of batches to skip.
        shard: ``(index, count)``: yield every ``count``-th batch, starting at ``index``.

    Returns:
        An infinite iterator of tuples, with the same rows of each array as (N, ...) in its dtype.

    Raises:
        DataError: If the arrays are empty or their row counts differ.

    >>> batches = from_arrays([np.arange(3), np.arange(3) * 10], 2, start=1)
    >>> [array.tolist() for array in next(batches)]
    [[2, 0], [20, 0]]
    """
    if not isinstance(arrays, Sequence):
        raise DataError("arrays must be a tuple or a list, such as (images, labels)")
    sources = [np.asarray(array) for array in arrays]
    lengths = {len(source) if source.ndim else 0 for source in sources}
    if len(lengths) != 1 or 0 in lengths:
        shapes = [source.shape for source in sources]
        raise DataError(
            f"arrays must have the same, nonzero row count, but have the shapes {shapes}"
        )
    sampler = EpochSampler(len(sources[0]), seed if shuffle else None)
    batch_indices = (
        sampler.sample_indices(position, batch_size)
        for position in iterate_batch_positions(batch_size, start, shard)
    )
    return (tuple(source[indices] for source in sources) for indices in batch_indices)
