"""Infers dynamic dimensions by propagating enlarged input shapes through the net.

An input axis is dynamic if shape inference still succeeds, with the same weights, when that axis is
enlarged. Another blob's axis is dynamic if its size then changes.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jcaffe.graph import Node, Plan, Shape
from jcaffe.graph.shape_inference import ShapePropagator
from jcaffe.onnx.lookup import ExportError, get_rule

Axis = tuple[str, int]  # A blob name and an axis index.
Shapes = dict[str, Shape]
SizeTransform = Callable[[int], int]

MAX_SEARCHED_AXES = 9  # With more equal-sized axes, only single axes and the full group are tried.
BATCH_TRANSFORMS: tuple[SizeTransform, ...] = (lambda n: 2 * n,)
# 1536 exceeds any stride and preserves the remainders that a net's branches must share.
SPATIAL_TRANSFORMS: tuple[SizeTransform, ...] = (lambda n: n + 1536, lambda n: 2 * n)
SPATIAL_INCREMENTS = (1, 2, 4, 8, 16, 32, 64, 128)


class DynamicDimension(NamedTuple):
    """Input axes that share one dynamic size, and all blob shapes when that size is enlarged."""

    name: str
    axes: tuple[Axis, ...]
    shapes: Shapes
    is_spatial: bool = False


class DynamicShapes:
    """The dynamic dimensions of a pruned plan."""

    def __init__(self, plan: Plan, *, dynamic_batch: bool, dynamic_size: bool) -> None:
        self.plan = plan
        self._propagator = ShapePropagator(plan)
        self._first_error: Exception | None = None
        self.dimensions = [
            *(self._find_batch_dimensions() if dynamic_batch else ()),
            *(self._find_spatial_dimensions() if dynamic_size else ()),
        ]
        self._data_dependent_shapes = [
            self._infer_data_dependent_shapes(node)
            for node in plan.nodes
            if _has_data_dependent_shape(node)
        ]

    def get_dims(self, blob: str) -> tuple[int | str, ...]:
        """Return a blob's shape, with a name for each dynamic size. Equal names are equal sizes."""
        return tuple(self._get_dim(blob, axis) for axis in range(len(self.plan.shapes[blob])))

    def _get_dim(self, blob: str, axis: int) -> int | str:
        size, unique_name = self.plan.shapes[blob][axis], f"{blob}_{axis}"
        if any(
            shapes.get(blob, self.plan.shapes[blob])[axis] != size
            for shapes in self._data_dependent_shapes
        ):
            return unique_name
        dependencies = [
            dimension for dimension in self.dimensions if dimension.shapes[blob][axis] != size
        ]
        if len(dependencies) != 1:
            return unique_name if dependencies else size
        (dimension,), (first, first_axis) = dependencies, dependencies[0].axes[0]
        if (
            dimension.is_spatial
        ):  # With rounding, a spatial size may equal the input's only at some sizes.
            return dimension.name if (blob, axis) in dimension.axes else unique_name
        is_equal = all(
            s[blob][axis] == s[first][first_axis] for s in (self.plan.shapes, dimension.shapes)
        )
        return dimension.name if is_equal else unique_name

    def choose_check_shapes(self) -> list[Shapes]:
        """Return all blob shapes for small inputs, and for larger ones if any size is dynamic."""
        declared = self._select_inputs(self.plan.shapes)
        batch_axes, spatial_axes = self._get_dynamic_axes(False), self._get_dynamic_axes(True)
        small = _resize_axes(declared, batch_axes, lambda n: min(n, 2))
        first = self._find_first_valid([small], declared)
        larger = [_resize_axes(small, batch_axes, lambda n: n + 1), declared]
        larger += [
            self._select_inputs(dimension.shapes)
            for dimension in self.dimensions
            if not dimension.is_spatial
        ]
        second = self._find_first_valid([shapes for shapes in larger if shapes != first], first)
        if spatial_axes:
            wider = [
                _resize_axes(second, spatial_axes, step.__add__) for step in SPATIAL_INCREMENTS
            ]
            wider += [
                self._select_inputs(dimension.shapes)
                for dimension in self.dimensions
                if dimension.is_spatial
            ]
            second = self._find_first_valid(wider, second)
        runs = [first] if second == first else [first, second]
        return [self._try_infer_shapes(inputs) or {} for inputs in runs]

    def enlarge_batch(self, input_shapes: Shapes) -> Shapes:
        """Validate input shapes, and return them with a larger batch if the net accepts one."""
        for blob, shape in input_shapes.items():
            dims = self.get_dims(blob)
            matches = (isinstance(d, str) or d == n for d, n in zip(dims, shape, strict=True))
            if len(dims) != len(shape) or not all(matches):
                raise ExportError(f'the input "{blob}" has the shape {shape}, but needs {dims}')
        candidates = [
            _resize_axes(input_shapes, self._get_dynamic_axes(False), f)
            for f in (lambda n: n + 1, *BATCH_TRANSFORMS)
        ]
        return self._find_first_valid(candidates, input_shapes)

    def _get_dynamic_axes(self, is_spatial: bool) -> list[Axis]:
        return [
            axis
            for dimension in self.dimensions
            if dimension.is_spatial == is_spatial
            for axis in dimension.axes
        ]

    def _select_inputs(self, shapes: Mapping[str, Shape]) -> Shapes:
        return {blob: shapes[blob] for blob in self.plan.inputs}

    def _find_first_valid(self, candidates: Sequence[Shapes], default: Shapes) -> Shapes:
        return next((inputs for inputs in candidates if self._try_infer_shapes(inputs)), default)

    def _find_batch_dimensions(self) -> Iterator[DynamicDimension]:
        time_first = any(get_rule(node).time_first for node in self.plan.nodes)
        axes = [
            (blob, axis)
            for axis in range(1 + time_first)
            for blob in self.plan.inputs
            if axis < len(self.plan.shapes[blob])
        ]
        groups = list(self._search_axis_groups(axes, BATCH_TRANSFORMS))
        sequences = {blob for group, _ in groups for blob, axis in group if axis == 1}
        names: set[str] = set()
        for group, shapes in groups:
            name = (
                "time" if any(not axis and blob in sequences for blob, axis in group) else "batch"
            )
            name = f"{group[0][0]}_{name}" if name in names else name
            names.add(name)
            yield DynamicDimension(name, group, shapes)

    def _find_spatial_dimensions(self) -> list[DynamicDimension]:
        ranks = {blob: len(self.plan.shapes[blob]) for blob in self.plan.inputs}
        self._first_error, dimensions = None, []
        for from_end, name in ((2, "height"), (1, "width")):
            axes = [(blob, rank - from_end) for blob, rank in ranks.items() if rank >= 4]
            groups = self._search_axis_groups(axes, SPATIAL_TRANSFORMS)
            for i, (group, shapes) in enumerate(groups):
                dimensions.append(
                    DynamicDimension(f"{group[0][0]}_{name}" if i else name, group, shapes, True)
                )
        if not dimensions:
            reason = self._first_error or "no input is an image (N, C, H, W) or a clip"
            raise ExportError(f"height and width cannot be dynamic. At another size: {reason}")
        return dimensions

    def _search_axis_groups(
        self, axes: Sequence[Axis], transforms: Sequence[SizeTransform]
    ) -> Iterator[tuple[tuple[Axis, ...], Shapes]]:
        """Yield the smallest groups of equal-sized axes that can be enlarged together."""
        by_size: dict[int, list[Axis]] = {}
        for blob, axis in axes:
            by_size.setdefault(self.plan.shapes[blob][axis], []).append((blob, axis))
        declared = self._select_inputs(self.plan.shapes)
        for equal_axes in by_size.values():
            counts = (
                range(1, len(equal_axes) + 1)
                if len(equal_axes) <= MAX_SEARCHED_AXES
                else (1, len(equal_axes))
            )
            assigned: set[Axis] = set()
            for group in (
                subset for n in counts for subset in itertools.combinations(equal_axes, n)
            ):
                attempts = (
                    self._try_infer_shapes(_resize_axes(declared, group, transform))
                    for transform in transforms
                )
                if assigned.isdisjoint(group) and (shapes := next(filter(None, attempts), None)):
                    assigned.update(group)
                    yield group, shapes

    def _try_infer_shapes(self, inputs: Shapes) -> Shapes | None:
        """Return all blob shapes for these input shapes, or None if the net rejects them."""
        shapes = dict(inputs)
        for node in self.plan.nodes:
            if not self._try_infer_tops(node, shapes):
                return None
        return shapes

    def _infer_data_dependent_shapes(self, source: Node) -> Shapes:
        """Return the shapes that can be inferred when the ``varies`` axis of ``source`` doubles."""
        axis, shapes = get_rule(source).varies or 0, dict(self.plan.shapes)
        shapes = _resize_axes(shapes, [(top, axis) for top in source.tops], lambda n: 2 * n)
        for node in self.plan.nodes[self.plan.nodes.index(source) + 1 :]:
            self._try_infer_tops(node, shapes)
        return shapes

    def _try_infer_tops(self, node: Node, shapes: Shapes) -> bool:
        """Add a node's top shapes to ``shapes``. Return False if it rejects its bottom shapes."""
        try:
            shapes.update(self._propagator.infer_top_shapes(node, shapes))
        except Exception as error:  # A user's layer may raise any exception type.
            self._first_error = self._first_error or error
            return False
        return True


def _has_data_dependent_shape(node: Node) -> bool:
    return get_rule(node).varies is not None


def _resize_axes(
    shapes: Mapping[str, Shape], axes: Sequence[Axis], transform: SizeTransform
) -> Shapes:
    return {
        blob: tuple(transform(n) if (blob, axis) in axes else n for axis, n in enumerate(shape))
        for blob, shape in shapes.items()
    }
