"""Rewrites a plan so that it computes correct values for inputs padded to a larger shape.

Padding the batch needs no change to the plan. Padding the height and width adds a margin below and
to the right of every image. The unpadded sizes are an additional input, and the margin is
overwritten before each layer whose window could read it.

Blobs that always have equal height and width share a grid. Grid 0 is that of the inputs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.graph.axis_analysis import find_mixed_axes
from jcaffe.graph.ir import Node, Plan, Shape, Value, create_node
from jcaffe.graph.names import make_unique_name
from jcaffe.kernels.window import Sizes, Window
from jcaffe.layers.windows import compute_window_areas
from jcaffe.passes.prune import prune_plan
from jcaffe.registry import BoundLayer, WindowRule

# The cost of writing an element to memory and reading it back, in arithmetic operations.
FLOPS_PER_ELEMENT = 16


class ReceptiveField(NamedTuple):
    """Along each axis, pixel ``p`` depends on the inputs' ``p * stride + (-before ... after)``."""

    stride: np.ndarray
    before: np.ndarray
    after: np.ndarray

    def apply_window(self, window: Window) -> "ReceptiveField":
        """The receptive field after ``window`` is applied to this blob."""
        low = np.array([low for low, _ in window.pad])
        high = np.array(window.extent) - 1 - low
        stride, before, after = self
        return ReceptiveField(stride * window.stride, before + low * stride, after + high * stride)


