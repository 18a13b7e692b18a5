"""A two-stage detector computes the same values with few programs, for any region count."""

import jax
import numpy as np
import pytest

import jcaffe.pycaffe as caffe
from jcaffe import Net, dnn
from jcaffe.backends import get_backend
from jcaffe.frontend import Runner
from jcaffe.onnx import export
from jcaffe.runtime import cache
from jcaffe.runtime.dynamic_shapes.roi_padding import round_up_row_count
from jcaffe.runtime.partition import partition_plan
from tests.frontend.programs import count_live_programs
from tests.frontend.random_nets import generate_random_weights
from tests.support.compare import assert_close
from tests.support.one_layer import sample_normal

INPUTS = 'input: "x" input_shape { dim: [1, 2, 6, 7] } '
HEAD = """
    layer { name: "pool" type: "ROIPooling" bottom: ["x", "rois"] top: "pool"
            roi_pooling_param { pooled_h: 2 pooled_w: 2 } }
    layer { name: "fc" type: "InnerProduct" bottom: "pool" top: "fc"
            inner_product_param { num_output: 3 } }
    layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }"""
PROPOSAL_LAYER = """
    input: "n" input_shape { dim: 1 }
    layer { name: "rois" type: "Python" bottom: "n" top: "rois"
            python_param { module: "tests.runtime.test_roi_padding" layer: "ProposalStub" } }"""
# With one row at build time, neither layer's shapes reveal that it mixes rows.
ROW_MIXING_LAYERS = """
    layer { name: "across" type: "Softmax" bottom: "fc" top: "across" softmax_param { axis: 0 } }
    layer { name: "flat" type: "Reshape" bottom: "fc" top: "flat"
            reshape_param { shape { dim: [1, -1] } } }"""
X = sample_normal(1, 2, 6, 7)


def generate_regions(count):
    corners = np.random.default_rng(count).uniform(0, 6, (count, 2, 2))
    return np.insert(np.sort(corners, axis=1).reshape(count, 4), 0, 0, axis=1).astype(np.float32)


class ProposalStub(caffe.Layer):
    """A stub of py-faster-rcnn's proposal layer."""

    def reshape(self, bottom, top):
        top[0].reshape(1, 5)

    def forward(self, bottom, top):
        rois = generate_regions(int(bottom[0].data[0]))
        top[0].reshape(*rois.shape)
        top[0].data[...] = rois


def build_net_with_roi_input(text):
    """Build the net with its regions as an input, so that it is one unpadded program."""
    return Net.from_string(INPUTS + 'input: "rois" input_shape { dim: [1, 5] }' + text)


def create_net_runner(net, weights, directory):
    return lambda x, n: net.apply(*weights, {"x": x, "n": n})[0]["prob"]


def create_pycaffe_runner(net, weights, directory):
    loaded_net = caffe.Net(
        str(directory / "net.prototxt"), str(directory / "net.caffemodel"), caffe.TEST
    )

    def run_forward(x, n):
        loaded_net.blobs["x"].reshape(*x.shape)
        return loaded_net.forward(x=x, n=n)["prob"]

    return run_forward


def create_dnn_runner(net, weights, directory):
    loaded_net = dnn.readNetFromCaffe(
        str(directory / "net.prototxt"), str(directory / "net.caffemodel")
    )

    def run_forward(x, n):
        loaded_net.setInput(x, "x")
        loaded_net.setInput(n, "n")
        return loaded_net.forward("prob")

    return run_forward


@pytest.mark.parametrize("interface", [create_net_runner, create_pycaffe_runner, create_dnn_runner])
@pytest.mark.slow
def test_a_new_count_compiles_nothing_and_a_new_image_size_only_the_pooling(interface, tmp_path):
    (tmp_path / "net.prototxt").write_text(INPUTS + PROPOSAL_LAYER + HEAD)
    net = Net.from_prototxt(tmp_path / "net.prototxt")
    weights = generate_random_weights(net, np.random.default_rng(0))
    net.save(tmp_path / "net.caffemodel", *weights)
    run, wider = interface(net, weights, tmp_path), sample_normal(1, 2, 6, 9)
    run(X, np.float32([23]))
    before = count_live_programs()
    assert [len(run(X, np.float32([n]))) for n in (21, 30, 27)] == [21, 30, 27]
    assert count_live_programs() == before
    actual = run(wider, np.float32([26]))
    # `Net.apply` compiles one more program, which transposes "x".
    assert count_live_programs() == before + 1 + (interface is create_net_runner)
    assert_close(
        actual,
        build_net_with_roi_input(HEAD).apply(*weights, {"x": wider, "rois": generate_regions(26)})[
            0
        ]["prob"],
        1e-6,
    )


