"""NVCaffe's BatchNorm against its formula, for each field and blob order that NVCaffe loads."""

import jax
import numpy as np
import pytest

import jcaffe.pycaffe as caffe
from jcaffe import Net, dnn, formats
from jcaffe.errors import JcaffeWarning, WeightsError
from tests.support.compare import assert_close
from tests.support.one_layer import sample_normal

CURRENT_ORDER = ("mean", "variance", "factor", "scale", "bias")
DIGITS_ORDER = ("scale", "bias", "mean", "variance", "factor")
VALUES = {"mean": [0.5, -2, 3], "variance": [2e-5, 4, 1], "scale": [2, -3, 1], "bias": [0.25, 1, 0]}


def format_net(fields, channels=3, net_fields="", layer_fields=""):
    return f"""{net_fields} input: "x" input_shape {{ dim: [2, {channels}, 4, 5] }}
        layer {{ name: "bn" type: "BatchNorm" bottom: "x" top: "y" {layer_fields}
                 batch_norm_param {{ {fields} }} }}"""


def create_blobs(channels=3, factor=1):
    return {k: np.float32(v[:channels]) for k, v in VALUES.items()} | {
        "factor": np.float32([factor])
    }


def write_blobs(path, arrays):
    formats.write_weights(path, [formats.StoredLayer("bn", list(map(formats.StoredBlob, arrays)))])
    return path


def apply_batch_norm(x, blobs):
    mean, variance, scale, bias = (blobs[name].reshape(-1, 1, 1) for name in VALUES)
    return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("factor", [0, 1])
@pytest.mark.parametrize("order", [CURRENT_ORDER, DIGITS_ORDER])
@pytest.mark.parametrize("shape", [(-1,), (1, -1, 1, 1)])
def test_every_blob_order_and_shape_loads(tmp_path, channels, factor, order, shape):
    net = Net.from_string(format_net("scale_filler { value: 1 }", channels))
    blobs = create_blobs(channels, factor)
    params, state = net.load(write_blobs(tmp_path / "w", [blobs[k].reshape(shape) for k in order]))
    assert_close(params["bn"] | state["bn"], blobs, 0)


@pytest.mark.parametrize("factor", [0, 1, 999])
def test_inference_ignores_use_global_stats_a_small_eps_and_the_factor(tmp_path, factor):
    net = Net.from_string(format_net("scale_bias: true use_global_stats: false eps: 1e-9"))
    blobs, x = create_blobs(factor=factor), sample_normal(2, 3, 4, 5)
    weights = net.load(write_blobs(tmp_path / "w", [blobs[name] for name in CURRENT_ORDER]))
    assert_close(net.apply(*weights, {"x": x})[0]["y"], apply_batch_norm(x, blobs), 1e-5)


@pytest.mark.parametrize(
    ("fields", "net_fields", "is_nvcaffe"),
    [
        ("", "", False),
        ("scale_bias: true", "", True),
        ("scale_bias: false", "", True),
        ("", "default_forward_type: FLOAT16", True),
    ],
)
def test_only_nvcaffe_trains_with_batch_statistics_despite_use_global_stats(
    fields, net_fields, is_nvcaffe
):
    first = Net.from_string(format_net(f"{fields} use_global_stats: true", net_fields=net_fields))
    net, x = Net.from_string(first.to_prototxt(), "train"), sample_normal(2, 3, 4, 5) + 2
    _, state = net.apply(*net.init(jax.random.key(0)), {"x": x})
    assert_close(state["bn"]["mean"], x.mean((0, 2, 3)) * is_nvcaffe, 1e-5)


def test_param_cannot_change_nvcaffes_multipliers():
    text = format_net("scale_bias: true", layer_fields="param { lr_mult: 0 } " * 4)
    with pytest.warns(JcaffeWarning, match='"scale" are always 1'):
        assert Net.from_string(text).lr_mult == {"bn": {"scale": 1, "bias": 1}}
    assert Net.from_string(text, engines={"bn": "caffe"}).lr_mult["bn"]["scale"] == 0


def test_digits_weights_select_their_engine_in_a_net_without_nvcaffes_fields(tmp_path):
    blobs, x, prototxt = (
        create_blobs(factor=0),
        sample_normal(2, 3, 4, 5),
        tmp_path / "net.prototxt",
    )
    prototxt.write_text(format_net(""))
    weights = write_blobs(tmp_path / "w", [blobs[name] for name in DIGITS_ORDER])
    with pytest.raises(WeightsError, match=r'weights=.*"digits"'):
        Net.from_prototxt(prototxt).load(weights)
    caffe.Net(prototxt, weights, caffe.TEST).save(tmp_path / "saved")
    net = dnn.readNetFromCaffe(prototxt, tmp_path / "saved")
    net.setInput(x)
    assert_close(net.forward(), apply_batch_norm(x, blobs), 1e-5)
