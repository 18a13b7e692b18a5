"""Correlation and Correlation1D, from FlowNet and DispNet: patch similarity by displacement.

Each vertical shift is one loop iteration. For the horizontal shifts, a row is split into tiles: one
matrix product compares a tile with every column in range, and the requested pairs form a band.
"""

import itertools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jcaffe.kernels.window import pad_spatial_axes
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.forks.interpolation import validate_extents
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config
from jcaffe.schema.limits import check_shape

MAX_TILE_WIDTH = 32
MAX_KERNEL_SIZE = (
    31  # Each pixel of a patch is traced separately. FlowNet's patches have one pixel.
)


@config("correlation_param")
class CorrelationParameter:
    kernel_size: UInt
    max_displacement: UInt
    pad: UInt = 0
    stride_1: UInt = 1
    stride_2: UInt = 1
    single_direction: int = 0
    correlation_type: Literal["MULTIPLY", "SUBTRACT"] = "MULTIPLY"
    do_abs: bool = False


class SearchRange(NamedTuple):
    """Along one axis: the first patch starts at ``start``; each is compared at all ``shifts``."""

    start: int
    shifts: range

    def count_patches(self, cfg: CorrelationParameter, size: int) -> int:
        """Return the number of patches along an axis of ``size`` pixels."""
        return (size - 2 * self.start - cfg.kernel_size) // cfg.stride_1 + 1


def get_2d_search_ranges(cfg: CorrelationParameter) -> tuple[SearchRange, SearchRange]:
    """Return Correlation's vertical and horizontal search ranges."""
    max_shift = cfg.max_displacement // cfg.stride_2 * cfg.stride_2
    search = SearchRange(
        cfg.max_displacement - cfg.pad, range(-max_shift, max_shift + 1, cfg.stride_2)
    )
    return search, search


def get_1d_search_ranges(cfg: CorrelationParameter) -> tuple[SearchRange, SearchRange]:
    """Return Correlation1D's vertical and horizontal search ranges."""
    start, shifts = get_2d_search_ranges(cfg)[1]
    # DispNet's search to the left starts one step further out, and so excludes a shift of 0.
    left, right = range(shifts[0] - shifts.step, 0, shifts.step), shifts[len(shifts) // 2 :]
    return SearchRange(0, range(1)), SearchRange(
        start, (left, shifts, right)[cfg.single_direction + 1]
    )


def crop_with_padding(x: jax.Array, corner: tuple[int, ...], size: tuple[int, ...]) -> jax.Array:
    """Crop (N, H, W, C) to ``size`` from the top left ``corner``, with zero padding."""
    axes = zip(corner, size, x.shape[1:3], strict=True)
    return pad_spatial_axes(
        x, tuple((-first, first + count - extent) for first, count, extent in axes)
    )


def insert_zeros(x: jax.Array, axis: int, after: int, between: int = 0) -> jax.Array:
    """``x`` with zeros after and between its values along one axis."""
    gaps = [(0, after, between) if i == axis else (0, 0, 0) for i in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), gaps)


