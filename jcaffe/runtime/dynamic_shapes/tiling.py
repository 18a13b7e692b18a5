"""Runs inputs of any size through a program of one size, by padding or tiling them.

A large batch is split into chunks. A large image is split into overlapping tiles, if each output
pixel has a bounded receptive field. Outputs whose field crosses a tile's edge are taken from the
adjacent tile.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jcaffe.kernels.window import Sizes
from jcaffe.runtime.dynamic_shapes.input_padding import PaddedPlan

Arrays = dict[str, np.ndarray]


class TileSchedule:
    """The tiles of shape ``bucket`` that cover inputs of ``size``. Both are (N, H, W)."""

    def __init__(self, padded_plan: PaddedPlan, size: Sizes, bucket: Sizes) -> None:
        self.padded_plan, self.size, self.bucket = padded_plan, size, bucket
        steps = (bucket[0], *_compute_tile_steps(padded_plan, size[1:], bucket[1:]))
        axes = zip(size, bucket, steps, strict=True)
        self._starts = [range(0, max(n - tile, 0) + step, step) for n, tile, step in axes]
        self.flops = math.prod(map(len, self._starts)) * padded_plan.estimate_flops(bucket)

    def run_tiles(self, program: Callable[[Arrays], Mapping[str, Any]], inputs: Arrays) -> Arrays:
        """The outputs of the prefix, where ``program`` computes them for one tile."""
        padded_plan = self.padded_plan
        origins = list(itertools.product(*self._starts))
        # Dispatch is asynchronous: the device computes one tile while the next is extracted.
        results = [program(self._extract_tile(inputs, origin)) for origin in origins]
        outputs = {}
        for blob in padded_plan.prefix.outputs:
            shape = padded_plan.compute_shape(blob, self.size)
            output = outputs[blob] = np.empty(shape, np.float32)
            tile_slices = itertools.product(*self._compute_slices(blob, shape))
            for result, slice_pairs in zip(results, tile_slices, strict=True):
                target, source = zip(*slice_pairs, strict=True)
                output[self._make_index(blob, target)] = np.asarray(result[blob])[
                    self._make_index(blob, source)
                ]
        return outputs

    def _make_index(self, blob: str, slices: tuple[slice, ...]) -> tuple[slice, ...]:
        items, *pixels = slices
        return (items,) if self.padded_plan.grids[blob] is None else (items, slice(None), *pixels)

    def _extract_tile(self, inputs: Arrays, origin: Sizes) -> Arrays:
        padded_plan, tile = self.padded_plan, {}
        box = tuple(slice(start, start + n) for start, n in zip(origin, self.bucket, strict=True))
        for blob in padded_plan.fed:
            region = inputs[blob][self._make_index(blob, box)]
            tile[blob] = np.zeros(padded_plan.compute_shape(blob, self.bucket), np.float32)
            tile[blob][tuple(map(slice, region.shape))] = region
        if padded_plan.sizes_blob in padded_plan.prefix.inputs:
            offsets = np.floor_divide(origin[1:], padded_plan.grid_strides)
            remaining_sizes = np.array(padded_plan.get_grid_sizes(self.size[1:])) - offsets
            tile[padded_plan.sizes_blob] = remaining_sizes.astype(np.float32)
        return tile

    def _compute_slices(self, blob: str, shape: Sizes) -> list[list[tuple[slice, slice]]]:
        """For each axis and tile: a slice of the blob, and the tile's slice that fills it."""
        axes = [(shape[0], 1, 0), (1, 1, 0), (1, 1, 0)]
        if self.padded_plan.grids[blob] is not None:
            strides, before, _ = self.padded_plan.receptive_fields[blob]
            axes[1:] = zip(shape[2:], strides, -(-before // strides), strict=True)
        tile_slices = []
        for starts, (length, stride, invalid_count) in zip(self._starts, axes, strict=True):
            origins = [start // stride for start in starts]
            edges = [0, *(min(origin + invalid_count, length) for origin in origins[1:]), length]
            spans = zip(origins, itertools.pairwise(edges), strict=True)
            tile_slices.append([(slice(a, b), slice(a - o, b - o)) for o, (a, b) in spans])
        return tile_slices


def _compute_tile_steps(padded_plan: PaddedPlan, size: Sizes, tile: Sizes) -> Sizes:
    """The largest strides between tiles that leave no gap between their valid outputs."""
    if size[0] <= tile[0] and size[1] <= tile[1]:
        return tile
    assert padded_plan.is_local
    fields = [padded_plan.receptive_fields[blob] for blob in padded_plan.prefix.outputs]
    stride, before, after = np.stack(fields, axis=1)
    valid_count = (np.subtract(tile, 1) - after) // stride + 1 + -before // stride
    period = np.lcm.reduce(stride)
    steps = (valid_count * stride).min(axis=0) // period * period
    return tuple(
        np.where(np.greater(size, tile), np.minimum(steps, tile // period * period), tile).tolist()
    )


def compute_tile_overlap(padded_plan: PaddedPlan) -> int:
    """The maximum overlap that adjacent tiles need, in pixels."""
    fields = [padded_plan.receptive_fields[blob] for blob in padded_plan.prefix.outputs]
    stride, before, after = np.stack(fields, axis=1)
    return int((before + np.maximum(after, 0)).max() + np.lcm.reduce(stride).max())
