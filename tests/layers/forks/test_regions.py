"""The layers of Faster R-CNN and R-FCN, against loops and against OpenCV."""

import jax
import numpy as np
import pytest

from jcaffe.kernels.dispatch import force_platform
from jcaffe.layers.forks.regions import compute_bin_edges
from tests.onnx.models import assert_onnx_matches_layer
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

ROI = 'type: "ROIPooling" roi_pooling_param { pooled_h: 3 pooled_w: 7 spatial_scale: 0.5 }'
PSROI = (
    'type: "PSROIPooling" psroi_pooling_param { output_dim: 3 group_size: 2 spatial_scale: 0.5 }'
)
X = sample_normal(2, 12, 11, 17)
INTERIOR_ROIS = np.array([[0, 0, 0, 32, 20], [1, 5, 3, 21.4, 13], [1, 8, 8, 9, 9]], np.float32)
EDGE_CASE_ROIS = [[0, -9, -5, 7, 3], [1, 25, 15, 60, 45], [0, 20, 10, 4, 2], [1, 90, 90, 99, 99]]
ROIS = np.vstack([INTERIOR_ROIS, EDGE_CASE_ROIS], dtype=np.float32)


def round_half_away(values):
    return np.sign(values) * np.floor(np.abs(values) + np.float32(0.5))


def compute_bin_slice(start, length, i, parts, origin=0):
    step = np.float32(length) / np.float32(parts)
    low, high = np.floor(np.float32(i) * step + start), np.ceil(np.float32(i + 1) * step + start)
    return slice(max(int(low + origin), 0), max(int(high + origin), 0))


def compute_reference_roi_pooling(x):
    """The top, and the gradient of its sum."""
    y, dx = np.zeros((len(ROIS), x.shape[1], 3, 7)), np.zeros_like(x)
    for r, c, i, j in np.ndindex(y.shape):
        left, top, right, bottom = round_half_away(ROIS[r, 1:] * 0.5)
        rows = compute_bin_slice(0, max(bottom - top + 1, 1), i, 3, top)
        index = int(ROIS[r, 0]), c, rows, compute_bin_slice(0, max(right - left + 1, 1), j, 7, left)
        if x[index].size:
            y[r, c, i, j] = x[index].max()
            dx[index][np.unravel_index(x[index].argmax(), x[index].shape)] += 1
    return y, dx


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_roi_pooling_gradient_selects_first_maximum(platform):
    x = X.round()
    layer = OneLayer(ROI, x, ROIS)
    with force_platform(platform):
        y, backward = jax.vjp(lambda x: layer.net.apply({}, {}, {"x0": x, "x1": ROIS})[0]["y0"], x)
        assert_close((y, *backward(np.ones_like(y))), compute_reference_roi_pooling(x), 0)


def test_pad_ratio_extends_region(tmp_path):
    padded = OneLayer(ROI.replace("}", "pad_ratio: 0.25 }"), X, np.float32([[1, 8, 6, 23, 13]]))
    expected = OneLayer(ROI, X, np.float32([[1, 4, 4, 27, 15]])).run_jcaffe()
    assert_close(assert_onnx_matches_layer(tmp_path, padded), expected, 0)


def test_bin_edges_round_as_float32_division_does():
    lengths = np.arange(1, 600, dtype=np.float32)[:, None]
    for parts in (3, 6, 7, 14):
        edges = np.arange(parts + 1, dtype=np.float32) * (lengths / np.float32(parts))
        actual = jax.jit(compute_bin_edges, static_argnums=(0, 2))(0, lengths, parts)
        assert_close(actual, (np.floor(edges[:, :-1]), np.ceil(edges[:, 1:])), 0)


@pytest.mark.parametrize(
    ("platform", "last_region"),
    [
        ("xla", [0, -40, -30, 32, 20]),
        ("cpu", [0, 1, 1, 33, 21]),
        ("cpu", [0, -40, 0, 32, 20]),  # A bin is wider than the window of the CPU kernel.
        ("cpu", [1, 0, 0, 32, 50]),
    ],
)
def test_psroi_pooling(platform, last_region):
    rois = np.vstack([ROIS, last_region], dtype=np.float32)
    expected = np.zeros((len(rois), 3, 2, 2))
    for r, d, i, j in np.ndindex(expected.shape):
        left, top, right, bottom = (round_half_away(rois[r, 1:]) + np.array([0, 0, 1, 1])) * 0.5
        rows, columns = (
            compute_bin_slice(top, max(bottom - top, 0.1), i, 2),
            compute_bin_slice(left, max(right - left, 0.1), j, 2),
        )
        pixels = X[int(rois[r, 0]), (d * 2 + i) * 2 + j, rows, columns]
        expected[r, d, i, j] = pixels.mean() if pixels.size else 0
    with force_platform(platform):
        assert_close(OneLayer(PSROI, X, rois).run_jcaffe(), expected, 1e-6)


@pytest.mark.parametrize("text", [ROI, PSROI])
def test_a_region_of_an_image_outside_the_batch_is_nan(text):
    rois = ROIS.copy()
    rois[:2, 0] = 2, -1
    y = OneLayer(text, X, rois).run_jcaffe()
    assert np.isnan(y[:2]).all() and np.isfinite(y[2:]).all()


@pytest.mark.parametrize("text", [ROI, PSROI])
def test_regions_match_opencv(text, tmp_path):
    layer = OneLayer(text, X, INTERIOR_ROIS)
    assert_close(layer.run_jcaffe(), layer.run_opencv(tmp_path), 1e-6)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_smooth_l1_loss(count):
    bottoms = [sample_normal(3, 8, seed=i) for i in range(count)]
    a, b, inside, outside = [*bottoms, 1, 1][:4]
    errors = [2 * d * d if abs(d) < 0.25 else abs(d) - 0.125 for d in (inside * (a - b)).ravel()]
    layer = OneLayer('type: "SmoothL1Loss" smooth_l1_loss_param { sigma: 2 }', *bottoms)
    assert_close(layer.run_jcaffe(), (outside * np.reshape(errors, (3, 8))).sum() / 3, 1e-6)


@pytest.mark.parametrize("regions", [0, 9])
@pytest.mark.parametrize(
    "text",
    [
        'type: "ROIPooling" roi_pooling_param { pooled_h: 2 pooled_w: 3 }',
        'type: "PSROIPooling" psroi_pooling_param { output_dim: 3 group_size: 2 spatial_scale: 1 }',
    ],
)
def test_cpu_loops_match_vectorised_pooling_for_any_region_count(text, regions):
    rng = np.random.default_rng(0)
    corners = np.sort(rng.uniform(0, 7, (regions, 2, 2)), axis=1).reshape(regions, 4)
    rows = np.float32(np.column_stack([np.arange(regions) % 2, corners]))

    def run_forward_and_backward(platform):
        net = OneLayer(text, sample_normal(2, 12, 5, 7), rows).net
        with force_platform(platform):
            y, backward = jax.vjp(
                lambda x: net.apply({}, {}, {"x0": x, "x1": rows})[0]["y0"],
                sample_normal(2, 12, 5, 7),
            )
            return y, backward(sample_normal(*y.shape))

    actual = run_forward_and_backward("cpu")
    assert len(actual[0]) == regions
    assert_close(actual, run_forward_and_backward("cuda"), 1e-6)
