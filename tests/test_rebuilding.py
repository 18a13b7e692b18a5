"""A rebuilt net keeps the layers that it was first built with."""

import numpy as np
import pytest

import jcaffe
import jcaffe.pycaffe as caffe
from jcaffe import Net, dnn
from jcaffe.compose import layers as L

TEXT = """
    input: "x" input_shape { dim: [1, 1] }
    layer { name: "a" type: "Times" bottom: "x" top: "y" }
    layer { name: "b" type: "TrainTimes" bottom: "y" top: "y" include { phase: TRAIN } }"""


def register_times(factor, **declarations):
    return jcaffe.layer("Times", "TrainTimes", **declarations)(lambda cfg, params, x: factor * x)


def compute_output(net):
    (y,) = net.apply({}, {}, {"x": np.ones(net.inputs["x"])})[0].values()
    return float(y[0, 0])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"train": True}, 2),
        ({"shapes": {"x": (3, 2)}}, 2),
        ({"phase": "train"}, 4),
        ({"engines": {"a": "early"}}, 5),
        ({"engines": {"a": "late"}}, 7),
    ],
)
def test_replace_ignores_later_registrations(changes, expected):
    register_times(2)
    register_times(5, engine="early")
    net = Net.from_string(TEXT)
    register_times(3)
    register_times(6, engine="early")
    register_times(7, engine="late")
    jcaffe.registry.prefer("Times", "late")
    assert compute_output(net.replace(level=1).replace(**changes)) == expected


def test_replace_ignores_later_def_backward():
    layer = register_times(2)
    net = Net.from_string(TEXT)
    layer.def_backward(lambda cfg, params, x, y, dy: ({}, 0 * dy))
    assert net.replace(train=True).plan.nodes[-1].layer.backward is None


def test_top_pins_existing_layers_while_new_layers_use_registry():
    register_times(2)
    register_times(5, engine="other")
    net = Net.from_string(TEXT, "train", engines={"b": "other"})
    register_times(3)
    extended = Net.from_layers(L.Times(net.top("y")))
    assert compute_output(extended) == compute_output(extended.replace(train=True)) == 2 * 5 * 3


def test_top_preserves_values_of_redeclared_block():
    def register_with_default(default):
        @jcaffe.config("times_param")
        class TimesParameter:
            factor: float = default

        jcaffe.layer("Times", config=TimesParameter)(lambda cfg, params, x: cfg.factor * x)

    register_with_default(2.0)
    net = Net.from_string(TEXT.replace('"Times"', '"Times" times_param { factor: 2 }'))
    register_with_default(3.0)
    assert compute_output(Net.from_layers(net.top("y"))) == 2


def test_pycaffe_and_dnn_nets_ignore_later_registrations(tmp_path):
    prototxt, x = tmp_path / "net.prototxt", np.ones((3, 1), np.float32)
    prototxt.write_text(TEXT + 'layer { name: "c" type: "Bias" bottom: "y" top: "z" }')
    register_times(2)
    pycaffe_net, dnn_net = caffe.Net(prototxt, caffe.TEST), dnn.readNetFromCaffe(prototxt)
    dnn_net.setInput(x)
    for bias in (0, 10):
        register_times(3 + bias)
        dnn_net.getLayer("c").blobs = [np.float32([bias])]
        np.testing.assert_array_equal(dnn_net.forward(), 2 * x + bias)
    pycaffe_net.blobs["x"].reshape(*x.shape)
    np.testing.assert_array_equal(pycaffe_net.forward(x=x)["z"], 2 * x)
