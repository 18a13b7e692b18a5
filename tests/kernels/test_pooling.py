"""Tests the CPU and XLA pooling kernels against a NumPy loop over the windows."""

import jax
import numpy as np
import pytest

from jcaffe.kernels import dispatch, pooling
from jcaffe.kernels.window import Window


def compute_reference(x, dy, window):
    """Return the maxima, their indices, their gradient, the sums and their gradient."""
    maxima, indices, sums = np.zeros_like(dy), np.zeros(dy.shape, int), np.zeros_like(dy)
    max_gradient, sum_gradient = np.zeros_like(x), np.zeros_like(x)
    for n, i, j, c in np.ndindex(dy.shape):
        axes = zip((i, j), window.stride, window.pad, window.kernel, x.shape[1:3], strict=True)
        rows, columns = (
            range(max(p * s - low, 0), min(p * s - low + k, size))
            for p, s, (low, _), k, size in axes
        )
        pixels = [(n, h, w, c) for h in rows for w in columns]
        max_pixel = pixels[np.nanargmax([x[pixel] for pixel in pixels])]
        maxima[n, i, j, c], indices[n, i, j, c] = (
            x[max_pixel],
            max_pixel[1] * x.shape[2] + max_pixel[2],
        )
        max_gradient[max_pixel] += dy[n, i, j, c]
        for pixel in pixels:
            sums[n, i, j, c] += x[pixel]
            sum_gradient[pixel] += dy[n, i, j, c]
    return maxima, indices, max_gradient, sums, sum_gradient


@pytest.mark.parametrize("platform", ["cpu", dispatch.XLA])
@pytest.mark.parametrize(
    ("kernel", "stride", "pad"),
    [
        ((2, 2), (2, 2), ((0, 1), (0, 0))),
        ((3, 3), (2, 2), ((0, 0), (0, 1))),
        ((3, 4), (1, 1), ((1, 1), (2, 2))),
        ((2, 5), (3, 2), ((1, 0), (1, 2))),
        ((9, 8), (2, 1), ((2, 2), (0, 0))),
        ((9, 10), (1, 1), ((0, 0), (0, 0))),
    ],
)
def test_pooling_with_ties_and_nan(kernel, stride, pad, platform):
    window = Window(kernel, stride, pad, (1, 1))
    rng = np.random.default_rng(0)
    x = rng.integers(-4, 0, (2, 9, 10, 3)).astype(np.float32)
    x[0, 2, 2] = np.nan
    dy = rng.integers(-9, 9, (2, *window.compute_output_size((9, 10)), 3)).astype(np.float32)

    def compute_outputs(x, dy):
        y = pooling.max_pool(x, window)
        dx = pooling.compute_max_gradient(x, dy, window)
        sums = pooling.sum_pool(x, window), pooling.compute_sum_gradient(dy, window, (9, 10))
        return y, pooling.find_max_indices(x, window), dx, *sums

    with dispatch.force_platform(platform):
        outputs = jax.jit(compute_outputs)(x, dy)
    for actual, expected in zip(outputs, compute_reference(x, dy, window), strict=True):
        np.testing.assert_array_equal(actual, expected)
