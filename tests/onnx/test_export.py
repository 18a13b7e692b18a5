"""`export` and its command: names, dynamic sizes, custom rules, the check and output files."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import jcaffe
from jcaffe import Net
from jcaffe.cli import main
from jcaffe.errors import WeightsError
from jcaffe.onnx import ExportError, export, lookup, model, rule
from jcaffe.onnx.check import compute_relative_difference
from tests.conftest import ROOT
from tests.onnx.models import assert_onnx_matches_net, load_runner, read_operator_types
from tests.support.compare import assert_close
from tests.support.one_layer import sample_normal
from tests.test_cases import CASES, RENAMED_LAYER_MESSAGE

FILLERS = 'weight_filler { type: "xavier" } bias_filler { type: "gaussian" }'
SMALL_NET = f"""
    layer {{ name: "in" type: "Input" top: ["image", "label"]
             input_param {{ shape {{ dim: [10, 3, 6, 8] }} shape {{ dim: 10 }} }} }}
    layer {{ name: "conv1" type: "Convolution" bottom: "image" top: "conv"
             convolution_param {{ num_output: 16 kernel_size: 3 {FILLERS} }} }}
    layer {{ name: "relu1" type: "ReLU" bottom: "conv" top: "conv" }}
    layer {{ name: "pool1" type: "Pooling" bottom: "conv" top: "pool"
             pooling_param {{ kernel_size: 3 stride: 2 }} }}
    layer {{ name: "fc1" type: "InnerProduct" bottom: "pool" top: "fc"
             inner_product_param {{ num_output: 5 {FILLERS} }} }}
    layer {{ name: "softmax" type: "Softmax" bottom: "fc" top: "prob" }}"""


@pytest.fixture(autouse=True)
def restore_rules(monkeypatch):
    monkeypatch.setattr(lookup, "_RULES", dict(lookup._RULES))


@pytest.fixture(scope="module")
def small_model():
    net = Net.from_string(SMALL_NET)
    return net, *net.init(jax.random.key(0))


@pytest.fixture
def model_path(tmp_path):
    return tmp_path / "net.onnx"


def build_sequential_net(*layers, shape=(2, 3)):
    """Build a sequential net from layer types or texts. The blobs are x, y0, y1 and so on."""
    text = f'input: "x" input_shape {{ dim: {list(shape)} }}'
    for i, layer in enumerate(layers):
        layer_type, _, block = layer.partition(" ")
        connections = f'bottom: "{f"y{i - 1}" if i else "x"}" top: "y{i}"'
        text += f'\nlayer {{ name: "l{i}" type: "{layer_type}" {connections} {block} }}'
    return Net.from_string(text)


def test_export_uses_layer_names_and_standard_operators(small_model, model_path):
    report = export(*small_model, model_path)
    graph = onnx.load(model_path).graph
    assert [(node.name, node.op_type, *node.output) for node in graph.node] == [
        ("conv1", "Conv", "conv@conv1"),
        ("relu1", "Relu", "conv"),
        ("pool1", "MaxPool", "pool"),
        ("fc1/Flatten", "Flatten", "fc1/Flatten"),
        ("fc1", "Gemm", "fc"),
        ("softmax", "Softmax", "prob"),
    ]
    assert [t.name for t in graph.initializer] == [
        "conv1/weight",
        "conv1/bias",
        "fc1/weight",
        "fc1/bias",
    ]
    assert (report.inputs, report.outputs) == (
        {"image": ("batch", 3, 6, 8)},
        {"prob": ("batch", 5)},
    )
    assert [shapes["image"][0] for shapes in report.checked] == [2, 3]
    assert 0 < report.difference < 1e-5
    assert list(model_path.parent.iterdir()) == [model_path]


def test_dynamic_size_requires_resizable_layers(small_model, model_path):
    with pytest.raises(ExportError, match=r'cannot be dynamic.* layer "fc1"'):
        export(*small_model, model_path, dynamic_size=True)
    batch = {"image": sample_normal(1, 3, 11, 9)}
    assert_onnx_matches_net(
        model_path.parent, *small_model, batch, outputs=["pool"], dynamic_size=True
    )


def test_fixed_batch_net_is_checked_once(model_path):
    report = export(
        build_sequential_net("Reshape reshape_param { shape { dim: [3, 2] } }"), {}, {}, model_path
    )
    assert (report.inputs, report.checked) == ({"x": (2, 3)}, ({"x": (2, 3)},))


def test_input_modified_in_place_keeps_its_name(model_path):
    net = Net.from_string("""input: "x" input_shape { dim: 2 }
        layer { name: "abs" type: "AbsVal" bottom: "x" top: "x" }""")
    export(net, {}, {}, model_path)
    assert_close(load_runner(model_path)({"x": [-1, 2]}), {"x@abs": np.array([1, 2])})


def test_shared_weights_are_stored_once(model_path):
    shared = f'InnerProduct param {{ name: "w" }} inner_product_param {{ num_output: 3 {FILLERS} }}'
    net = build_sequential_net(shared, shared)
    export(net, *net.init(jax.random.key(0)), model_path)
    assert [t.name for t in onnx.load(model_path).graph.initializer] == [
        "l0/weight",
        "l0/bias",
        "l1/bias",
    ]


def test_check_generates_valid_indices_for_downstream_embed(model_path):
    embed = f"Embed embed_param {{ num_output: 2 input_dim: 9 {FILLERS} }}"
    net = build_sequential_net("Permute permute_param { order: 1 }", "Flatten", embed)
    assert export(net, *net.init(jax.random.key(0)), model_path).difference < 1e-6


def test_recurrent_carry_is_omitted_and_reported(model_path):
    net = Net.from_string(f"""
        input: "x" input_shape {{ dim: [1, 2, 3] }} input: "cont" input_shape {{ dim: [1, 2] }}
        layer {{ name: "lstm" type: "LSTM" bottom: ["x", "cont"] top: "h"
                 recurrent_param {{ num_output: 4 {FILLERS} }} }}""")
    params, state = net.init(jax.random.key(0))
    report = export(net, params, jax.tree.map(np.ones_like, state), model_path)
    assert report.inputs["x"] == ("time", "batch", 3)
    assert '"lstm" starts each run from a zero state' in str(report)


def test_overriding_layer_does_not_inherit_builtin_rule(model_path):
    @jcaffe.layer("TanH")
    def scaled_tanh(cfg, params, x):
        return jnp.tanh(x) / x.shape[0]

    net = build_sequential_net("AbsVal", "TanH")
    with pytest.raises(ExportError, match=r'"l1" \(TanH\): it has no ONNX rule.* --outputs y0$'):
        export(net, {}, {}, model_path)
    assert list(model_path.parent.iterdir()) == []

    rule(scaled_tanh)(lambda g, cfg, params, x: g.op("Tanh", x) / x.shape[0])
    assert_onnx_matches_net(model_path.parent, net, {}, {}, {"x": sample_normal(5, 3)})


def test_python_layer_rule_is_registered_by_class_name(model_path, monkeypatch):
    class Twice(jcaffe.layers.python.Layer):
        def reshape(self, bottom, top):
            top[0].reshape(*bottom[0].shape)

        def forward(self, bottom, top):
            top[0].data[...] = 2 * bottom[0].data

    monkeypatch.setattr(sys.modules["__main__"], "Twice", Twice, raising=False)
    net = build_sequential_net('Python python_param { module: "__main__" layer: "Twice" }')
    with pytest.raises(ExportError, match=r'cannot contain Python code.*rule\("Twice"\)'):
        export(net, {}, {}, model_path)
    rule("Twice")(lambda g, cfg, params, x: (x[0] * 2,))
    assert export(net, {}, {}, model_path).outputs == {"y0": ("batch", 3)}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g, x: g.op("Tanh", x) * 1.001, r'"y1", .* by 1.0e-03 .* differ is .*layer "l1"'),
        (lambda g, x: g.op("Tanh", x) * 2 / x.shape[0], r'differ is .*layer "l1"'),
        (lambda g, x: g.op("Tanh", x).reshape(2, 3), "ONNX Runtime rejects"),
        (lambda g, x: g.op("Tanh", x).reshape(-1, 1), "onnx.checker rejects"),
        (lambda g, x: g.op("TanH", x), r'"l1" .* no operator "TanH". Did you mean "Tanh"'),
        (lambda g, x: x * len(range(x.shape[0])), r'"l1" .* a size that is dynamic'),
        (lambda g, x: None, r'"l1" .* returned 0 tops'),
    ],
)
def test_incorrect_rule_raises_and_preserves_existing_file(function, message, model_path):
    rule("TanH")(lambda g, cfg, params, x: function(g, x))
    model_path.write_text("old")
    with pytest.raises(ExportError, match=message):  # The ArgMax would mask a wrong scale.
        export(build_sequential_net("AbsVal", "TanH", "ArgMax"), {}, {}, model_path)
    assert (list(model_path.parent.iterdir()), model_path.read_text()) == ([model_path], "old")


def test_check_tolerates_argmax_changed_by_rounding(model_path):
    rule("TanH")(lambda g, cfg, params, x: g.op("Tanh", x) * np.array([1 + 1e-6, 1, 1]))
    net, tie = build_sequential_net("TanH", "ArgMax"), {"x": np.ones((2, 3))}
    assert export(net, {}, {}, model_path, inputs=tie).difference < 1e-5
    assert load_runner(model_path)(tie)["y1"].max() == 0 < net.apply({}, {}, tie)[0]["y1"].min()


def test_difference_is_relative_and_detects_nan_mismatch():
    expected = np.array([[10, np.inf], [np.nan, 5]])
    assert compute_relative_difference(expected + 1, expected) == pytest.approx(0.1)
    assert compute_relative_difference(np.nan_to_num(expected, posinf=np.inf), expected) == np.inf
    assert compute_relative_difference(expected[::-1], expected) == np.inf
    assert compute_relative_difference(expected[::-1], expected, ranked=True) == 0
    assert compute_relative_difference(expected[[0, 0]], expected, ranked=True) == np.inf


def test_missing_or_nan_weights_are_rejected(small_model, model_path):
    net, params, state = small_model
    with pytest.raises(WeightsError, match=r'layer "fc1" .* has no weights'):
        export(net, {"conv1": params["conv1"]}, state, model_path)
    with pytest.raises(ExportError, match="no finite value"):
        export(net, jax.tree.map(lambda blob: blob * np.nan, params), state, model_path)
    assert list(model_path.parent.iterdir()) == []


def test_weights_above_protobuf_limit_use_external_data(small_model, model_path, monkeypatch):
    export(*small_model, model_path, check=False)
    batch = {"image": sample_normal(2, 3, 6, 8)}
    expected = load_runner(model_path)(batch)
    monkeypatch.setattr(model, "MAX_INLINE_BYTES", 2000)
    report = export(*small_model, model_path)
    assert (
        sorted(model_path.parent.iterdir())
        == [model_path, model_path.with_suffix(".onnx.data")]
        == [*report.files]
    )
    assert model_path.stat().st_size < 2000
    assert_close(load_runner(model_path)(batch), expected, 0)


@pytest.fixture
def cli_environment(tmp_path, monkeypatch):
    monkeypatch.setattr("jcaffe.compile_cache.enable", lambda: None)
    monkeypatch.chdir(tmp_path)


def test_command_ignores_layers_after_requested_outputs(cli_environment, tmp_path):
    (tmp_path / "net.prototxt").write_text("""
        input: "x" input_shape { dim: [1, 3, 2, 2] }
        layer { type: "PriorBox" bottom: ["x", "x"] top: "priors" prior_box_param { min_size: 64 } }
        layer { type: "Unheard" bottom: "priors" top: "rois" unheard_param { base_size: 16 } }""")
    base_arguments = [
        "export",
        "--model=net.prototxt",
        "--output=m.onnx",
        "--engine=PriorBox=faceboxes",
    ]
    assert main(base_arguments) == 1
    assert main([*base_arguments, "--outputs=priors"]) == 0
    assert load_runner("m.onnx")({"x": sample_normal(1, 3, 2, 2)})["priors"].shape == (
        1,
        2,
        4 * 4 * 4,
    )


def test_command_exports_lenet(cli_environment, capsys):
    deploy = str(ROOT / "configs/lenet/deploy.prototxt")
    net = Net.from_prototxt(deploy)
    shapes = jax.eval_shape(net.init, jax.random.key(0))
    net.save("w.caffemodel", *jax.tree.map(lambda blob: sample_normal(*blob.shape) / 9, shapes))
    np.savez("x.npz", data=sample_normal(4, 1, 28, 28))
    np.savez("large.npz", data=sample_normal(4, 1, 29, 28))
    base_arguments = ["export", "--model", deploy, "--weights", "w.caffemodel", "--output"]

    assert main([*base_arguments, "m.onnx", "--outputs", "ip2", "--inputs", "x.npz"]) == 0
    out = capsys.readouterr().out
    assert "output  ip2 (batch, 10)\n  checked data (4, 1, 28, 28)\n  checked data (5, " in out
    assert "Largest difference" in out
    assert read_operator_types("m.onnx")[-1] == "Gemm"

    renamed = [
        f"--{f}={CASES}/renamed-layer/net.{e}"
        for f, e in (("model", "prototxt"), ("weights", "caffemodel"))
    ]
    for arguments, message in [
        ([*base_arguments, "w.caffemodel"], "would replace this file"),
        ([*base_arguments, "absent/n.onnx"], "does not exist"),
        ([*base_arguments, "n.onnx", "--outputs", "ip3"], 'no blob "ip3"'),
        ([*base_arguments, "n.onnx", "--inputs", "w.caffemodel"], "w.caffemodel: "),
        ([*base_arguments, "n.onnx", "--inputs", "large.npz"], "but needs ('batch', 1, 28, 28)"),
        ([*base_arguments[:3], "--output", "n.onnx"], 'no weights for "conv1"'),
        (["export", *renamed, "--output", "n.onnx"], RENAMED_LAYER_MESSAGE),
    ]:
        assert main(arguments) == 1
        assert message in capsys.readouterr().err
    assert sorted(os.listdir()) == ["large.npz", "m.onnx", "w.caffemodel", "x.npz"]
