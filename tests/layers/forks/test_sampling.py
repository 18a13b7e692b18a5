"""The layers that interpolate, against loops and against ONNX's operators."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from jcaffe.errors import NetError
from jcaffe.kernels.dispatch import force_platform
from tests.layers.forks.test_regions import ROIS, X
from tests.onnx.models import assert_onnx_matches_layer, read_operator_types
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

BINS = "pooled_h: 3 pooled_w: 4 spatial_scale: 0.5"
H, W = X.shape[2:]


def evaluate_linear_kernel(distance):
    return max(1 - distance, 0)


def evaluate_keys_kernel(d):
    return 1 - 2 * d**2 + d**3 if d < 1 else 4 - 8 * d + 5 * d**2 - d**3 if d < 2 else 0


def sample_image(image, y, x, kernel=evaluate_linear_kernel):
    """A (C, H, W) image at a point, with its edges repeated."""
    h, w = image.shape[1:]
    return sum(
        kernel(abs(i - y))
        * kernel(abs(j - x))
        * image[:, np.clip(i, 0, h - 1), np.clip(j, 0, w - 1)]
        for i in range(int(np.floor(y)) - 1, int(np.floor(y)) + 3)
        for j in range(int(np.floor(x)) - 1, int(np.floor(x)) + 3)
    )


def compute_reference_bins(sample_bin, rois=ROIS, bins=(3, 4), pad=0.0):
    """``sample_bin(image, i, j, left, top, right, bottom)`` in each bin of each region."""
    y = np.zeros((len(rois), X.shape[1], *bins))
    for r, i, j in np.ndindex(len(rois), *bins):
        n, left, top, right, bottom = rois[r].tolist()
        dx, dy = (right - left + 1) * pad, (bottom - top + 1) * pad
        corners = np.array([left - dx, top - dy, right + dx, bottom + dy]) / 2
        y[r, :, i, j] = sample_bin(X[int(n)], i, j, *corners)
    return y


def test_detectron_roi_align_matches_onnx_runtime(tmp_path):
    layer = OneLayer(f'type: "ROIAlign" roi_align_param {{ {BINS} sampling_ratio: 3 }}', X, ROIS)
    with force_platform("cpu"):
        assert_onnx_matches_layer(tmp_path, layer)
    assert "RoiAlign" in read_operator_types(tmp_path / "net.onnx")


@pytest.mark.parametrize("pad", [0, 0.25])
def test_mscnn_samples_the_corners_of_the_bins(pad, tmp_path):
    def sample_bin(image, i, j, left, top, right, bottom):
        y, x = top + (bottom - top) * i / 3, left + (right - left) * j / 4
        inside = bottom > top and right > left and 0 <= y <= H and 0 <= x <= W
        return sample_image(image, y - 0.5, x - 0.5) * inside

    rois = np.vstack([ROIS, [1, 0, 0, 2 * W, 2 * H]], dtype=np.float32)
    text = f'type: "ROIAlign" roi_pooling_param {{ {BINS} pad_ratio: {pad} }}'
    actual = assert_onnx_matches_layer(tmp_path, OneLayer(text, X, rois, engines={"it": "mscnn"}))
    assert_close(actual, compute_reference_bins(sample_bin, rois, (4, 5), pad), 1e-5)


@pytest.mark.parametrize(
    ("fields", "engine", "kernel", "fractions"),
    [
        ("", "frcnn", evaluate_keys_kernel, (0.25, 0.75)),
        ("bi_type: 0 is_multi_interpolate: false", None, evaluate_linear_kernel, (0.5,)),
    ],
)
def test_frcnn_takes_the_largest_sample(fields, engine, kernel, fractions, tmp_path):
    def sample_bin(image, i, j, left, top, right, bottom):
        left, top, right, bottom = max(left, 0), max(top, 0), min(right, 33), min(bottom, 21)
        ys = [min(top + (i + t) * max(bottom - top + 1, 1) / 3, H - 1) for t in fractions]
        xs = [min(left + (j + t) * max(right - left + 1, 1) / 4, W - 1) for t in fractions]
        if kernel is evaluate_linear_kernel and (ys == [H - 1] or xs == [W - 1]):
            return 0
        return np.max([sample_image(image, y, x, kernel) for y in ys for x in xs], axis=0)

    text = f'type: "ROIAlign" roi_pooling_param {{ {BINS} pad_ratio: 0.1 {fields} }}'
    actual = assert_onnx_matches_layer(tmp_path, OneLayer(text, X, ROIS, engines={"it": engine}))
    assert_close(actual, compute_reference_bins(sample_bin, pad=0.1), 1e-5)


def test_roi_alignment_samples_centre_of_clipped_bin(tmp_path):
    def sample_bin(image, i, j, left, top, right, bottom):
        ys = top + np.array([i, i + 1]) * max(bottom - top + 1, 1) / 3
        xs = left + np.array([j, j + 1]) * max(right - left + 1, 1) / 4
        return sample_image(image, ys.clip(0, H - 1).mean(), xs.clip(0, W - 1).mean())

    layer = OneLayer(f'type: "ROIAlignment" roi_alignment_param {{ {BINS} }}', X, ROIS)
    assert_close(
        assert_onnx_matches_layer(tmp_path, layer), compute_reference_bins(sample_bin), 1e-5
    )
    invalid_inputs = {"x0": X, "x1": ROIS + np.eye(*ROIS.shape, dtype=np.float32) * 2}
    y = layer.net.apply({}, {}, invalid_inputs)[0]["y0"]
    assert np.isnan(y[0]).all() and np.isfinite(y[1:]).all()


def format_deformable(fields):
    return f'type: "DeformableConvolution" deformable_convolution_param {{ {fields} }}'


GROUPED = format_deformable(
    "num_output: 6 group: 3 deformable_group: 2 kernel_size: [2, 3] stride: [2, 1] "
    "dilation: [1, 2] pad: [0, 1]"
)
IMAGES, OFFSETS = sample_normal(2, 6, 4, 6), sample_normal(2, 24, 2, 4, seed=1)


def test_deformable_convolution_repeats_the_last_pixel_but_not_the_first(tmp_path, monkeypatch):
    layer = OneLayer(GROUPED, IMAGES, OFFSETS)
    expected = np.zeros((2, 6, 2, 4)) + layer.blobs["bias"][:, None, None]
    for n, c, i, j, p, q in np.ndindex(2, 6, 2, 4, 2, 3):
        dy, dx = OFFSETS[n, :, i, j].reshape(2, 2, 3, 2)[c // 3, p, q]
        y, x, outputs = 2 * i + p + dy, j + 2 * q - 1 + dx, slice(c // 2 * 2, c // 2 * 2 + 2)
        if 0 <= y < 4 and 0 <= x < 6:
            weights = layer.blobs["weight"][outputs, c % 2, p, q]
            expected[n, outputs, i, j] += weights * sample_image(IMAGES[n], y, x)[c]
    monkeypatch.setattr("jcaffe.kernels.cpu.scheduling.CHUNK_ELEMENTS", 1)
    with force_platform("cpu"):  # One row at a time.
        assert_close(assert_onnx_matches_layer(tmp_path, layer), expected, 1e-5)


def test_deformable_convolution_matches_onnx_with_zero_border():
    images = np.pad(sample_normal(1, 4, 3, 4), [(0, 0), (0, 0), (1, 1), (1, 1)])
    text = format_deformable("num_output: 2 deformable_group: 2 kernel_size: 2 dilation: 3")
    layer = OneLayer(text, images, sample_normal(1, 16, 2, 3, seed=1))
    feed = {"x": images, "w": layer.blobs["weight"], "o": layer.inputs["x1"]}
    feed["b"] = layer.blobs["bias"]
    node = onnx.helper.make_node("DeformConv", [*feed], ["y"], offset_group=2, dilations=[3, 3])
    assert_close(layer.run_jcaffe(), ReferenceEvaluator(node).run(None, feed)[0], 1e-5)


REGIONS, MAPS = [X.shape, ROIS.shape], [IMAGES.shape, OFFSETS.shape]
ALIGN, POOLING = 'type: "ROIAlign"', f"roi_pooling_param {{ {BINS} %s }}"
ALIGN_BLOCK = f"roi_align_param {{ {BINS} %s }}"


@pytest.mark.parametrize(
    ("text", "shapes", "engine", "message"),
    [
        (ALIGN + POOLING % "pad_ratio: 0", REGIONS, None, 'forks differ.*"mscnn"'),
        (ALIGN + ALIGN_BLOCK % "", REGIONS, None, "forks differ"),
        (ALIGN + ALIGN_BLOCK % "sampling_ratio: -1", REGIONS, None, "sampling_ratio"),
        (ALIGN + ALIGN_BLOCK % "", REGIONS, "frcnn", "no roi_align_param"),
        (ALIGN + POOLING % "bi_type: 2", REGIONS, None, "bi_type must"),
        (ALIGN + POOLING % "bi_type: 1", REGIONS, "mscnn", "belong"),
        ('type: "ROIPooling"' + POOLING % "bi_type: 1", REGIONS, None, "only for ROIAlign"),
        ('type: "ROIAlignment"', REGIONS, None, "pooled_h"),
        (
            'type: "ROIAlignment" roi_alignment_param { pooled_h: 1 pooled_w: 1 spatial_scale: 0 }',
            REGIONS,
            None,
            "scale",
        ),
        (format_deformable("num_output: 1 kernel_size: 1"), MAPS, None, "deformable_group 4 must"),
        (
            format_deformable("num_output: 1 kernel_size: 1 deformable_group: 1"),
            MAPS,
            None,
            "2, 2, 4, 6",
        ),
        (format_deformable("num_output: 1 kernel_size: 1 axis: 2"), MAPS, None, "axis"),
    ],
)
def test_error_names_invalid_field(text, shapes, engine, message):
    with pytest.raises(NetError, match=rf'layer "it" .*{message}'):
        OneLayer(text, *map(np.zeros, shapes), engines={"it": engine})
