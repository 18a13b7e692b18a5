"""Decides whether a new input shape is compiled exactly or padded to a bucket.

The decision depends on operation counts and never on timing. So a repeated script makes the same
decisions, computes the same values, and finds its programs in the disk cache.
"""

import functools
import math
from collections.abc import Iterator, Mapping

from jcaffe.backends import get_backend
from jcaffe.graph import Plan, Shape
from jcaffe.kernels.window import Sizes
from jcaffe.runtime.dynamic_shapes.input_padding import PaddedPlan
from jcaffe.runtime.dynamic_shapes.tiling import TileSchedule, compute_tile_overlap

# In CPU operations. A tile's cost should exceed the overhead of calling its program.
MIN_TILE_FLOPS = 5e7
COMPILE_FLOPS_PER_LAYER = 4e9

MIN_REPEAT_COUNT = 8  # Consecutive calls after which a shape is compiled exactly.
MAX_TILE_BATCH = 8  # The maximum batch of a tile, if one item reaches `MIN_TILE_FLOPS`.
OVERLAPS_PER_TILE = 8
MAX_PADDED_SIZE = 256  # The limit on padding a batch or a dimension to reach `MIN_TILE_FLOPS`.
MAX_BUCKET_SIZE = 2**16
MAX_CACHED_SHAPES = 4096


def generate_bucket_sizes() -> Iterator[int]:
    """The heights and widths that buckets have: 64, 96, 128, 192, 256, and so on."""
    for power in range(6, MAX_BUCKET_SIZE.bit_length()):
        yield 2**power
        yield 3 * 2 ** (power - 1)


def _round_up_to_bucket(length: int) -> int:
    return next(
        (bucket_size for bucket_size in generate_bucket_sizes() if bucket_size >= length), length
    )


def _round_up_to_power_of_two(count: float) -> int:
    return 1 << (math.ceil(count) - 1).bit_length()


