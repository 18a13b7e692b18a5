"""Interp, and both layers named Upsample and BN, against loops and against OpenCV."""

import numpy as np
import pytest

from jcaffe import Net
from jcaffe.errors import DataError
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

X = sample_normal(2, 3, 5, 8)


@pytest.mark.parametrize(
    ("fields", "size", "source"),
    [
        ("zoom_factor: 3 height: 2 width: 2", (13, 22), X),
        ("shrink_factor: 3", (2, 3), X),
        ("shrink_factor: 2 zoom_factor: 4", (9, 13), X),
        ("height: 1 width: 11", (1, 11), X),
        ("zoom_factor: 2 pad_beg: -1 pad_end: -2", (3, 9), X[..., 1:-2, 1:-2]),
        ("", (7, 4), X),
    ],
)
def test_interp(fields, size, source):
    def resize_linear(line, count):
        return np.interp(np.linspace(0, len(line) - 1, count), np.arange(len(line)), line)

    for axis, count in zip((2, 3), size, strict=True):
        source = np.apply_along_axis(resize_linear, axis, source, count)
    size_reference = () if fields else (sample_normal(1, 1, *size),)
    layer = OneLayer(f'type: "Interp" interp_param {{ {fields} }}', X, *size_reference)
    assert_close(layer.run_jcaffe(), source, 1e-6)


def test_interp_matches_opencv(tmp_path):
    layer = OneLayer('type: "Interp" interp_param { height: 9 width: 5 }', X)
    assert_close(layer.run_jcaffe(), layer.run_opencv(tmp_path), 1e-6)


def test_upsample_of_one_bottom_repeats_pixels():
    y = OneLayer('type: "Upsample" upsample_param { scale: 3 }', X).run_jcaffe()
    assert_close(y, X.repeat(3, axis=2).repeat(3, axis=3), 0)


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ('"Upsample" upsample_param { pad_out_h: true }', (9, 16)),
        ('"Upsample" upsample_param { scale_h: 2 scale_w: 3 }', (10, 24)),
        ('"Upsample" upsample_param { scale: 2 upsample_h: 6 upsample_w: 7 }', (6, 7)),
        ('"UnPooling" unpooling_param { unpool: MAX stride: 2 unpool_h: 6 unpool_w: 7 }', (6, 7)),
    ],
)
def test_masked_upsample_keeps_last_value_of_duplicate_index(fields, size):
    mask = np.random.default_rng(0).integers(0, np.prod(size), X.shape)
    expected = np.zeros((2, 3, *size))
    for n, c, h, w in np.ndindex(X.shape):
        expected[n, c].flat[mask[n, c, h, w]] = X[n, c, h, w]
    layer = OneLayer(f"type: {fields}", X, mask.astype(np.float32))
    assert_close(layer.run_jcaffe(), expected, 0)


def test_unpooling_reads_the_first_channels_of_a_wider_mask():
    mask, expected = np.random.default_rng(0).integers(0, 49, (2, 6, 5, 8)), np.zeros((2, 3, 7, 7))
    for n, c, h, w in np.ndindex(X.shape):
        expected[n, c].flat[mask[n, c, h, w]] = X[n, c, h, w]
    text = 'type: "Unpooling" unpooling_param { unpool_size: 7 }'
    assert_close(OneLayer(text, X, mask.astype(np.float32)).run_jcaffe(), expected, 0)


def test_upsample_restores_pooling_maxima():
    net = Net.from_string("""
        input: "x" input_shape { dim: [2, 3, 5, 8] }
        layer { type: "Pooling" bottom: "x" top: "p" top: "mask"
                pooling_param { kernel_size: 2 stride: 2 } }
        layer { type: "Upsample" bottom: "p" bottom: "mask" top: "y"
                upsample_param { pad_out_h: true } }""")
    expected = np.zeros_like(X)
    for n, c, h, w in np.ndindex(X.shape):
        if X[n, c, h, w] == X[n, c, h - h % 2 :, w - w % 2 :][:2, :2].max():
            expected[n, c, h, w] = X[n, c, h, w]
    assert_close(net.apply({}, {}, {"x": X})[0]["y"], expected, 0)


def test_out_of_range_mask_index_raises():
    with pytest.raises(DataError, match="index 160 is out of range for 160 pixels"):
        OneLayer('type: "Upsample"', X, np.full_like(X, 160)).run()


MEAN, VARIANCE = (moment(X, axis=(0, 2, 3), keepdims=True) for moment in (np.mean, np.var))


def test_segnet_bn_uses_batch_statistics_in_test_phase():
    layer = OneLayer('type: "BN" bn_param { scale_filler { value: 1 } }', X, tops=3)
    y = (X - MEAN) / np.sqrt(VARIANCE + 1e-9) * layer.blobs["scale"] + layer.blobs["shift"]
    assert_close(layer.run()[0], [y, MEAN, VARIANCE], 1e-5)


def test_segnets_bn_for_inference_only_scales_and_shifts():
    layer = OneLayer('type: "BN" bn_param { bn_mode: INFERENCE }', X)
    assert [ref.name for ref in layer.net.plan.parameter_refs] == ["scale", "shift"]
    assert_close(layer.run_jcaffe(), X * layer.blobs["scale"] + layer.blobs["shift"], 1e-6)


@pytest.mark.parametrize(("phase", "frozen"), [("train", False), ("train", True), ("test", False)])
def test_pspnet_bn_matches_formula(phase, frozen):
    text = f'type: "BN" bn_param {{ momentum: 0.75 eps: 0.1 frozen: {frozen} }}'
    layer = OneLayer(text, X, phase=phase)
    assert [ref.name for ref in layer.net.plan.parameter_refs] == [
        "slope",
        "bias",
        "mean",
        "variance",
    ]
    assert bool(layer.params) != frozen  # Frozen blobs are state, not parameters.
    blobs, is_training = layer.blobs, phase == "train" and not frozen
    mean, variance = (MEAN, VARIANCE) if is_training else (blobs["mean"], blobs["variance"])
    (y,), state = layer.run()
    assert_close(y, (X - mean) / np.sqrt(variance + 0.1) * blobs["slope"] + blobs["bias"], 1e-5)
    assert_close(state["mean"], 0.75 * blobs["mean"] + 0.25 * mean, 1e-6)
    assert_close(state["variance"], 0.75 * blobs["variance"] + 0.25 * variance, 1e-6)
