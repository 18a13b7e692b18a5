"""Winograd's convolution, which trades multiplications for additions. For 2-D and stride 1.

Along one axis, ``m`` outputs of a kernel ``g`` of ``r`` taps depend on ``m + r - 1`` inputs ``d``:

    y = A.T @ ((G @ g) * (B.T @ d))

``G`` and ``A`` evaluate polynomials at ``m + r - 1`` points, and ``B`` interpolates them. So a tile
takes ``m + r - 1`` multiplications, not ``m * r``: in two axes, 36 instead of 144 for a 3x3
kernel and a 4x4 tile. Summed over channels, each of the 36 becomes a matrix product.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jcaffe.kernels.cpu.scheduling import (
    add_control_dependency,
    choose_chunk_size,
    map_over_chunks,
    materialize_array,
    sum_over_chunks,
)
from jcaffe.kernels.window import (
    Sizes,
    Window,
    gather_in_bounds,
    get_spatial_shape,
    pad_spatial_axes,
    sum_terms,
)

# The finite interpolation points for each input tile width, spaced to minimise rounding error.
INTERPOLATION_POINTS = {
    1: (),
    4: (0, 1, -1),
    6: (0, 0.625, -0.625, 1.5, -1.5),
    7: (0.25, -0.25, 0.875, -0.875, 2, -2),
    8: (0, 1, -1, 0.5, -0.5, 2, -2),
}


@functools.cache
def build_transform_matrices(m: int, r: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return ``A``, ``G`` and ``B.T`` for ``m`` outputs of a kernel of ``r`` taps."""

    def build_vandermonde(term_count: int) -> np.ndarray:
        finite = np.vander(
            np.array(INTERPOLATION_POINTS[m + r - 1], float), term_count, increasing=True
        )
        return np.vstack([finite, np.eye(term_count)[-1]])  # at infinity: the leading coefficient

    return build_vandermonde(m), build_vandermonde(r), np.linalg.inv(build_vandermonde(m + r - 1)).T