class PaddedPlan:
    """A pruned plan, split into a ``prefix`` that takes padded inputs and a ``suffix``.

    With ``spatial``, the height and the width may be padded as well as the batch. A layer that is
    not known to support padding is in ``suffix``, as is every layer that depends on it.
    """

    def __init__(self, plan: Plan, spatial: bool) -> None:
        self._plan, self.spatial = plan, spatial
        largest_shape = max((plan.shapes[blob] for blob in plan.inputs), key=math.prod, default=())
        fed = [
            blob
            for blob in plan.inputs
            if self._matches_padded_axes(plan.shapes[blob], largest_shape)
        ]
        self._batch = largest_shape[0] if largest_shape else 0
        # A blob whose height and width do not follow the inputs' has the grid None.
        self.grids: dict[str, int | None] = dict.fromkeys(fed, 0 if spatial else None)
        self.receptive_fields = dict.fromkeys(
            fed, ReceptiveField(*np.array([[1, 1], [0, 0], [0, 0]]))
        )
        self.grid_strides = [np.ones(2, int)]
        self.is_local = spatial  # Whether every blob's pixels depend on nearby pixels only.
        self._resizes: list[tuple[int, Callable[[Sizes], Sizes]]] = []
        self._constraints: set[tuple[int, int, Sizes | None]] = set()
        self._flops_per_pixel: dict[int | None, float] = {}
        self._values = dict(plan.values)
        self._nodes: list[Node] = []
        # The input that holds the unpadded sizes.
        self.sizes_blob = make_unique_name("(sizes)", plan.shapes)

        suffix_nodes = [node for node in plan.nodes if not self._add_node(node)]
        read = {*plan.outputs, *(bottom for node in suffix_nodes for bottom in node.bottoms)}
        outputs = tuple(sorted(read.intersection(self.grids).difference(fed)))
        self._values[self.sizes_blob] = Value((len(self.grid_strides), 2))
        padded_plan = dataclasses.replace(plan, nodes=tuple(self._nodes), values=self._values)
        self.prefix = prune_plan(padded_plan, (), outputs)
        self.fed = [blob for blob in self.prefix.inputs if blob != self.sizes_blob]
        suffix = dataclasses.replace(plan, nodes=tuple(suffix_nodes))
        self.suffix = prune_plan(suffix, (), plan.outputs, keep_sink_nodes=True)
        total = sum(estimate_node_flops(plan, node) for node in plan.nodes)
        self.is_worthwhile = (
            bool(outputs)
            and 2 * sum(estimate_node_flops(plan, node) for node in suffix_nodes) < total
        )
        self.get_grid_sizes = functools.lru_cache(1024)(self._compute_grid_sizes)

    def _matches_padded_axes(self, shape: Shape, largest_shape: Shape) -> bool:
        if self.spatial:
            return len(shape) == 4 and (shape[0], *shape[2:]) == (
                largest_shape[0],
                *largest_shape[2:],
            )
        return bool(shape) and shape[:1] == largest_shape[:1]

    def _add_node(self, node: Node) -> bool:
        """Add ``node`` to the prefix if it supports padding, and return whether it does."""
        plan = self._plan
        mixed = find_mixed_axes(plan, node) if self.grids.keys() >= set(node.bottoms) else None
        tops = [plan.shapes[top] for top in node.tops]
        if mixed is None or 0 in mixed or any(top[:1] != (self._batch,) for top in tops):
            return False
        grids = [self.grids[bottom] for bottom in node.bottoms]
        if all(grid is None for grid in grids):
            self._nodes.append(node)
            self.grids.update(dict.fromkeys(node.tops))
        elif any(len(top) != 4 for top in tops):
            return False
        elif (
            mixed.isdisjoint((2, 3))
            and grids[0] is not None
            and all(
                (grid is None) == (plan.shapes[bottom][2:] == ())
                for grid, bottom in zip(grids, node.bottoms, strict=True)
            )
        ):
            self._add_pixelwise(node)
        elif None in grids or len(tops) != 1 or not (rule := _find_built_window(plan, node)):
            return False
        elif rule.kind == "crop" and mixed >= {2, 3}:
            self._add_crop(node, rule.window)
        elif rule.kind != "crop" and len(grids) == 1:
            self._add_windowed(node, rule)
        else:
            return False
        for top in node.tops[:1]:
            grid, shape = self.grids[top], plan.shapes[top]
            pixel_count = self._batch * (1 if grid is None else math.prod(shape[2:]))
            self._flops_per_pixel[grid] = self._flops_per_pixel.get(grid, 0) + estimate_node_flops(
                plan, node
            ) / max(pixel_count, 1)
        return True

    def _add_pixelwise(self, node: Node) -> None:
        grids = {b: grid for b in node.bottoms if (grid := self.grids[b]) is not None}
        first = self.grids[node.bottoms[0]] or 0
        self._constraints.update((first, grid, None) for grid in grids.values() if grid != first)
        strides, befores, afters = np.stack(
            [self.receptive_fields[bottom] for bottom in grids], axis=1
        )
        self.is_local &= bool((strides == strides[0]).all())
        self._append_node(node, first, ReceptiveField(strides[0], befores.max(0), afters.max(0)))

    def _add_crop(self, node: Node, window: Window) -> None:
        source, reference = (self.grids[bottom] or 0 for bottom in node.bottoms)
        self._constraints.add((source, reference, tuple(-low for low, _ in window.pad)))
        self.is_local = False
        self._append_node(node, reference, self.receptive_fields[node.bottoms[1]])

    def _add_windowed(self, node: Node, rule: WindowRule) -> None:
        call, (bottom,), (top,) = node.call, node.bottoms, node.tops
        grid: int | None = self.grids[bottom] or 0
        window, value = rule.window, rule.fill
        is_identity = window == Window((1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))
        is_pointwise = is_identity and rule.kind != "global"
        # A window that cannot read the margin needs the mask too: Winograd convolution mixes all
        # the pixels of a tile, and the margin may hold any value. The inputs' margin is already 0.
        if not is_pointwise and (value or bottom not in self._plan.inputs):
            masked = make_unique_name(f"{bottom}(margin {value})", self._plan.shapes)
            if masked not in self._values:
                self._values[masked] = self._values[bottom]
                self._nodes.append(
                    create_node(
                        masked, _mask_margin, (bottom, self.sizes_blob), masked, (grid, value)
                    )
                )
            node = dataclasses.replace(node, bottoms=(masked,))
        if rule.is_average:
            unscaled = make_unique_name(f"{top}(unscaled)", self._plan.shapes)
            self._values[unscaled] = self._values[top]
            self._nodes.append(dataclasses.replace(node, tops=(unscaled,)))
            bottoms = (unscaled, *node.bottoms, self.sizes_blob)
            node = create_node(unscaled, _rescale_average_pool, bottoms, top, (grid, call))

        field = self.receptive_fields[bottom].apply_window(window)
        self.is_local &= rule.kind == "sliding"
        if rule.kind == "global":
            grid = None
        elif not is_pointwise:
            self._resizes.append((grid or 0, functools.partial(_compute_top_size, call)))
            self.grid_strides.append(field.stride)
            grid = len(self._resizes)
        self._append_node(node, grid, field)

    def _append_node(self, node: Node, grid: int | None, field: ReceptiveField) -> None:
        self._nodes.append(node)
        self.grids.update(dict.fromkeys(node.tops, grid))
        self.receptive_fields.update(dict.fromkeys(node.tops, field))

    def _compute_grid_sizes(self, size: Sizes) -> tuple[Sizes, ...] | None:
        """Each grid's (H, W) for inputs of ``size``, or None if a layer rejects its bottoms."""
        sizes = [size]
        try:
            for parent, resize in self._resizes:
                sizes.append(resize(sizes[parent]))
        except ValueError:
            return None
        for first, second, offsets in self._constraints:
            margin = np.subtract(sizes[first], sizes[second])
            if margin.any() if offsets is None else (margin < offsets).any():
                return None
        return tuple(sizes) if min(map(min, sizes)) > 0 else None

    def get_input_size(self, shapes: Mapping[str, Shape]) -> Sizes | None:
        """The inputs' (N, H, W), or None if the prefix rejects them.

        H and W are 1 unless ``spatial``.
        """
        input_sizes = set()
        for blob in self.fed:
            shape, built = shapes[blob], self._plan.shapes[blob]
            fixed_axes = slice(1, 2 if self.spatial else None)
            if len(shape) != len(built) or shape[fixed_axes] != built[fixed_axes]:
                return None
            input_sizes.add((shape[0], *(shape[2:] if self.spatial else (1, 1))))
        size = input_sizes.pop() if len(input_sizes) == 1 else (0,)
        return size if size[0] and self.get_grid_sizes(size[1:]) else None

    def compute_shape(self, blob: str, size: Sizes) -> Shape:
        """The shape of a blob of the prefix, for inputs whose ``size`` is (N, H, W)."""
        grid, built, sizes = (
            self.grids[blob],
            self._plan.shapes[blob],
            self.get_grid_sizes(size[1:]),
        )
        assert sizes
        return (size[0], *built[1:]) if grid is None else (size[0], built[1], *sizes[grid])

    def estimate_flops(self, size: Sizes) -> float:
        """The approximate operation count of the prefix, for inputs of (N, H, W)."""
        sizes = self.get_grid_sizes(size[1:])
        if sizes is None:
            return 0
        grid_flops = (
            flops * (1 if grid is None else math.prod(sizes[grid]))
            for grid, flops in self._flops_per_pixel.items()
        )
        return size[0] * sum(grid_flops)


