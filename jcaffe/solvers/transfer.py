"""Copies batches to the devices, on a thread and ahead of the steps that read them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jcaffe.data.prefetching import Prefetched, prefetch
from jcaffe.errors import DataError
from jcaffe.solvers.replicas import AXIS, Replicas

T = TypeVar("T")

PREFETCH_DEPTH = 2


def join_shards(
    replicas: Replicas, shards: Sequence[Mapping[str, Any]], axis: int = 0
) -> dict[str, Any]:
    """Combine one batch per local device into a batch that is sharded along ``axis``."""
    if replicas.mesh is None or replicas.count == 1:
        return dict(shards[0])
    sharding = NamedSharding(replicas.mesh, PartitionSpec(*[None] * axis, AXIS))
    devices = list(replicas.mesh.devices[replicas.local])

    def join_arrays(*parts: Any) -> Any:
        shape = list(parts[0].shape)
        if len(shape) == axis:  # A scalar blob has no axis to divide.
            return parts[0]
        shape[axis] *= replicas.count
        arrays = jax.device_put(list(parts), devices)
        return jax.make_array_from_single_device_arrays(tuple(shape), sharding, arrays)

    return jax.tree.map(join_arrays, *map(dict, shards))


def check_shards(shards: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    """Return ``shards``. Raise if the shape of a blob differs between them."""
    for name in shards[0] if len(shards) > 1 else ():
        if len(shapes := {shard[name].shape for shard in shards}) > 1:
            raise DataError(f'"{name}" needs one shape on every device, not {sorted(shapes)}')
    return shards


def prefetch_to_device(batches: Iterator[T], device: Any) -> Prefetched[T]:
    """Return ``batches``, with their NumPy arrays copied to ``device`` ahead of use."""
    # These settings are thread-local. The arrays are not committed to the device, because `jit`
    # would compile again once that had made its other arguments committed too.
    is_x64 = jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def copy_batches() -> Iterator[T]:
        with jax.default_device(device), jax.enable_x64(is_x64):
            for batch in batches:
                yield jax.tree.map(_put_numpy_array, batch)

    return prefetch(copy_batches(), PREFETCH_DEPTH)


def _put_numpy_array(leaf: Any) -> Any:
    return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf
