"""Infers the shapes of a plan's data layers, and of all its blobs for other inputs."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jcaffe import registry
from jcaffe.errors import DataError, add_error_location
from jcaffe.graph.ir import Node, Plan, Shape
from jcaffe.graph.type_inference import infer_types
from jcaffe.registry import BoundLayer, invoke_hook

MAX_CACHED_SHAPES = 4096

Shapes = dict[str, Shape]


def recompute_top_shapes(node: Node, bottoms: Sequence[Shape]) -> tuple[Shape, ...]:
    """The node's top shapes for ``bottoms``. Raises `ValueError` if its weights do not match."""
    _, blobs, tops = infer_types(
        node.call, tuple(jax.ShapeDtypeStruct(shape, "float32") for shape in bottoms)
    )
    for ref in node.saved_refs:
        if blobs[ref.name].shape != ref.shape:
            raise ValueError(
                f'bottoms of {", ".join(map(str, bottoms))} need a "{ref.name}" of '
                f"{blobs[ref.name].shape}, but it is {ref.shape}"
            )
    return tuple(top.shape for top in tops)


class ShapePropagator:
    """Infers a plan's shapes for other inputs. Raises `NetError` if a layer rejects its bottoms."""

    def __init__(self, plan: Plan) -> None:
        self._built_shapes = plan.shapes
        self._infer = functools.lru_cache(MAX_CACHED_SHAPES)(recompute_top_shapes)
        self._equivalent_nodes: dict[Any, Node] = {}  # Deep nets repeat their layers.

    def infer_top_shapes(self, node: Node, known: Mapping[str, Shape]) -> dict[str, Shape]:
        """The shapes of the node's tops, given those of its bottoms in ``known``."""
        bottoms, built = tuple(known[blob] for blob in node.bottoms), self._built_shapes
        if bottoms == tuple(built[blob] for blob in node.bottoms):
            return {top: built[top] for top in node.tops}
        signature = node.call.signature, tuple(ref.shape for ref in node.saved_refs)
        with add_error_location(node.location):
            tops = self._infer(self._equivalent_nodes.setdefault(signature, node), bottoms)
        return dict(zip(node.tops, tops, strict=True))

    def propagate_shapes(self, nodes: Iterable[Node], known: Mapping[str, Shape]) -> Shapes:
        """``known``, with the shapes of the tops of ``nodes``."""
        shapes = dict(known)
        for node in nodes:
            shapes.update(self.infer_top_shapes(node, shapes))
        return shapes


def infer_data_shapes(
    call: BoundLayer, tops: tuple[str, ...], overrides: Mapping[str, Shape], root: Path
) -> tuple[Shape, ...]:
    """A data layer's top shapes.

    Those in ``overrides`` take precedence, and make the source optional.
    """
    if all(top in overrides for top in tops):
        return tuple(overrides[top] for top in tops)
    batch = next((overrides[top][:1] for top in tops if top in overrides), None)
    try:
        source_shapes = _read_source_shapes(call, tops, root)
    except (OSError, DataError) as error:
        if batch is None:
            raise DataError(
                f"{error}. To open the net without its data, give the shape of "
                f'"{tops[0]}" with shapes= or --shape'
            ) from error
        source_shapes = [batch] * len(tops)  # One label for each item.
    return tuple(
        overrides.get(top, (*batch, *shape[1:]) if batch and shape else shape)
        for top, shape in zip(tops, source_shapes, strict=True)
    )


def _read_source_shapes(call: BoundLayer, tops: tuple[str, ...], root: Path) -> list[Shape]:
    arguments: dict[str, Any] = {"tops": tops, "root": root, "seed": 0}
    if call.layer.shapes:
        declared = invoke_hook(call.layer.shapes, call.cfg, (), **call.keywords, **arguments)
        return [tuple(shape) for shape in declared][: len(tops)]
    first_batch = next(registry.open_batches(call, **arguments) or iter(()), None)
    if first_batch is None:
        raise DataError("the source has no batches")
    return [array.shape for array in first_batch]
