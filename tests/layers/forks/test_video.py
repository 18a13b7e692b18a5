"""The forks' layers for clips and volumes, against loops."""

import numpy as np
import pytest

from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

CLIP = sample_normal(2, 3, 5, 6, 8)


def format_window_shapes(kernel, stride, pad):
    named = {"kernel": kernel, "stride": stride, "pad": pad}
    return " ".join(f"{name}_shape {{ dim: {list(dim)} }}" for name, dim in named.items())


def iterate_windows(size, kernel, stride, pad):
    """Each output position with its pixels, truncated at the end of the padding."""
    padded = np.pad(CLIP, [(0, 0), (0, 0), *((p, p) for p in pad)])
    for index in np.ndindex(size):
        slices = (slice(i * s, i * s + k) for i, k, s in zip(index, kernel, stride, strict=True))
        yield index, padded[..., *slices]


@pytest.mark.parametrize(
    ("type", "block", "bias"),
    [
        (
            "Convolution3D",
            "convolution3d_param { num_output: 4 kernel_depth: 2 kernel_size: 3 stride: 2 pad: 1 }",
            (1, 1, 1, 1, 4),
        ),
        (
            "NdConvolution",
            "convolution_param { num_output: 4 "
            f"{format_window_shapes((2, 3, 3), (1, 2, 2), (0, 1, 1))} }}",
            (4,),
        ),
    ],
)
def test_3d_convolution_matches_loop(type, block, bias):
    layer, expected = OneLayer(f'type: "{type}" {block}', CLIP), np.empty((2, 4, 4, 3, 4))
    assert layer.blobs["bias"].shape == bias
    for index, pixels in iterate_windows((4, 3, 4), (2, 3, 3), (1, 2, 2), (0, 1, 1)):
        summed = np.einsum("ncdhw,ocdhw->no", pixels, layer.blobs["weight"])
        expected[..., *index] = summed + layer.blobs["bias"].ravel()
    assert_close(layer.run_jcaffe(), expected, 1e-6)


@pytest.mark.parametrize(
    ("type", "block", "window"),
    [
        (
            "Pooling",
            "pooling_param { kernel_size: 3 stride: 2 }",
            [(2, 3, 4), (3, 3, 3), (2, 2, 2), (0, 0, 0)],
        ),
        (
            "NdPooling",
            f"pooling_param {{ {format_window_shapes((2, 3, 1), (2, 1, 1), (0, 0, 0))} }}",
            [(3, 4, 8), (2, 3, 1), (2, 1, 1), (0, 0, 0)],
        ),
        (
            "Pooling3D",
            "pooling3d_param { pool: AVE kernel_depth: 2 temporal_stride: 2 kernel_size: 3 "
            "stride: 2 pad: 1 }",
            [(3, 4, 5), (2, 3, 3), (2, 2, 2), (0, 1, 1)],
        ),
    ],
)
def test_3d_pooling_matches_loop(type, block, window):
    expected = np.empty((2, 3, *window[0]))
    for index, pixels in iterate_windows(*window):
        expected[..., *index] = (np.mean if "AVE" in block else np.max)(pixels, (2, 3, 4))
    assert_close(OneLayer(f'type: "{type}" {block}', CLIP).run_jcaffe(), expected, 1e-6)


def test_deeplabs_hole_is_dilation():
    text = 'type: "Convolution" convolution_param { num_output: 2 kernel_size: 2 %s: 3 }'
    hole, dilation = (OneLayer(text % name, CLIP[:1, 0]) for name in ("hole", "dilation"))
    assert hole.run_jcaffe().shape == (1, 2, 3, 5)
    np.testing.assert_array_equal(hole.run_jcaffe(), dilation.run_jcaffe())
