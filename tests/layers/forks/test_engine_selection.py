"""Evidence in a net or its weights selects a fork's layer; without any, the net is rejected."""

import numpy as np
import pytest

import jcaffe.pycaffe as caffe
from jcaffe import Net, dnn, formats, registry
from jcaffe.errors import NetError, WeightsError
from tests.support import opencv
from tests.support.compare import assert_close
from tests.support.layer_passes import format_layer_net
from tests.support.one_layer import sample_normal

MAP, IMAGE = (1, 2, 3, 5), (1, 3, 30, 40)
ROI_ALIGN = 'type: "ROIAlign" roi_pooling_param { pooled_h: 2 pooled_w: 2 }'


def get_engine(net):
    return next(node.layer.engine for node in net.plan.nodes if node.name == "it")


def create_stored_layers(blob_count, shape=(1, 2, 1, 1)):
    return [formats.StoredLayer("it", [formats.StoredBlob(np.ones(shape))] * blob_count)]


@pytest.mark.parametrize(
    ("text", "engines"),
    [
        (format_layer_net('type: "BN"', MAP), ("segnet", "pspnet")),
        (format_layer_net('type: "Normalize"', (2, 3)), ("ssd", "normface")),
        (format_layer_net('type: "Warp"', MAP, MAP), ("pwcnet", "liteflownet")),
        (format_layer_net(ROI_ALIGN, MAP, (1, 5)), ("mscnn", "frcnn")),
    ],
)
def test_an_ambiguous_layer_is_rejected_and_each_named_engine_builds(text, engines):
    with pytest.raises(NetError, match='engines=.*"{}".*"{}"'.format(*engines)):
        Net.from_string(text, "train")
    nets = [Net.from_string(text, "train", engines={"it": engine}) for engine in engines]
    assert len({net.plan.nodes[-1].layer.forward for net in nets}) == 2


@pytest.mark.parametrize(
    ("layer_type", "blob_count"), [("BN", 2), ("BN", 4), ("Normalize", 0), ("Normalize", 1)]
)
def test_the_stored_blob_count_selects_the_engine(layer_type, blob_count):
    text = format_layer_net(f'type: "{layer_type}"', (3, 2))
    net = Net.from_string(text, "train", weights=create_stored_layers(blob_count))
    assert len(net.plan.saved_refs) == len(net.replace(train=False).plan.saved_refs) == blob_count


def test_normalize_without_stored_blob_has_no_scale(tmp_path):
    prototxt, weights, x = tmp_path / "net.prototxt", tmp_path / "w", sample_normal(3, 2)
    prototxt.write_text(format_layer_net('type: "Normalize"', x.shape))
    formats.write_weights(weights, create_stored_layers(0))
    with pytest.raises(WeightsError, match=r'weights=.*"normface"'):
        Net.from_prototxt(prototxt).load(weights, partial=True)
    net = caffe.Net(prototxt, weights, caffe.TRAIN)
    assert not net.params
    assert_close(net.forward(x0=x)["y0"], x / np.linalg.norm(x, axis=1, keepdims=True), 1e-6)


def test_other_layers_select_roi_align_and_warp():
    proposer = 'layer { type: "BoxOutput" include { stage: "unused" } }'
    assert (
        get_engine(Net.from_string(format_layer_net(ROI_ALIGN, MAP, (1, 5)) + proposer)) == "mscnn"
    )
    net = Net.from_string("""
        input: "x" input_shape { dim: [1, 2, 3, 5] }
        layer { type: "Convolution" bottom: "x" top: "flow"
                convolution_param { num_output: 2 kernel_size: 1 } }
        layer { type: "Power" bottom: "flow" top: "flow" }
        layer { type: "Warp" bottom: ["x", "flow"] top: "y" }""")
    assert net.plan.nodes[-1].cfg.fork == "pwcnet"


def test_a_preferred_engine_overrides_the_evidence():
    registry.prefer("BN", "pspnet")
    net = Net.from_string(
        format_layer_net('type: "BN"', MAP), "train", weights=create_stored_layers(2)
    )
    assert len(net.plan.saved_refs) == 4


@pytest.mark.parametrize(
    ("prior_count", "engine"), [(21, "faceboxes"), (6, "textboxes"), (3, None)]
)
def test_denser_priors_are_detected_without_a_detection_output(prior_count, engine):
    text = format_layer_net(
        'type: "PriorBox" prior_box_param { min_size: [32, 64, 128] }', MAP, IMAGE
    )
    text += f"""
        layer {{ type: "Convolution" bottom: "x0" top: "offsets"
                 convolution_param {{ num_output: {4 * prior_count} kernel_size: 1 }} }}
        layer {{ type: "Permute" bottom: "offsets" top: "permuted" }}"""
    if engine:
        with pytest.raises(NetError, match=f'"{engine}"'):
            Net.from_string(text)
    net = Net.from_string(text, engines={"PriorBox": engine})
    assert net.shapes["y0"] == (1, 2, np.prod(net.shapes["offsets"]))


@pytest.mark.parametrize("clip", ["", "clip: false"])
def test_dnn_computes_opencvs_priors(tmp_path, clip):
    block = f"min_size: 12.75 max_size: 25.5 aspect_ratio: 2 variance: 0.1 {clip}"
    prototxt, tops = tmp_path / "net.prototxt", []
    prototxt.write_text(
        format_layer_net(f'type: "PriorBox" prior_box_param {{ {block} }}', MAP, IMAGE)
    )
    for net in (dnn.readNetFromCaffe(prototxt), opencv.read_net(prototxt, "")):
        net.setInput(sample_normal(*MAP), "x0")
        net.setInput(sample_normal(*IMAGE), "x1")
        tops.append(net.forward())
    assert_close(*tops, 1e-6)
