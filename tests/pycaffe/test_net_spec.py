"""NetSpec, coord_map and draw. One generator script runs under Caffe and under jcaffe."""

import textwrap

import jax
import numpy as np
import pytest
from google.protobuf import text_format

import jcaffe
import jcaffe.pycaffe
from jcaffe.pycaffe import coord_map, draw
from jcaffe.pycaffe.net_spec import NetSpec
from jcaffe.pycaffe.net_spec import layers as L

GENERATOR = """
L, P = caffe.layers, caffe.params
n = caffe.NetSpec()
n.data, n["label"] = L.DummyData(shape=[dict(dim=[1, 3, 40, 40]), dict(dim=[1])], ntop=2)
n.conv = L.Convolution(n.data, num_output=4, kernel_size=5, pad=20, dilation=2,
                       param=[dict(lr_mult=1), dict(lr_mult=2, decay_mult=0)],
                       weight_filler=dict(type="xavier"))
n.relu = L.ReLU(n.conv, in_place=True)
pooled = L.Pooling(L.TanH(L.TanH(n.relu)), pool=P.Pooling.AVE, kernel_size=2, stride=2)
n.up = L.Deconvolution(pooled, convolution_param=dict(num_output=2, kernel_size=4, stride=2))
n.score = crop(n.up, n.data)
n.mixed = L.Eltwise(n.score, n.score, operation=P.Eltwise.SUM, coeff=[1, 0.5], name="sum")
n.quiet = L.Silence(n.label, ntop=0)
n.odd = L.NoSuchType(n.mixed, include=dict(phase=caffe.TRAIN), loss_weight=2)
result = [str(n.to_proto()), str(n.conv.to_proto()), str(caffe.to_proto(pooled))]
"""


def generate_prototxts():
    namespace = {"caffe": jcaffe.pycaffe, "crop": coord_map.crop}
    exec(GENERATOR, namespace)
    return namespace["result"]


def parse_net(text):
    return text_format.Parse(text, jcaffe.schema.get_message_class("NetParameter")())


def test_generated_prototxt_matches_caffe(caffe):
    expected = caffe.run_python("from caffe.coord_map import crop" + textwrap.dedent(GENERATOR))
    assert list(map(parse_net, generate_prototxts())) == list(map(parse_net, expected))


def test_generated_names_and_crop_offsets():
    layers = {layer.name: layer for layer in parse_net(generate_prototxts()[0]).layer}
    assert " ".join(layers) == "data conv relu TanH1 TanH2 Pooling1 up score sum quiet odd"
    assert (list(layers["relu"].top), list(layers["quiet"].top)) == (["conv"], [])
    assert list(layers["score"].crop_param.offset) == [17]


def test_crop_preserves_impulse_position():
    ones = {"weight_filler": {"value": 1}, "num_output": 1}
    x = L.Input(shape=(1, 1, 9, 9), name="x")
    wide = L.Convolution(x, kernel_h=3, kernel_w=5, pad_h=4, pad_w=3, **ones)
    net = jcaffe.Net.from_layers(coord_map.crop(L.Deconvolution(wide, kernel_size=3, **ones), x))
    image = np.zeros((1, 1, 9, 9))
    image[0, 0, 3, 5] = 1
    (y,) = net.apply(*net.init(jax.random.key(0)), {"x": image})[0].values()
    centre = [(np.asarray(y[0, 0]) * grid).sum() / y.sum() for grid in np.indices((9, 9))]
    np.testing.assert_allclose(centre, [3, 5], rtol=1e-6)


def test_crop_rejects_unalignable_tops():
    x = L.Input(shape=(1, 1, 8, 8))
    with pytest.raises(AssertionError, match="scale"):
        coord_map.crop(L.Pooling(x, kernel_size=2, stride=2), x)
    with pytest.raises(RuntimeError, match="no common ancestor"):
        coord_map.crop(L.InnerProduct(x, num_output=1), x)


def test_missing_top_raises_attribute_error():
    assert not hasattr(NetSpec(), "absent")


@pytest.mark.usefixtures("graphviz")
def test_draw_accepts_unknown_layer_types(tmp_path):
    net = parse_net(generate_prototxts()[0])
    draw.draw_net_to_file(net, str(tmp_path / "net.svg"))
    assert "NoSuchType" in (tmp_path / "net.svg").read_text()
    assert b"NoSuchType" not in draw.draw_net(net, "TB", "svg", phase=1)
    pytest.importorskip("pydot")
    assert len(draw.get_pydot_graph(net, "LR").get_edges()) > 10
