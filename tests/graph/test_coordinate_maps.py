"""A Crop with no crop_param, whose result differs between Caffe and HED's fork."""

import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jcaffe.pycaffe as caffe
from jcaffe import Net, formats
from jcaffe.errors import NetError
from jcaffe.graph.coordinate_maps import AxisMap, compute_window_map
from jcaffe.schema import LayerParameter


def get_offsets(net):
    return [node.cfg.offset for node in net.plan.nodes if node.layer.type.endswith("Crop")]


def format_fcn(pad_h=5, pad_w=3, crop="", like="x"):
    return f"""
        input: "x" input_shape {{ dim: [1, 1, 12, 16] }}
        input: "other" input_shape {{ dim: [1, 1, 12, 16] }}
        layer {{ type: "Convolution" bottom: "x" top: "c" convolution_param {{
                 num_output: 1 kernel_size: 3 dilation: 2 pad_h: {pad_h} pad_w: {pad_w}
                 weight_filler {{ value: 1 }} }} }}
        layer {{ type: "ReLU" bottom: "c" top: "c" }}
        layer {{ type: "Pooling" bottom: "c" top: "p"
                 pooling_param {{ pool: AVE kernel_size: 2 stride: 2 }} }}
        layer {{ type: "Deconvolution" bottom: "p" top: "up" convolution_param {{
                 num_output: 1 kernel_size: 4 stride: 2 weight_filler {{ type: "bilinear" }} }} }}
        layer {{ name: "crop" type: "Crop" bottom: "up" bottom: "{like}" top: "y" {crop} }}"""


def test_hed_engine_aligns_and_caffe_engine_uses_zero_offsets():
    x = np.zeros((1, 1, 12, 16))
    x[..., 5:7, 7:9] = 1

    def compute_centroid(engine):
        net = Net.from_string(format_fcn(), engines={"Crop": engine})
        y = np.asarray(net.apply(*net.init(jax.random.key(0)), {"x": x, "other": x})[0]["y"])[0, 0]
        return (np.indices(y.shape) * y).sum(axis=(1, 2)) / y.sum()

    assert compute_centroid("hed") == pytest.approx([5.5, 7.5])
    assert compute_centroid("caffe")[1] == pytest.approx(7.5 + 2)


def test_a_misaligned_crop_without_evidence_is_rejected():
    with pytest.raises(NetError, match=r'"crop".*--engine Crop=.*"hed".*4 offset: 2.*"caffe"'):
        Net.from_string(format_fcn())


@pytest.mark.parametrize(
    "text",
    [
        format_fcn(crop="crop_param { axis: 2 }"),
        format_fcn(pad_h=1, pad_w=1),
        format_fcn(like="other"),
        format_fcn()
        + 'layer { type: "Crop" bottom: ["up", "x"] top: "z" crop_param { offset: 1 } }',
    ],
    ids=["has crop_param", "aligned", "unrelated bottoms", "crop_param on another layer"],
)
def test_other_crops_start_at_zero_as_in_caffe(text):
    assert get_offsets(Net.from_string(text))[0] == ()


def test_layer_in_another_phase_selects_hed_for_every_crop_without_crop_param():
    extra_layers = """
        layer { type: "ImageLabelmapData" top: "image" include { phase: TRAIN } }
        layer { type: "Convolution" bottom: "y" top: "wide"
                convolution_param { num_output: 1 kernel_size: 1 pad: 3 } }
        layer { type: "Crop" bottom: "wide" bottom: "x" top: "z" }"""
    assert get_offsets(Net.from_string(format_fcn() + extra_layers)) == [(4, 2), (3, 3)]


def test_the_data_layer_in_a_weights_file_selects_heds_crop(tmp_path):
    text = re.sub(r'{ type: "(\w+olution)"', r'{ name: "\1" type: "\1"', format_fcn())
    prototxt, weights = tmp_path / "net.prototxt", tmp_path / "net.caffemodel"
    prototxt.write_text(text)
    explicit = Net.from_string(text, engines={"Crop": "hed"})
    params, state = explicit.init(jax.random.key(0))
    explicit.save(weights, params, state)
    data = formats.StoredLayer("data", [], LayerParameter(type="ImageLabelmapData"))
    formats.write_weights(weights, [data, *formats.read_weights(weights)])
    x = np.random.default_rng(0).normal(size=(1, 1, 12, 16))
    actual = caffe.Net(prototxt, weights, caffe.TEST).forward(x=x, other=x)["y"]
    expected = explicit.apply(params, state, {"x": x, "other": x})[0]["y"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_the_v1_crop_of_the_first_fcns_aligns():
    text = """
        input: "x" input_dim: [1, 1, 4, 5]
        layers { type: CONVOLUTION bottom: "x" top: "c"
                 convolution_param { num_output: 1 kernel_size: 1 pad: 2 } }
        layers { type: CROP bottom: "c" bottom: "x" top: "y" }"""
    assert get_offsets(Net.from_string(text)) == [(2, 2)]


def test_hed_deploy_offsets(shared):
    net = Net.from_prototxt(
        shared / "corpus/s9xie+hed/examples/hed/deploy.prototxt", engines={"Crop": "hed"}
    )
    assert get_offsets(net) == [(offset,) * 2 for offset in (34, 35, 36, 38, 42)]


@given(*[st.integers(1, 9)] * 4)
def test_a_window_is_centred_on_the_mean_of_the_pixels_that_it_reads(kernel, stride, pad, dilation):
    axis_map = compute_window_map(kernel, stride, pad, dilation)
    assert axis_map.scale * 5 + axis_map.shift == np.mean(
        5 * stride - pad + dilation * np.arange(kernel)
    )
    assert axis_map.invert().compose(axis_map) == AxisMap()