def test_a_net_with_many_heads_keeps_all_of_their_programs(monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 2)
    net = build_net_with_roi_input(
        HEAD + HEAD.replace('"pool"', '"pool2"').replace("fc", "fc2").replace("prob", "p2")
    )
    run, weights = Runner(net), generate_random_weights(net, np.random.default_rng(0))
    run(*weights, {"x": X, "rois": generate_regions(3)})
    first = list(run.programs.values())
    run(*weights, {"x": X, "rois": generate_regions(4)})
    assert len(first) == 4 and list(map(id, run.programs.values())) == list(map(id, first))


def test_declared_region_count_runs_as_one_unpadded_program():
    run = Runner(net := build_net_with_roi_input(HEAD))
    run(
        *generate_random_weights(net, np.random.default_rng(0)),
        {"x": X, "rois": generate_regions(1)},
    )
    assert [shapes for _, _, *shapes in run.programs] == [[(1, 5), X.shape]]


def test_padding_affects_neither_row_mixing_layers_nor_gradients():
    net, plain = (
        Net.from_string(INPUTS + PROPOSAL_LAYER + HEAD + ROW_MIXING_LAYERS),
        build_net_with_roi_input(HEAD + ROW_MIXING_LAYERS),
    )
    params, _ = generate_random_weights(net, np.random.default_rng(0))

    def run_vjp(net, extra_inputs):
        tops, backward = jax.vjp(
            lambda p, x: net.apply(p, {}, {"x": x, **extra_inputs})[0], params, X
        )
        return tops, backward({name: sample_normal(*top.shape) for name, top in tops.items()})

    actual = run_vjp(net, {"n": np.float32([7])})
    assert_close(actual, run_vjp(plain, {"rois": generate_regions(7)}), 1e-5)


@pytest.mark.parametrize("settings", ["dim: -1 } num_axes: 0", "dim: [1, -1] }"])
def test_a_reshape_that_moves_the_rows_is_not_padded(settings):
    net = build_net_with_roi_input(f"""{HEAD}
        layer {{ name: "moved" type: "Reshape" bottom: "prob" top: "moved"
                reshape_param {{ shape {{ {settings} }} }}""")
    assert [
        plan.nodes[-1].name for plan, _, rows in partition_plan(net.plan, pad_regions=True) if rows
    ] == ["pool", "prob"]


def test_detector_passes_onnx_verification(tmp_path):
    net = Net.from_string(f"""{INPUTS}
        input: "offsets" input_shape {{ dim: [1, 4, 6, 7] }}
        input: "info" input_shape {{ dim: [1, 3] }}
        layer {{ name: "rois" type: "Proposal" bottom: ["x", "offsets", "info"] top: "rois"
                 proposal_param {{ ratio: 1 scale: 2 base_size: 1 feat_stride: 1 min_size: 1 }} }}
        {HEAD}""")
    report = export(
        net, *generate_random_weights(net, np.random.default_rng(0)), tmp_path / "net.onnx"
    )
    assert len(report.checked) == 2


def test_optimised_head_is_one_partition():
    net = Net.from_string(INPUTS + PROPOSAL_LAYER + HEAD + ROW_MIXING_LAYERS)
    partitions = partition_plan(get_backend().apply_passes(net.plan), pad_regions=True)
    padded = [plan.nodes for plan, _, rows in partitions if rows]
    assert [nodes[-1].name for nodes in padded] == ["pool", "prob"]


def test_common_region_limits_need_no_padding():
    assert [round_up_row_count(n) for n in (1, 11, 200, 201, 300, 1000, 2001)] == [
        10,
        15,
        200,
        300,
        300,
        1000,
        3000,
    ]
