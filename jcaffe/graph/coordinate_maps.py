"""Maps each blob's pixels to input coordinates, from which aligning crops derive offsets."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from jcaffe.graph.axis_analysis import find_mixed_axes
from jcaffe.graph.ir import Node, Plan, Value
from jcaffe.kernels.window import Window


class AxisMap(NamedTuple):
    """Along one axis, pixel ``p`` of a blob is centred on ``scale * p + shift`` of another."""

    scale: Fraction = Fraction(1)
    shift: Fraction = Fraction(0)

    def compose(self, inner: "AxisMap") -> "AxisMap":
        """The composition that applies ``inner`` first."""
        return AxisMap(self.scale * inner.scale, self.scale * inner.shift + self.shift)

    def invert(self) -> "AxisMap":
        """The inverse map."""
        return AxisMap(1 / self.scale, -self.shift / self.scale)


def compute_window_map(kernel: int, stride: int = 1, pad: int = 0, dilation: int = 1) -> AxisMap:
    """The map from a convolution's or pooling's top to its bottom.

    A deconvolution has the inverse map.

    >>> compute_window_map(kernel=3, pad=1) == AxisMap()
    True
    """
    return AxisMap(Fraction(stride), Fraction(dilation * (kernel - 1), 2) - pad)


class _Grid(NamedTuple):
    """The maps of height and width, from a blob to the earliest one that it can be traced to."""

    origin: str
    maps: tuple[AxisMap, ...] = (AxisMap(), AxisMap())

    def map_to(self, other: "_Grid") -> list[AxisMap]:
        """The maps from this blob to ``other``, which must have the same origin."""
        return [a.invert().compose(b) for a, b in zip(other.maps, self.maps, strict=True)]


def _propagate_grids(grids: dict[str, _Grid], node: Node, maps: Sequence[AxisMap]) -> None:
    """Record the grids of the node's tops, given the ``maps`` from them to its bottom."""
    for i, top in enumerate(node.tops if maps else ()):
        bottom = node.bottoms[i if node.layer.pairwise else 0]
        source = grids.get(bottom, _Grid(bottom))
        grids[top] = _Grid(source.origin, tuple(map(AxisMap.compose, source.maps, maps)))


class BlobAligner:
    """Aligns the blobs of a net during its construction, in which ``values`` grows.

    It follows only layers whose coordinate map is independent of the size, so its offsets hold for
    any input. All inputs share one grid, as an image and its labels do.

    With ``is_heuristic``, it follows every layer that preserves the size, and treats separate
    inputs as unrelated, as HED's Crop does. That estimates the fork's result.
    """

    def __init__(self, values: Mapping[str, Value], *, is_heuristic: bool = False) -> None:
        self._is_heuristic = is_heuristic
        self._plan = Plan((), values, {}, ())
        self._grids: dict[str, _Grid] = {}
        self._pending_nodes: list[Node] = []

    def add_node(self, node: Node) -> None:
        """Queue a node. It is processed lazily, since most nets never need offsets."""
        self._pending_nodes.append(node)

    def compute_offsets(self, bottoms: Sequence[str]) -> tuple[int, ...]:
        """The row and column of bottom 0 that correspond to the first pixel of bottom 1."""
        for node in self._pending_nodes:
            if node.layer.data and not self._is_heuristic:
                self._grids.update(dict.fromkeys(node.tops, _Grid("")))
            elif maps := _find_node_maps(self._plan, node, self._is_heuristic):
                _propagate_grids(self._grids, node, maps)
        self._pending_nodes.clear()
        source, reference = (self._grids.get(bottom, _Grid(bottom)) for bottom in bottoms[:2])
        if source.origin != reference.origin:
            raise ValueError(
                "its bottoms cannot be aligned, because the coordinate map of "
                f'"{source.origin or reference.origin}" is unknown. Use a Crop with offsets'
            )
        maps = reference.map_to(source)
        for dimension, (scale, shift) in zip(("height", "width"), maps, strict=True):
            if scale != 1:
                raise ValueError(
                    f"in {dimension}, a pixel of bottom 1 spans {scale} of bottom 0, not 1"
                )
            if shift < 0 or shift.denominator != 1:
                raise ValueError(
                    f"in {dimension}, bottom 1 starts at pixel {float(shift):g} of bottom 0, which "
                    "must be a non-negative integer"
                )
        return tuple(int(axis_map.shift) for axis_map in maps)


def _find_node_maps(plan: Plan, node: Node, is_heuristic: bool) -> Sequence[AxisMap]:
    """The maps from the node's top to its bottom, or an empty tuple if they are unknown.

    With ``is_heuristic``, any layer that preserves the size has the identity map.
    """
    if not node.bottoms or not node.tops:
        return ()
    bottom, top = plan.shapes[node.bottoms[0]], plan.shapes[node.tops[0]]
    if len(bottom) != 4 or len(top) != 4:
        return ()
    rule = node.call.find_window(bottom[2:])
    if rule and (is_heuristic or rule.kind != "global"):
        maps = _compute_window_maps(rule.window)
        return [axis_map.invert() for axis_map in maps] if rule.kind == "transposed" else maps
    return (
        [AxisMap()] * 2
        if bottom[2:] == top[2:] and (is_heuristic or _preserves_coordinates(plan, node))
        else ()
    )


def _preserves_coordinates(plan: Plan, node: Node) -> bool:
    """Whether a node that preserves the size at build time has the identity map."""
    if node.layer.elementwise or node.layer.preserves_positions:
        return True
    if node.layer.mixed_axes is None:  # Without a declaration, in-place use is the only evidence.
        return node.spec.top[:1] == node.spec.bottom[:1]
    mixed = find_mixed_axes(plan, node)
    return mixed is not None and mixed.isdisjoint((2, 3))


def _compute_window_maps(window: Window) -> list[AxisMap]:
    return [compute_window_map(k, s, low, d) for k, s, (low, _), d in zip(*window, strict=True)]
