"""Mish, GRN, PixelShuffle and SpatialDropout, against their formulas in float64."""

import jax
import numpy as np
import pytest

from jcaffe.errors import NetError
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal


def compute_gradient(layer, dy):
    def compute_top(inputs):
        return layer.net.apply({}, {}, inputs, key=jax.random.key(0))[0]["y0"]

    return jax.vjp(compute_top, layer.inputs)[1](dy)[0]["x0"]


def test_mish_keeps_its_precision_in_both_tails():
    x = np.float32([-1e30, -60, -21, -5, -0.1, 0, 1e-4, 3, 19, 21, 100, 1e30])
    layer, wide = OneLayer('type: "Mish"', x), x.astype(np.float64)
    np.testing.assert_allclose(layer.run_jcaffe(), wide * np.tanh(np.logaddexp(0, wide)), rtol=1e-6)
    assert compute_gradient(layer, np.ones_like(x))[np.array([0, -2, -1])].tolist() == [0, 1, 1]


def test_grn():
    x = sample_normal(2, 3, 4, 5)
    expected = x / np.sqrt((x.astype(np.float64) ** 2).sum(axis=1, keepdims=True) + 0.5)
    assert_close(OneLayer('type: "GRN" grn_param { bias: 0.5 }', x).run_jcaffe(), expected, 1e-6)
    passthrough = OneLayer('type: "GRN" grn_param { dummy_backward: true }', x)
    assert_close(compute_gradient(passthrough, 2 * x), 2 * x, 0)
    with pytest.raises(NetError, match="bias must not be negative"):
        OneLayer('type: "GRN" grn_param { bias: -1 }', x)


@pytest.mark.parametrize("block", ["pixel_shuffle_param", "pixelshuffle_param"])
def test_pixel_shuffle(block):
    x, expected = sample_normal(2, 8, 3, 5), np.empty((2, 2, 6, 10))
    for n, c, h, w in np.ndindex(expected.shape):
        expected[n, c, h, w] = x[n, 4 * c + 2 * (h % 2) + w % 2, h // 2, w // 2]
    text = f'type: "PixelShuffle" {block} {{ upscale_factor: 2 }}'
    assert_close(OneLayer(text, x).run_jcaffe(), expected, 0)
    with pytest.raises(NetError, match="upscale_factor 2 must divide 6 channels"):
        OneLayer(text, x[:, :6])
    with pytest.raises(NetError, match="upscale_factor must be given"):
        OneLayer('type: "PixelShuffle"', x)


@pytest.mark.parametrize(
    "text", ['type: "SpatialDropout" spatial_dropout_param', 'type: "ChannelDropout" dropout_param']
)
def test_spatial_dropout_drops_entire_channels(text):
    x, text = sample_normal(40, 50, 2, 3), text + " { dropout_ratio: 0.2 }"
    assert_close(OneLayer(text, x).run_jcaffe(), x, 0)
    layer = OneLayer(text, x, phase="train")
    y = np.asarray(layer.net.apply({}, {}, layer.inputs, key=jax.random.key(0))[0]["y0"])
    kept = y[:, :, :1, :1] != 0
    assert_close(y, kept * x / 0.8, 1e-6)
    assert abs(kept.mean() - 0.8) < 0.03 and (kept[0] != kept[1]).any()
    assert_close(compute_gradient(layer, x), y, 1e-6)
