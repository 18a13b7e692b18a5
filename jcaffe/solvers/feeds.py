"""Batch streams from a net's data layers, from the caller, or from both."""

import itertools
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jcaffe.errors import DataError, describe_value
from jcaffe.net import Inputs, Net
from jcaffe.runtime import data_streams
from jcaffe.runtime.blob_arguments import validate_blob_name

Batches = Inputs | Iterable[Inputs]


def derive_data_seed(key: jax.Array, stream: int = 0) -> int:
    """Return the seed of the training data, or of a test net's data if ``stream`` is positive."""
    return zlib.crc32(np.asarray(jax.random.key_data(key)).astype("<u4").tobytes(), stream)


def generate_batches(
    net: Net,
    user_batches: Batches | None,
    seed: int,
    start: int,
    shards: Sequence[int] = (0,),
    shard_count: int = 1,
) -> Iterator[list[dict[str, Any]]]:
    """Yield one batch for each of ``shards``, for every pass from index ``start``.

    The data layers supply the blobs that ``user_batches`` lacks. A sequence of batches is also
    partitioned among ``shard_count`` shards from position ``start``, so a resume is exact. Images
    from data layers are `RawImages`, which the net transforms on its device.
    """
    if isinstance(user_batches, Mapping):
        user_batches = [user_batches]
    if isinstance(user_batches, Sequence) and user_batches:
        indices = (n * shard_count + shard for n in itertools.count(start) for shard in shards)
        user_stream: Iterator[Any] = (user_batches[index % len(user_batches)] for index in indices)
    else:
        user_stream = itertools.repeat({}) if user_batches is None else _cycle_batches(user_batches)

    readers: dict[int, Iterator[dict[str, Any]]] = {}
    for position in itertools.count(start):
        batches = []
        for shard in shards:
            batch = _copy_batch(net, next(user_stream))
            if shard not in readers and net.inputs.keys() - batch.keys():
                readers[shard] = data_streams.iterate_batches(
                    net.plan, net.root, seed, position, (shard, shard_count), defer_transform=True
                )
            batches.append(next(readers[shard]) | batch if shard in readers else batch)
        yield batches


def validate_first_batch(net: Net, batches: Iterator[Any]) -> Iterator[Any]:
    """Read the first batch, check that it has every required input, and return all batches."""
    first = next(batches)
    check_inputs(net, first)
    return itertools.chain([first], batches)


def check_inputs(net: Net, batch: Inputs) -> None:
    """Raise if a batch from the net's data layers lacks an input that the net reads."""
    consumed = {bottom for node in net.plan.nodes for bottom in node.bottoms} | set(net.outputs)
    for name, blob in net.plan.inputs.items():
        if name not in batch and blob in consumed:
            raise DataError(
                f"{net.definition.source}: in the {net.phase} phase, no data layer outputs "
                f'"{name}". '
                "Add one or, from Python, pass batches= and test_batches= to solve"
            )


def check_batch_entries(net: Net, batch: Inputs) -> None:
    """Raise for an unknown name or for text in a caller's batch, before `jax.jit` rejects it."""
    for name, value in batch.items():
        if name not in net.plan.inputs:
            validate_blob_name(net.plan, name)
        if isinstance(value, str) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
            raise DataError(f'"{name}" in the batch must hold numbers, not text or objects')


def _cycle_batches(batches: Iterable[Any]) -> Iterator[Any]:
    """Iterate over ``batches`` repeatedly. Raise if an iteration yields no batch."""
    count = 0
    while True:
        previous_count = count
        for batch in batches:
            count += 1
            yield batch
        if count == previous_count:
            raise DataError(f"the batches ended after {count}; pass a list or an infinite iterator")


def _copy_batch(net: Net, batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise DataError(
            f"a batch must be a dict with the keys {list(net.inputs)}, not {describe_value(batch)}"
        )
    # The caller may overwrite the array while a device is still reading it.
    copy = {name: x if isinstance(x, jax.Array) else np.array(x) for name, x in batch.items()}
    check_batch_entries(net, copy)
    return copy