def choose_tile(window: Window, output: Sizes, n: int, c: int, o: int) -> Sizes | None:
    """Return the cheapest output tile for ``n`` images, or None if direct convolution costs less.

    Costs are in multiply-adds of a large matrix product. Transforming a value costs about 45, and
    each transformed weight costs as much as 24 more rows in its product.
    """
    if len(output) != 2 or max(window.stride + window.dilation) > 1:
        return None

    def estimate_cost(tile: Sizes) -> float:
        point_count = math.prod(m + r - 1 for m, r in zip(tile, window.kernel, strict=True))
        tile_count = n * math.prod(-(-size // m) for size, m in zip(output, tile, strict=True))
        return point_count * (tile_count * (c * o + 45 * (c + o)) + 24 * c * o)

    def list_tile_sizes(r: int) -> list[int]:
        # Rounding error grows with the tile width, so a 3x3 kernel is limited to 7 points.
        return (
            [1]
            if r == 1
            else [p - r + 1 for p in INTERPOLATION_POINTS if r < p <= (7 if r <= 3 else 8)]
        )

    tile = min(
        itertools.product(*map(list_tile_sizes, window.kernel)), key=estimate_cost, default=None
    )
    direct_cost = math.prod(window.kernel) * (n * math.prod(output) + 24) * c * o
    return tile if tile and estimate_cost(tile) < 0.9 * direct_cost else None


def _multiply_unrolled(matrix: np.ndarray, parts: list[jax.Array], axis: int) -> jax.Array:
    """Compute ``matrix @ parts`` along a new ``axis``, as one loop of multiply-adds."""
    shape = [-1 if a == axis else 1 for a in range(parts[0].ndim + 1)]
    columns = matrix.T.astype(parts[0].dtype)
    pairs = zip(parts, columns, strict=True)
    return sum_terms(
        lax.expand_dims(part, [axis]) * column.reshape(shape) for part, column in pairs
    )


def _transform_tiles(
    x: jax.Array, left: np.ndarray, right: np.ndarray, tiles: Window, band_indices: jax.Array
) -> jax.Array:
    """Compute ``left @ d @ right.T`` for each window ``d`` of ``tiles``, as (points, tiles, C).

    A band is one row of tiles, and ``band_indices`` indexes the bands of the whole batch. The
    result is zero for an index that is out of range.
    """
    height, width, c = x.shape[1:]
    rows, (tile_rows, tile_columns) = (
        x.reshape(-1, width, c),
        tiles.compute_output_size((height, width)),
    )
    image, band = jnp.divmod(band_indices[:, None] + np.zeros(len(left), np.int32), tile_rows)
    is_in_range, image = image < x.shape[0], jnp.minimum(image, x.shape[0] - 1)
    terms = []
    for j, column in enumerate(left.T.astype(x.dtype)):
        row = band * tiles.stride[0] + (j - tiles.pad[0][0])
        clamped = jnp.clip(row, 0, height - 1)  # A padding row is a valid row with weight 0.
        weight = jnp.where(is_in_range & (row == clamped), column, 0)[..., None, None]
        terms.append(gather_in_bounds(rows, image * height + clamped) * weight)
    x = materialize_array(pad_spatial_axes(sum_terms(terms), ((0, 0), tiles.pad[1]))).swapaxes(0, 1)
    stride_w = tiles.stride[1]
    columns = [
        x[:, :, j : j + stride_w * (tile_columns - 1) + 1 : stride_w]
        for j in range(tiles.kernel[1])
    ]
    return materialize_array(_multiply_unrolled(right, columns, 1)).reshape(
        len(left) * len(right), -1, c
    )


def _build_tile_windows(x: jax.Array, window: Window, tile: Sizes) -> tuple[Window, Window]:
    """Return the windows that split the input and the output into whole tiles."""
    output = window.compute_output_size(get_spatial_shape(x))
    tile_counts = [-(-size // m) for size, m in zip(output, tile, strict=True)]
    patch = tuple(m + r - 1 for m, r in zip(tile, window.kernel, strict=True))
    input_tiles = window._replace(kernel=patch, stride=tile).fit_padding(
        get_spatial_shape(x), tile_counts
    )
    return input_tiles, Window(tile, tile, ((0, 0), (0, 0)), (1, 1)).fit_padding(
        output, tile_counts
    )


def _chunk_band_indices(x: jax.Array, tiles: Window, o: int) -> jax.Array:
    """Return all band indices as (chunk count, chunk size), for chunks that fit in the cache."""
    (tile_rows, tile_columns), c = tiles.compute_output_size(get_spatial_shape(x)), x.shape[-1]
    band_size = math.prod(tiles.kernel) * tile_columns * (c + o)
    # Each chunk reads all the weights again, so it should be several times their size.
    band_count, min_elements = x.shape[0] * tile_rows, 4 * math.prod(tiles.kernel) * c * o
    bands_per_chunk = choose_chunk_size(band_count, band_size, min_elements, allow_padding=True)
    return jnp.arange(band_count + -band_count % bands_per_chunk, dtype=np.int32).reshape(
        -1, bands_per_chunk
    )


def convolve(
    x: jax.Array, w: jax.Array, window: Window, tile: Sizes, flip: bool = False
) -> jax.Array:
    """Convolve (N, H, W, C) with (O, C, kh, kw), or with `flipped` weights if ``flip`` is set."""
    (a0, g0, b0), (a1, g1, b1) = map(build_transform_matrices, tile, window.kernel)
    g = np.kron(g0, g1).astype(w.dtype)
    u = add_control_dependency(g[:, ::-1] if flip else g, x) @ w.reshape(-1, g.shape[1]).T
    u = u.reshape(-1, *w.shape[:2])
    u = u if flip else u.swapaxes(1, 2)
    tiles, o = _build_tile_windows(x, window, tile)[0], u.shape[-1]

    def convolve_chunk(band_indices: jax.Array) -> jax.Array:
        y = (_transform_tiles(x, b0, b1, tiles, band_indices) @ u).reshape(
            len(a0), len(a1), band_indices.size, -1, o
        )
        y = materialize_array(_multiply_unrolled(a1.T, [y[:, j] for j in range(len(a1))], 3))
        return _multiply_unrolled(a0.T, list(y.reshape(*y.shape[:2], -1, o)), 1)

    chunks = _chunk_band_indices(x, tiles, o)
    y = (
        convolve_chunk(chunks[0])
        if len(chunks) == 1
        else map_over_chunks(convolve_chunk, chunks, x)
    )
    rows, columns = window.compute_output_size(get_spatial_shape(x))
    y = y.reshape(-1, *y.shape[-2:])[: x.shape[0] * -(-rows // tile[0]) * tile[0]]
    return y.reshape(x.shape[0], -1, *y.shape[-2:])[:, :rows, :columns]


def compute_weight_gradient(x: jax.Array, dy: jax.Array, window: Window, tile: Sizes) -> jax.Array:
    """Compute ``dg = G.T @ sum((A @ x) * (B.T @ dy))`` over the transposed ``window``'s tiles.

    The input gradient uses the same tiles, so both gradients share one transform of ``dy``.
    """
    (a0, g0, b0), (a1, g1, b1) = map(build_transform_matrices, tile, window.kernel)
    dy_tiles, x_tiles = _build_tile_windows(dy, window.transpose(), tile)

    def contract_chunk(band_indices: jax.Array) -> jax.Array:
        v = _transform_tiles(dy, b0, b1, dy_tiles, band_indices)
        return jnp.einsum(
            "pto,ptc->poc",
            v,
            _transform_tiles(x, a0, a1, x_tiles, add_control_dependency(band_indices, dy)),
        )

    du = sum_over_chunks(contract_chunk, _chunk_band_indices(dy, dy_tiles, x.shape[-1]))
    dw = np.kron(g0, g1).T[::-1].astype(du.dtype) @ du.reshape(len(du), -1)
    return materialize_array(dw).T.reshape(*du.shape[1:], *window.kernel)
