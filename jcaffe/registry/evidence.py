"""What a net and its weights file reveal about the fork that a layer was written for.

Forks give one type name to layers that compute different results. Each is an engine of that type,
and the default layer's ``select_engine`` chooses among them from an `Evidence`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jcaffe.formats import StoredLayer
from jcaffe.schema import LayerParameter

Shape = tuple[int, ...]


class StoredEvidence:
    """The layer types and blob shapes in a weights file, without its values."""

    def __init__(self, layers: Iterable[StoredLayer] = ()) -> None:
        self.types: set[str] = set()
        self.shapes: dict[str, tuple[Shape, ...]] = {}
        for layer in layers:
            self.types.add(layer.type)
            if not self.shapes.get(layer.name):
                self.shapes[layer.name] = tuple(blob.data.shape for blob in layer.blobs)


@dataclasses.dataclass(frozen=True)
class NetEvidence:
    """The evidence that all layers of a net share. ``layers`` includes those of other phases."""

    layers: Sequence[LayerParameter]
    phase: str
    stored: StoredEvidence

    @functools.cached_property
    def types(self) -> frozenset[str]:
        """The layer types in the definition."""
        return frozenset(spec.type for spec in self.layers)

    @functools.cached_property
    def blocks(self) -> dict[type, list[Any]]:
        """The config blocks in the definition, by class."""
        blocks: dict[type, list[Any]] = {}
        for spec in self.layers:
            for block in spec.blocks:
                blocks.setdefault(type(block), []).append(block)
        return blocks

    def has_type(self, *types: str) -> bool:
        """Whether the definition, or the net that saved the weights, has one of these types."""
        return any(name in self.types or name in self.stored.types for name in types)

    def find_readers(self, blob: str) -> list[LayerParameter]:
        """The layers that have ``blob`` as a bottom."""
        return [spec for spec in self.layers if blob in spec.bottom]

    def iterate_upstream(self, blob: str) -> Iterator[LayerParameter]:
        """The layers that ``blob`` is computed from, last first."""
        needed = {blob}
        for spec in reversed(self.layers):
            if not needed.isdisjoint(spec.top):
                needed.update(spec.bottom)
                yield spec


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The argument of a layer's ``select_engine``.

    Attributes:
        spec: The layer's definition, whose bottom and top counts are not yet validated.
        net: The rest of the net, and its weights file.
        bottom_shapes: The shape of each bottom.
        estimate_offsets: Returns the row and column of bottom 0 on which the first pixel of
            bottom 1 lies, or raises `ValueError` if no crop aligns them.
    """

    spec: LayerParameter
    net: NetEvidence
    bottom_shapes: tuple[Shape, ...]
    estimate_offsets: Callable[[], tuple[int, ...]]

    @property
    def blob_shapes(self) -> tuple[Shape, ...] | None:
        """The shapes of the layer's stored blobs, or None if no file has this layer."""
        inline = tuple(blob.shape for blob in self.spec.blobs)
        return self.net.stored.shapes.get(self.spec.name, inline or None)

    def create_ambiguity_error(self, reason: str, **engines: str) -> ValueError:
        """Create the error for a layer whose engine cannot be inferred.

        Args:
            reason: Why the evidence is ambiguous.
            **engines: A description of each candidate, by engine name.

        Returns:
            The error, for the caller to raise.
        """
        layer_type = self.spec.type
        options = "; ".join(f'"{name}" for {description}' for name, description in engines.items())
        return ValueError(
            f"forks differ in what {layer_type} computes, and nothing identifies the fork: "
            f'{reason}. Choose an engine with engines={{"{layer_type}": NAME}}, with '
            f"--engine {layer_type}=NAME or, in a pycaffe or dnn script, with "
            f'jcaffe.registry.prefer("{layer_type}", NAME): {options}'
        )