class BucketPolicy:
    """The policy for one pruned plan. ``declared_shapes`` holds the file's input shapes."""

    def __init__(self, plan: Plan, declared_shapes: Mapping[str, Shape]) -> None:
        self._plan, self._declared_shapes = plan, declared_shapes
        self._throughput = get_backend().relative_throughput
        self._create_padded_plan = functools.cache(functools.partial(PaddedPlan, plan))
        self._get_schedule = functools.lru_cache(MAX_CACHED_SHAPES)(self._create_schedule)
        self._first_shapes: Mapping[str, Shape] | None = None
        self._batch_varies = self._size_varies = False
        self._previous_key: tuple[Shape, ...] = ()
        self._repeat_count = 0
        self._wasted_flops: dict[tuple[Shape, ...], float] = {}

    def get_padded_plan(self, shapes: Mapping[str, Shape]) -> PaddedPlan:
        """The padded form of the plan for inputs of ``shapes``."""
        return self._create_padded_plan(
            self._size_varies or _compare_shapes(shapes, self._plan.shapes)[1]
        )

    def choose_schedule(self, shapes: Mapping[str, Shape]) -> TileSchedule | None:
        """The tile schedule for inputs of ``shapes``, or None to compile for them exactly."""
        key, is_first = tuple(shapes.values()), self._first_shapes is None
        self._repeat_count, self._previous_key = (
            self._repeat_count + 1 if key == self._previous_key else 1,
            key,
        )
        batch_varies, size_varies = _compare_shapes(
            shapes, self._first_shapes or self._declared_shapes
        )
        if is_first:
            self._first_shapes = shapes
        else:
            batch_varies = self._batch_varies = self._batch_varies or batch_varies
            size_varies = self._size_varies = self._size_varies or size_varies
        if not (batch_varies or size_varies) or self._repeat_count >= MIN_REPEAT_COUNT:
            return None
        padded_plan = (
            self._create_padded_plan(True) if size_varies else self.get_padded_plan(shapes)
        )
        size = padded_plan.get_input_size(shapes) if padded_plan.is_worthwhile else None
        schedule = size and self._get_schedule(padded_plan, size, batch_varies, size_varies)
        if not schedule:
            return None

        # Compile once the accumulated cost of padding equals that of compiling. The first shape may
        # be the only one, so it uses a bucket only if that bucket serves all shapes.
        min_flops = self._throughput * MIN_TILE_FLOPS
        if is_first:
            serves_all = not padded_plan.suffix.nodes and (padded_plan.is_local or not size_varies)
            is_cheap = padded_plan.estimate_flops(schedule.bucket) <= 4 * min_flops
            smallest = self._find_min_bucket(padded_plan, schedule.size, batch_varies, size_varies)
            return schedule if serves_all and is_cheap and schedule.bucket == smallest else None
        wasted_flops = (
            self._wasted_flops.pop(key, 0)
            + schedule.flops
            - padded_plan.estimate_flops(schedule.size)
        )
        if wasted_flops > self._throughput * COMPILE_FLOPS_PER_LAYER * len(self._plan.nodes):
            return None
        self._wasted_flops[key] = wasted_flops
        if len(self._wasted_flops) > MAX_CACHED_SHAPES:
            del self._wasted_flops[next(iter(self._wasted_flops))]
        return schedule

    def _find_min_bucket(
        self, padded_plan: PaddedPlan, size: Sizes, batch_varies: bool, size_varies: bool
    ) -> Sizes:
        """The smallest bucket whose cost justifies a call."""
        min_flops, (n, height, width) = self._throughput * MIN_TILE_FLOPS, size
        if size_varies:
            item_count = 1 if batch_varies else n
            candidates = (
                length
                for length in generate_bucket_sizes()
                if length >= MAX_PADDED_SIZE
                or _estimate_bucket_flops(padded_plan, (item_count, length, length)) >= min_flops
            )
            height = width = next(candidates)
        if batch_varies:
            item_flops = max(_estimate_bucket_flops(padded_plan, (1, height, width)), 1)
            n = (
                1
                if item_flops >= min_flops
                else min(_round_up_to_power_of_two(2 * min_flops / item_flops), MAX_PADDED_SIZE)
            )
        return n, height, width

    def _create_schedule(
        self, padded_plan: PaddedPlan, size: Sizes, batch_varies: bool, size_varies: bool
    ) -> TileSchedule | None:
        n, height, width = self._find_min_bucket(padded_plan, size, batch_varies, size_varies)
        if batch_varies and n == 1:
            n = min(_round_up_to_power_of_two(size[0]), MAX_TILE_BATCH)
        if size_varies:
            tile = (
                _round_up_to_bucket(OVERLAPS_PER_TILE * compute_tile_overlap(padded_plan))
                if padded_plan.is_local
                else max(size)
            )
            height, width = (
                max(height, _round_up_to_bucket(min(length, tile))) for length in size[1:]
            )
        bucket = _find_valid_size(padded_plan, (n, height, width))
        return bucket and TileSchedule(padded_plan, size, bucket)  # type: ignore[return-value]


def _find_valid_size(padded_plan: PaddedPlan, size: Sizes) -> Sizes | None:
    """The first valid size from ``size`` upwards. A net that joins two scales rejects some."""
    n, height, width = size
    candidates = ((n, height + increment, width + increment) for increment in range(64))
    return next(
        (candidate for candidate in candidates if padded_plan.get_grid_sizes(candidate[1:])), None
    )


def _estimate_bucket_flops(padded_plan: PaddedPlan, size: Sizes) -> float:
    return padded_plan.estimate_flops(_find_valid_size(padded_plan, size) or size)


def _compare_shapes(shapes: Mapping[str, Shape], others: Mapping[str, Shape]) -> tuple[bool, bool]:
    """Whether any batch size differs, and whether any height or width does."""
    pairs = [(shape, others.get(blob, shape)) for blob, shape in shapes.items()]
    return any(a[:1] != b[:1] for a, b in pairs), any(a[2:] != b[2:] for a, b in pairs)
