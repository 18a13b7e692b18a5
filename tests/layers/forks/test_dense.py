"""AutoCrop against Crops with known offsets, and Tiling against its formula."""

import re

import jax
import numpy as np
import pytest

import jcaffe.pycaffe as caffe
from jcaffe import Net, dnn
from jcaffe.errors import NetError
from tests.graph.test_coordinate_maps import format_fcn
from tests.onnx.models import assert_onnx_matches_layer, assert_onnx_matches_net
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

EXPLICIT_CROP_TEXT = format_fcn(
    crop="crop_param { offset: [4, 2] }"
)  # test_coordinate_maps verifies these.


def replace_crop_with_auto_crop(text):
    return text.replace('"Crop"', '"AutoCrop"')


def get_auto_crop_offsets(text):
    nodes = Net.from_string(text).plan.nodes
    return [node.cfg.offset for node in nodes if node.layer.type == "AutoCrop"]


def create_auto_crop_text(*layers):
    """Return a net that applies ``layers`` to its input, then crops to the input's size."""
    text = 'input: "b0" input_shape { dim: [1, 2, 8, 8] }'
    for i, layer_fields in enumerate(layers):
        text += f'layer {{ bottom: "b{i}" top: "b{i + 1}" type: {layer_fields} }}'
    return text + f'layer {{ type: "AutoCrop" bottom: ["b{len(layers)}", "b0"] top: "y" }}'


def format_convolution(fields):
    return f'"Convolution" convolution_param {{ num_output: 2 {fields} }}'


def test_auto_crop_finds_the_offsets_of_hed(shared):
    text = (shared / "corpus/s9xie+hed/examples/hed/deploy.prototxt").read_text()
    assert get_auto_crop_offsets(re.sub("['\"]Crop['\"]", '"AutoCrop"', text)) == [
        (offset, offset) for offset in (34, 35, 36, 38, 42)
    ]


def test_auto_crop_traces_position_preserving_layers_and_crops():
    wide = format_convolution("kernel_size: 1 pad_h: 3 pad_w: 1")
    preserving = [
        '"BatchNorm"',
        '"Scale"',
        '"LRN"',
        '"Softmax"',
        '"Concat"',
        '"Dropout"',
        '"PReLU"',
    ]
    suffix = f"""
        layer {{ type: "Slice" bottom: "y" top: ["first", "second"] }}
        layer {{ type: {format_convolution("kernel_size: 3 pad: 3")} bottom: "second" top: "wide" }}
        layer {{ type: "AutoCrop" bottom: ["wide", "b0"] top: "z" }}"""
    assert get_auto_crop_offsets(create_auto_crop_text(wide, *preserving) + suffix) == [
        (3, 1),
        (2, 2),
    ]


def test_auto_crop_stays_aligned_at_other_sizes_through_every_interface(tmp_path):
    net, reference = (
        Net.from_string(replace_crop_with_auto_crop(format_fcn())),
        Net.from_string(EXPLICIT_CROP_TEXT),
    )
    weights = reference.init(jax.random.key(0))
    files = [str(tmp_path / "net.prototxt"), str(tmp_path / "net.caffemodel")]
    (tmp_path / "net.prototxt").write_text(replace_crop_with_auto_crop(format_fcn()))
    net.save(files[1], *weights)
    pycaffe_net, dnn_net = caffe.Net(*files, caffe.TEST), dnn.readNetFromCaffe(*files)
    batches = [{"x": sample_normal(1, 1, *size)} for size in ((12, 16), (21, 9), (7, 30))]
    for inputs in batches:
        expected = reference.apply(*weights, inputs, outputs=["y"])[0]["y"]
        pycaffe_net.blobs["x"].reshape(*inputs["x"].shape)
        pycaffe_net.blobs["x"].data[...] = inputs["x"]
        dnn_net.setInput(inputs["x"], "x")
        assert_close(pycaffe_net.forward()["y"], expected, 1e-6)
        assert_close(dnn_net.forward("crop"), expected, 1e-6)
    assert_onnx_matches_net(tmp_path, net, *weights, *batches, outputs=["y"], dynamic_size=True)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (format_convolution("kernel_size: 1 stride: 2"), "spans 1/2"),
        (format_convolution("kernel_size: 2 pad: 1"), "starts at pixel 0.5"),
        (format_convolution("kernel_h: 1 kernel_w: 3"), "in width, bottom 1 starts at pixel -1"),
        ('"Interp" interp_param { height: 8 width: 8 }', 'coordinate map of "b1"'),
        ('"Flip"', 'coordinate map of "b1"'),
        ('"Pooling" pooling_param { global_pooling: true }', 'coordinate map of "b1"'),
        ('"Flatten"', "4 axes"),
    ],
)
def test_auto_crop_rejects_unalignable_bottoms(layer, message):
    with pytest.raises(NetError, match=message):
        Net.from_string(create_auto_crop_text(layer))


def test_tiling_matches_formula():
    x = sample_normal(2, 18, 4, 5)
    expected = np.empty((2, 2, 12, 15), np.float32)
    for c, i, j in np.ndindex(2, 3, 3):
        expected[:, c, i::3, j::3] = x[:, 9 * c + 3 * i + j]
    assert_close(
        OneLayer('type: "Tiling" tiling_param { tile_dim: 3 }', x).run_jcaffe(), expected, 0
    )


def test_use_blob_size_overrides_other_interp_fields(tmp_path):
    x, size_reference = sample_normal(2, 3, 5, 8), sample_normal(1, 1, 7, 4)
    text = 'type: "Interp" interp_param { use_blob_size: true zoom_factor: 2 }'
    actual = assert_onnx_matches_layer(tmp_path, OneLayer(text, x, size_reference))
    assert_close(actual, OneLayer('type: "Interp"', x, size_reference).run_jcaffe(), 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('"Tiling"', "tile_dim must be given"),
        ('"Tiling" tiling_param { tile_dim: 3 }', "must divide 4 channels"),
        ('"Interp" interp_param { use_blob_size: true }', "use_blob_size needs a second bottom"),
    ],
)
def test_invalid_config_is_rejected(text, message):
    with pytest.raises(NetError, match=message):
        OneLayer(f"type: {text}", sample_normal(2, 4, 3, 5))