class TileLayout:
    """Both bottoms as (N, rows, tiles, columns, k * k * C): a pixel holds the patch that it starts.

    Column ``i`` of the first is compared with the columns ``band[i]`` of the second.
    """

    def __init__(
        self,
        cfg: CorrelationParameter,
        searches: tuple[SearchRange, ...],
        x: Arrays,
        channel_axis: int,
    ) -> None:
        (vertical, horizontal), step = searches, cfg.stride_1
        self.cfg, self.channel_axis = cfg, channel_axis
        self.input_size = get_image_shape(x[0], channel_axis)[2:]
        if x[0].shape != x[1].shape:
            raise ValueError("the two bottoms must have the same shape")
        self.size = (
            vertical.count_patches(cfg, self.input_size[0]),
            horizontal.count_patches(cfg, self.input_size[1]),
        )
        if min(self.size) < 1:
            raise ValueError(
                f"the output is empty for max_displacement={cfg.max_displacement}, "
                f"kernel_size={cfg.kernel_size} and pad={cfg.pad}; increase pad"
            )
        validate_extents(
            *(extent + 2 * cfg.pad + step + cfg.stride_2 for extent in self.input_size)
        )
        check_shape((len(vertical.shifts), len(horizontal.shifts), *self.size))
        self.tile_count = -(-self.size[1] // MAX_TILE_WIDTH)
        self.width = -(-self.size[1] // self.tile_count)
        self.row_shifts = np.array(vertical.shifts) - vertical.shifts[0]
        patch_columns = np.arange(self.width)[:, None] * step
        self.band = patch_columns + np.array(horizontal.shifts) - horizontal.shifts[0]
        self.height = (self.size[0] - 1) * step + 1
        starts = np.arange(self.tile_count)[:, None] * self.width * step
        self.columns = starts + patch_columns.T, starts + np.arange(self.band.max() + 1)
        self.heights = self.height, self.height + int(self.row_shifts[-1])
        self.corners = [
            (vertical.start, horizontal.start),
            tuple(s.start + s.shifts[0] for s in searches),
        ]

    def list_offsets(self, bottom: int) -> list[tuple[int, int]]:
        """Return the (row, column) of each pixel of the bottom's first patch."""
        spans = (range(first, first + self.cfg.kernel_size) for first in self.corners[bottom])
        return [(row, column) for row, column in itertools.product(*spans)]

    def split_tiles(self, bottom: int, x: jax.Array) -> jax.Array:
        """Split ``x``, the bottom with index ``bottom``, into tiles."""
        x, columns = (
            jnp.moveaxis(promote_to_float32(x), self.channel_axis, -1),
            self.columns[bottom],
        )
        size = self.heights[bottom], int(columns.max()) + 1
        patches = jnp.concatenate(
            [crop_with_padding(x, offset, size) for offset in self.list_offsets(bottom)], axis=-1
        )
        return patches.take(columns, axis=2, mode="clip")

    def merge_tiles(self, bottom: int, tiles: jax.Array) -> jax.Array:
        """The transpose of `split_tiles`."""
        columns = self.columns[bottom]
        rows = jnp.zeros((*tiles.shape[:2], columns.max() + 1, tiles.shape[-1]), tiles.dtype)
        parts = jnp.split(rows.at[:, :, columns].add(tiles), self.cfg.kernel_size**2, axis=-1)
        offset_parts = zip(parts, self.list_offsets(bottom), strict=True)
        total = sum(
            crop_with_padding(part, (-i, -j), self.input_size) for part, (i, j) in offset_parts
        )
        return jnp.moveaxis(total, -1, self.channel_axis)

    def select_rows(self, tiles: jax.Array, row_shift: jax.Array | int = 0) -> jax.Array:
        """Return the rows on which patches start, after a vertical shift of ``row_shift``."""
        return lax.dynamic_slice_in_dim(tiles, row_shift, self.height, 1)[:, :: self.cfg.stride_1]

    def scatter_rows(self, rows: jax.Array) -> jax.Array:
        """``rows`` with zeros for those that the stride skips."""
        return insert_zeros(rows, 1, 0, self.cfg.stride_1 - 1)

    def extract_band(self, pairs: jax.Array) -> jax.Array:
        """``pairs[..., i, band[i]]``. Reshaping to longer rows shifts each row to the left."""
        step, shifts = self.cfg.stride_1, self.band[0]
        flat = insert_zeros(lax.collapse(pairs, 3), 3, self.width * step)
        shifted = flat.reshape(*pairs.shape[:4], pairs.shape[4] + step)
        return shifted[..., : shifts[-1] + 1 : self.cfg.stride_2]

    def scatter_band(self, band: jax.Array) -> jax.Array:
        """The transpose of `extract_band`."""
        padding, length = self.width * self.cfg.stride_1, self.columns[1].shape[1]
        flat = lax.collapse(insert_zeros(band, 4, padding, self.cfg.stride_2 - 1), 3)
        return flat[..., :-padding].reshape(*band.shape[:4], length)


def correlate_bottoms(layout: TileLayout, x: Arrays) -> jax.Array:
    """The top of either layer."""
    a, second = layout.select_rows(layout.split_tiles(0, x[0])), layout.split_tiles(1, x[1])

    def process_row_shift(row_shift: jax.Array) -> jax.Array:
        b = layout.select_rows(second, row_shift)
        if layout.cfg.correlation_type == "SUBTRACT":
            return abs(a[..., None, :] - b[:, :, :, layout.band]).sum(axis=-1)
        return layout.extract_band(a @ b.mT)

    y = jnp.moveaxis(lax.map(process_row_shift, layout.row_shifts), 0, -2) / a.shape[-1]
    y = lax.collapse(lax.collapse(y, 4), 2, 4)[:, :, : layout.size[1]]
    return jnp.moveaxis(y, -1, layout.channel_axis).astype(x[0].dtype)


def compute_gradients(layout: TileLayout, x: Arrays, dy: jax.Array) -> tuple[Blobs, Arrays]:
    """The backward of either layer."""
    a, second = layout.select_rows(layout.split_tiles(0, x[0])), layout.split_tiles(1, x[1])
    dy = jnp.moveaxis(promote_to_float32(dy), layout.channel_axis, -1) / a.shape[-1]
    dy = crop_with_padding(dy, (0, 0), (layout.size[0], layout.tile_count * layout.width))
    dy = jnp.moveaxis(dy.reshape(*a.shape[:4], len(layout.row_shifts), layout.band.shape[1]), -2, 0)

    def process_row_shift(totals: Arrays, scan_input: Arrays) -> tuple[Arrays, None]:
        row_shift, dband = scan_input
        b = layout.select_rows(second, row_shift)
        if layout.cfg.correlation_type == "SUBTRACT":
            dterms = jnp.where(a[..., None, :] >= b[:, :, :, layout.band], 1, -1) * dband[..., None]
            da, db = dterms.sum(axis=-2), jnp.zeros_like(b).at[:, :, :, layout.band].add(-dterms)
        else:
            pairs = layout.scatter_band(dband)
            da, db = pairs @ b, pairs.mT @ a
        db = layout.scatter_rows(db) + lax.dynamic_slice_in_dim(
            totals[1], row_shift, layout.height, 1
        )
        return (totals[0] + da, lax.dynamic_update_slice_in_dim(totals[1], db, row_shift, 1)), None

    zeros: Arrays = jnp.zeros_like(a), jnp.zeros_like(second)
    (da, db), _ = lax.scan(process_row_shift, zeros, (jnp.asarray(layout.row_shifts), dy))
    return {}, (layout.merge_tiles(0, layout.scatter_rows(da)), layout.merge_tiles(1, db))


@layer("Correlation", config=CorrelationParameter, bottoms=2)
def correlation(
    cfg: CorrelationParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1
) -> jax.Array:
    """The mean of ``a * b``, or for SUBTRACT of ``|a - b|``, over a patch of each bottom.

    The top has a channel for each shift of the second patch, row by row: every multiple of
    ``stride_2`` up to ``max_displacement``, either way. The bottoms get ``pad`` zeros all round,
    and the first patches lie ``stride_1`` apart, ``max_displacement`` in from the padded edges.
    """
    return correlate_bottoms(TileLayout(cfg, get_2d_search_ranges(cfg), x, channel_axis), x)


@layer("Correlation1D", config=CorrelationParameter, bottoms=2)
def correlation_1d(
    cfg: CorrelationParameter, params: Blobs, x: Arrays, *, channel_axis: int = 1
) -> jax.Array:
    """Correlation for stereo pairs, which pads and shifts only from left to right.

    With ``r = max_displacement // stride_2``, the shifts run from ``-r`` to ``r`` steps. For a
    ``single_direction`` of 1 they run from 0 to ``r``, and for -1 from ``-r - 1`` to -1.
    """
    return correlate_bottoms(TileLayout(cfg, get_1d_search_ranges(cfg), x, channel_axis), x)


@correlation_1d.def_setup
def validate_config(cfg: CorrelationParameter, x: Arrays, *, warn: Callable[[str], None]) -> None:
    if cfg.kernel_size % 2 == 0 or cfg.kernel_size > MAX_KERNEL_SIZE:
        raise ValueError(
            f"kernel_size must be odd and at most {MAX_KERNEL_SIZE}, not {cfg.kernel_size}"
        )
    if min(cfg.stride_1, cfg.stride_2) < 1:
        raise ValueError("stride_1 and stride_2 must be positive")
    if abs(cfg.single_direction) > 1:
        raise ValueError(f"single_direction must be -1, 0 or 1, not {cfg.single_direction}")
    if cfg.do_abs:
        warn("do_abs has no effect, as in FlowNet. For that, add an AbsVal layer")


@correlation.def_setup
def validate_2d_config(
    cfg: CorrelationParameter, x: Arrays, *, warn: Callable[[str], None]
) -> None:
    validate_config(cfg, x, warn=warn)
    if cfg.single_direction:
        warn("single_direction has no effect, as in FlowNet. It is for Correlation1D")


@correlation.def_backward
def backward(
    cfg: CorrelationParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, Arrays]:
    return compute_gradients(TileLayout(cfg, get_2d_search_ranges(cfg), x, channel_axis), x, dy)


@correlation_1d.def_backward
def backward_1d(
    cfg: CorrelationParameter,
    params: Blobs,
    x: Arrays,
    y: jax.Array,
    dy: jax.Array,
    *,
    channel_axis: int = 1,
) -> tuple[Blobs, Arrays]:
    return compute_gradients(TileLayout(cfg, get_1d_search_ranges(cfg), x, channel_axis), x, dy)
