"""The layers of the mobile nets and of waifu2x, against loops and against OpenCV."""

import numpy as np
import pytest

from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

X = 5 * sample_normal(2, 6, 4, 5)
SHUFFLE = 'type: "ShuffleChannel" shuffle_channel_param { group: 2 }'


@pytest.mark.parametrize(
    ("type", "fields"),
    [
        ("DepthwiseConvolution", "num_output: 6 group: 6"),
        ("DepthwiseConvolution", "num_output: 6"),
        ("ConvolutionDepthwise", "num_output: 99"),
    ],
)
def test_depthwise_layers_filter_channels_independently(type, fields):
    layer = OneLayer(f'type: "{type}" convolution_param {{ kernel_size: 2 {fields} }}', X)
    expected, (bias, weight) = np.empty((2, 6, 3, 4)), layer.blobs.values()
    assert weight.shape == (6, 1, 2, 2)
    for n, c, h, w in np.ndindex(expected.shape):
        expected[n, c, h, w] = (X[n, c, h : h + 2, w : w + 2] * weight[c, 0]).sum() + bias[c]
    assert_close(layer.run_jcaffe(), expected, 1e-6)


def test_shuffle_channel():
    assert_close(OneLayer(SHUFFLE, X).run_jcaffe(), X[:, [0, 3, 1, 4, 2, 5]], 0)


def test_relu6():
    layer = OneLayer('type: "ReLU6" relu6_param { negative_slope: 0.5 }', X)
    assert_close(layer.run_jcaffe(), np.minimum(np.maximum(X, 0) + np.minimum(X, 0) / 2, 6), 0)


@pytest.mark.parametrize(("low", "high"), [(-1, 2), (3, 1)])
def test_brelu(low, high):
    layer = OneLayer(f'type: "BReLU" brelu_param {{ minval: {low} maxval: {high} }}', X)
    assert_close(layer.run_jcaffe().ravel(), np.array([min(max(x, low), high) for x in X.flat]), 0)


@pytest.mark.parametrize("shape", [(2, 6), (2, 6, 1, 1)])
def test_axpy(shape):
    a, y = sample_normal(2, 6, 1, 1, seed=1), sample_normal(*X.shape, seed=2)
    assert_close(OneLayer('type: "Axpy"', a.reshape(shape), X, y).run_jcaffe(), a * X + y, 1e-6)


def test_crop_center():
    layer = OneLayer('type: "CropCenter" crop_center_param { crop_size: [0, 1, 0, 2] }', X)
    assert_close(layer.run_jcaffe(), X[:, 1:5, :, 2:3], 0)


@pytest.mark.parametrize("case", [(SHUFFLE, X), ('type: "ReLU6"', X)], ids=lambda c: c[0])
def test_mobile_layers_match_opencv(case, tmp_path):
    layer = OneLayer(*case)
    assert_close(layer.run_jcaffe(), layer.run_opencv(tmp_path), 1e-6)