def estimate_node_flops(plan: Plan, node: Node) -> int:
    """The approximate operation count of ``node``, at the build-time shapes."""
    element_count = sum(math.prod(plan.shapes[top]) for top in node.tops)
    kernels = (ref.shape[1:] for ref in node.parameter_refs if len(ref.shape) > 1)
    rule = _find_built_window(plan, node)
    is_transposed = rule and rule.kind == "transposed"  # Its kernel is applied once per input.
    use_count = math.prod(plan.shapes[node.bottoms[0]]) if is_transposed else element_count
    return FLOPS_PER_ELEMENT * element_count + 2 * use_count * sum(map(math.prod, kernels))


def _find_built_window(plan: Plan, node: Node) -> WindowRule | None:
    return node.call.find_window(plan.shapes[node.bottoms[0]][2:]) if node.bottoms else None


def _get_window_rule(call: BoundLayer, size: Sizes) -> WindowRule:
    if (rule := call.find_window(size)) is None:
        raise ValueError(f"def_window of {call.layer.type} returns None for the size {size}")
    return rule


def _compute_top_size(call: BoundLayer, size: Sizes) -> Sizes:
    return _get_window_rule(call, size).compute_top_size(size)


def _mask_margin(
    cfg: tuple[int, float], params: Any, xs: Any, *, channel_axis: int = 1
) -> jax.Array:
    """``x`` with ``value`` in its margin."""
    (grid, value), (x, sizes) = cfg, xs
    height, width = _get_spatial_size(x, channel_axis)
    is_valid = (np.arange(height)[:, None] < sizes[grid, 0]) & (np.arange(width) < sizes[grid, 1])
    return jnp.where(_broadcast_over_channels(is_valid, channel_axis), x, value)


def _rescale_average_pool(
    cfg: tuple[int, BoundLayer], params: Any, xs: Any, *, channel_axis: int = 1
) -> jax.Array:
    """Rescale AVE pooling's ``y`` from the divisors of the padded size to those of the unpadded."""
    (grid, call), (y, x, sizes) = cfg, xs
    size = _get_spatial_size(x, channel_axis)
    window = _get_window_rule(call, size).window
    axes = zip(*window[:3], sizes[grid], _get_spatial_size(y, channel_axis), strict=True)
    rows, columns = (
        jnp.clip(n + 2 * low - s * np.arange(out), 1, k) for k, s, (low, _), n, out in axes
    )
    return y * _broadcast_over_channels(
        compute_window_areas(window, size) / jnp.outer(rows, columns), channel_axis
    )


def _get_spatial_size(x: jax.Array, channel_axis: int) -> Sizes:
    return x.shape[2:] if channel_axis == 1 else x.shape[1:3]


def _broadcast_over_channels(image: jax.Array, channel_axis: int) -> jax.Array:
    return image if channel_axis == 1 else image[..., None]
