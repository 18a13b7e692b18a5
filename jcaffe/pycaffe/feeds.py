"""Data layers, which fill their tops at the start of each forward pass."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jcaffe.errors import DataError, add_error_location
from jcaffe.graph.ir import Node
from jcaffe.layers.data.dummy import find_constant_tops
from jcaffe.layers.data.memory import iterate_batches
from jcaffe.layers.python import Blob
from jcaffe.net import Net
from jcaffe.pycaffe import settings
from jcaffe.runtime import data_streams


class Feed:
    """Fills the tops of one data layer. The first forward pass opens its source."""

    def __init__(self, net: Net, node: Node, tops: Sequence[Blob]) -> None:
        self.node, self._tops = node, dict(zip(node.spec.top, tops, strict=True))
        plan = dataclasses.replace(net.plan, nodes=(node,))
        self._open_batches = functools.partial(
            data_streams.iterate_batches, plan, net.root, settings.generate_seed()
        )
        self._batches: Iterator[dict[str, np.ndarray]] | None = None
        if node.layer.type == "Input":
            self._tops = {}
        elif node.layer.type == "DummyData":
            first_batch, is_constant = (
                next(self._open_batches(0, (0, 1))),
                find_constant_tops(node.cfg, len(tops)),
            )
            for name in itertools.compress(node.spec.top, is_constant):
                _write_blob(self._tops.pop(name), first_batch[name])

    def forward(self) -> None:
        """Write the next batch to the tops."""
        if not self._tops:
            return
        if self._batches is None:
            if self.node.layer.type == "MemoryData":
                raise DataError(
                    f"{self.node.location}: call set_input_arrays() before the first pass"
                )
            self._batches = self._open_batches(0, (0, 1))
        batch = next(self._batches)
        for name, blob in self._tops.items():
            _write_blob(blob, batch[name])

    def set_arrays(self, data: Any, labels: Any) -> None:
        """Set a MemoryData layer's arrays. They are not copied, so later writes are visible."""
        with add_error_location(self.node.location, DataError):
            batches = iterate_batches(self.node.cfg, np.asarray(data), np.asarray(labels))
        self._batches = (dict(zip(self._tops, batch, strict=True)) for batch in batches)


def _write_blob(blob: Blob, array: np.ndarray) -> None:
    blob.dims = array.shape
    blob.values.write(np.array(array, np.float32))
