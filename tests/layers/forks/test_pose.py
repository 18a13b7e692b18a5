"""ImResize and Nms against loops, and ImResize against JAX's own cubic resizing."""

import math

import jax
import numpy as np
import pytest

from jcaffe.errors import NetError
from tests.onnx.models import assert_onnx_matches_layer
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal


def resize_cubic(line, count):
    """Hermite's form of the spline: the slope at a pixel is half its neighbours' difference."""
    padded, out = np.pad(line, (1, 2), "edge"), []
    for position in (np.arange(count) + 0.5) * len(line) / count - 0.5:
        start = max(math.floor(position), 0)
        (a, b, c, d), t = padded[start : start + 4], position - start
        ends = b * (1 + 2 * t) * (1 - t) ** 2 + c * t**2 * (3 - 2 * t)
        out.append(ends + (c - a) / 2 * t * (1 - t) ** 2 + (d - b) / 2 * t**2 * (t - 1))
    return out


@pytest.mark.parametrize(
    ("fields", "size", "margins"),
    [
        ("factor: 2.5 start_scale: 0.9 scale_gap: 0.3", (22, 55), [(0, 1), (1, 4), (2, 7)]),
        ("target_spatial_height: 4 target_spatial_width: 30", (4, 30), [(0, 0), (0, 1), (0, 2)]),
    ],
)
def test_im_resize_averages_the_centres_of_the_items(fields, size, margins, tmp_path):
    x, resized = sample_normal(3, 2, 9, 22), []
    for item, (top, left) in zip(x, margins, strict=True):
        rows = np.apply_along_axis(
            resize_cubic, 1, item[:, top : 9 - top, left : 22 - left], size[0]
        )
        resized.append(np.apply_along_axis(resize_cubic, 2, rows, size[1]))
    layer = OneLayer(f'type: "ImResize" imresize_param {{ {fields} }}', x)
    assert_close(layer.run_jcaffe(), np.mean(resized, axis=0, keepdims=True), 1e-5)
    assert_onnx_matches_layer(tmp_path, layer)


def test_im_resize_is_bicubic_away_from_the_border():
    x = sample_normal(1, 2, 6, 7)
    y = OneLayer('type: "ImResize" imresize_param { factor: 8 }', x).run_jcaffe()
    expected = jax.image.resize(x, (1, 2, 48, 56), "cubic")
    assert_close(y[..., 12:-12, 12:-12], expected[..., 12:-12, 12:-12], 1e-5)


def find_reference_peaks(scores, threshold, max_peaks):
    peaks = []
    for row, column in np.ndindex(scores.shape):
        neighbourhood = scores[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
        if (neighbourhood < scores[row, column]).sum() == 8 and scores[row, column] > threshold:
            window = np.s_[max(row - 3, 1) : row + 4, max(column - 3, 1) : column + 4]
            y, x = (
                np.average(i[window], weights=scores[window].clip(0))
                for i in np.indices(scores.shape)
            )
            peaks.append((x, y, scores[row, column]))
    return [(len(peaks), 0, 0), *peaks, *[(0, 0, 0)] * max_peaks][: max_peaks + 1]


@pytest.mark.parametrize("size", [(9, 14), (13, 6), (2, 5)])
def test_nms_lists_peaks_in_row_major_order(size, tmp_path):
    x = np.round(sample_normal(2, 4, *size) * 2) / 2  # With ties, which are no peaks.
    x[0, 1] = 0
    layer = OneLayer('type: "Nms" nms_param { num_parts: 3 max_peaks: 4 }', x)
    expected = np.array([[find_reference_peaks(plane, 0.5, 4) for plane in item[:3]] for item in x])
    assert expected[..., 0, 0].max() > 4 or size != (9, 14)
    assert_close(layer.run_jcaffe(), expected, 1e-6)
    assert_onnx_matches_layer(tmp_path, layer)


def test_nms_compiles_after_x64_changes():
    x = sample_normal(1, 1, 9, 14)
    expected = [[find_reference_peaks(x[0, 0], 0.5, 4)]]
    layer = OneLayer('type: "Nms" nms_param { num_parts: 1 max_peaks: 4 }', x)
    for is_enabled in (False, True, False):
        with jax.enable_x64(is_enabled):
            assert_close(layer.run_jcaffe(), np.array(expected), 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"ImResize" imresize_param { factor: 0.1 }', "positive size"),
        ('"ImResize" imresize_param { factor: inf }', "finite"),
        ('"ImResize" imresize_param { target_spatial_width: 0 }', "positive size"),
        ('"ImResize" imresize_param { start_scale: 1.5 }', "from 1.5 to 1.4"),
        ('"ImResize" imresize_param { scale_gap: 1 }', "from 1 to 0"),
        ('"Nms"', "num_parts is 15"),
    ],
)
def test_invalid_config_is_rejected(text, message):
    with pytest.raises(NetError, match=message):
        OneLayer(f"type: {text}", sample_normal(2, 4, 3, 6))
