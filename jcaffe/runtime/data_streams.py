"""Combines the iterators of a plan's data layers into one stream of batches."""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jcaffe import registry
from jcaffe.data.prefetching import Prefetched, prefetch
from jcaffe.errors import DataError, add_error_location
from jcaffe.graph.ir import Node, Plan


def iterate_batches(
    plan: Plan,
    root: Path,
    seed: int,
    start: int,
    shard: tuple[int, int],
    *,
    defer_transform: bool = False,
) -> Prefetched[dict[str, Any]]:
    """Iterate over the data layers' batches, by top name. The caller supplies an Input's tops.

    Sources are opened immediately, so that a missing one raises here, and are then read on a
    thread. With ``defer_transform``, Data and ImageData layers yield `RawImages` instead of float32
    images.
    """
    streams = []
    for node in plan.nodes:
        if node.layer.data:
            layer_seed = zlib.crc32(f"{seed} {node.name}".encode())
            options = {"root": root, "seed": layer_seed, "start": start, "shard": shard}
            with add_error_location(node.location, DataError):
                stream = _open_layer(node, defer_transform, options)
            if stream is not None:
                streams.append((node, stream))

    def read_batches() -> Iterator[dict[str, Any]]:
        while True:
            batch: dict[str, Any] = {}
            for node, stream in streams:
                with add_error_location(node.location, DataError):
                    arrays = next(stream, None)
                    if arrays is None:
                        raise DataError("its iterator ended; a data layer must repeat for ever")
                # Data may omit the label top.
                batch.update(zip(node.spec.top, arrays, strict=False))
            yield batch

    return prefetch(read_batches())


def _open_layer(
    node: Node, defer_transform: bool, options: dict[str, Any]
) -> Iterator[tuple[Any, ...]] | None:
    function = node.layer.forward
    if defer_transform and "defer_transform" in registry.get_keywords(function):
        options = options | node.call.keywords
        return registry.invoke_hook(function, node.cfg, defer_transform=True, **options)
    return registry.open_batches(node.call, tops=node.spec.top, **options)
