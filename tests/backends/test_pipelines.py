"""The optimising passes and the predictor, against the plain plan."""

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe.backends import get_backend
from jcaffe.backends.cpu import batch_chunking
from jcaffe.kernels import dispatch
from jcaffe.kernels.cpu import scheduling
from jcaffe.layers.relu import ReLUParameter
from jcaffe.passes.prune import prune_plan
from jcaffe.runtime.constant_folding import ConstantFolder
from jcaffe.runtime.frozen_weights import FrozenPartition
from tests.support.compare import assert_close


def format_layer(layer_type, bottoms, top, settings=""):
    connections = f"bottom: {bottoms.split()} top: '{top}'"
    return f"layer {{ name: '{layer_type}-{top}' type: '{layer_type}' {connections} {settings} }}\n"


def format_convolution(bottom, top, outputs, kernel, extra_settings="", layer_fields=""):
    settings = f"num_output: {outputs} kernel_size: {kernel} pad: {kernel // 2} {extra_settings}"
    return format_layer(
        "Convolution", bottom, top, f"convolution_param {{ {settings} }} {layer_fields}"
    )


def format_batch_norm_block(blob, layer_fields=""):
    scale = f"scale_param {{ bias_term: true }} {layer_fields}"
    return (
        format_layer("BatchNorm", blob, blob)
        + format_layer("Scale", blob, blob, scale)
        + format_relu(blob)
    )


def format_relu(blob, slope=0):
    return format_layer("ReLU", blob, blob, f"relu_param {{ negative_slope: {slope} }}")


def format_pooling(bottom, top, settings="kernel_size: 3 stride: 2"):
    return format_layer("Pooling", bottom, top, f"pooling_param {{ {settings} }}")


def build_case(body, phase="train", shape=(3, 3, 10, 12)):
    text = f"input: 'x' input_shape {{ dim: {list(shape)} }}\n{body}"
    net, rng = jcaffe.Net.from_string(text, phase), np.random.default_rng(0)
    params, state = {}, {}
    for ref in net.plan.parameter_refs:
        value = rng.standard_normal(ref.shape, np.float32) / np.prod(ref.shape[1:]) ** 0.5
        tree, value = (params, value) if ref.kind == "param" else (state, 1 + np.abs(value))
        tree.setdefault(ref.owner[0], {})[ref.name] = value.astype(np.float32)
    return net, params, state, rng.standard_normal(shape, np.float32)


NO_BIAS = "bias_term: false"
BODIES = {
    "residual": format_convolution("x", "a", 16, 3, NO_BIAS)
    + format_batch_norm_block("a")
    + format_pooling("a", "b")
    + format_convolution("b", "c", 16, 1, NO_BIAS)
    + format_batch_norm_block("c", "param { lr_mult: 0 }")
    + format_convolution("c", "d", 16, 3, f"group: 16 {NO_BIAS}")
    + format_batch_norm_block("d")
    + format_convolution("d", "e", 16, 1)
    + format_layer("Eltwise", "b e", "y")
    + format_relu("y"),
    "inception": format_convolution("x", "a", 16, 3)
    + format_relu("a", 0.1)
    + format_layer("LRN", "a", "n")
    + format_convolution("n", "b", 4, 1)
    + format_relu("b")
    + format_convolution("n", "c", 5, 1)
    + format_relu("c")
    + format_convolution("c", "d", 6, 3)
    + format_relu("d")
    + format_pooling("n", "e", "kernel_size: 3 pad: 1")
    + format_layer("Concat", "b d e", "f")
    + format_pooling("f", "g")
    + format_layer("InnerProduct", "g", "y", "inner_product_param { num_output: 7 }"),
    "dense": format_convolution("x", "a", 13, 1)
    + format_layer("Concat", "x a", "b")
    + format_convolution("b", "c", 2, 3)
    + format_layer("Concat", "b c", "y"),
    "unfusable": format_convolution("x", "a", 4, 3, layer_fields="param { name: 'w' }")
    + format_relu("a", -1)
    + format_pooling("a", "b")
    + format_convolution("x", "c", 4, 3, layer_fields="param { name: 'w' }")
    + format_relu("c")
    + format_pooling("c", "d", "pool: AVE kernel_size: 3 stride: 2")
    + format_layer("BatchNorm", "d", "e")
    + format_layer("Scale", "e", "f", "propagate_down: false")
    + format_layer("Eltwise", "b d f", "y"),
}


@pytest.mark.parametrize("name", BODIES)
def test_passes_keep_outputs_state_and_gradients(name):
    net, params, state, x = build_case(BODIES[name])
    dy = np.random.default_rng(1).standard_normal(net.shapes["y"], np.float32)

    def run_passes(net):
        def run_vjp(params, x):
            out, pullback, new_state = jax.vjp(
                lambda p, x: net.apply(p, state, {"x": x}), params, x, has_aux=True
            )
            return out, new_state, pullback({"y": dy})

        return jax.jit(run_vjp)(params, x)

    with dispatch.force_platform("cpu"):
        actual = run_passes(net)
    assert_close(actual, run_passes(net.replace(optimise=False)))


@pytest.mark.parametrize("name", BODIES)
def test_predictor_at_two_batch_sizes(name):
    net, params, state, x = build_case(BODIES[name], "test")
    expected = net.replace(optimise=False).apply(params, state, {"x": x})[0]["y"]
    predict = net.predictor(params, state)
    assert_close(predict({"x": x})["y"], expected)
    assert_close(predict({"x": x[1:2]})["y"], expected[1:2])


@pytest.mark.parametrize("phase", ["test", "train"])
def test_predictor_chunks_the_batch_until_a_layer_mixes_items(phase, monkeypatch):
    for module in (scheduling, batch_chunking):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 500)
    chunked, original_map = [], jax.lax.map
    monkeypatch.setattr(jax.lax, "map", lambda f, xs: chunked.append(xs) or original_map(f, xs))
    body = (
        format_convolution("x", "a", 16, 1)
        + format_pooling("a", "b")
        + format_layer("BatchNorm", "b", "y")
    )
    net, params, state, x = build_case(body, phase, (6, 3, 10, 12))
    expected = net.replace(optimise=False).apply(params, state, {"x": x}, outputs=["a", "y"])[0]
    assert_close(net.predictor(params, state, ["a", "y"])({"x": x}), expected)
    assert chunked[0]["x"].shape == (6, 1, 3, 10, 12)


def test_predictor_runs_under_jit_and_grad():
    net, params, state, x = build_case(format_convolution("x", "y", 2, 1), "test")
    predict = net.predictor(params, state)
    assert_close(jax.jit(lambda: predict({"x": x}))(), predict({"x": x}))
    dx = jax.grad(lambda x: predict({"x": x})["y"].sum())(x)
    assert_close(dx[0, :, 0, 0], params["Convolution-y"]["weight"].sum((0, 2, 3)))


def list_optimised_types(net, outputs=("y",)):
    return [
        node.layer.type
        for node in get_backend(platform="cpu")
        .apply_passes(prune_plan(net.plan, {"x"}, outputs))
        .nodes
    ]


def test_fusion_preserves_requested_outputs():
    net = build_case(format_layer("BatchNorm", "x", "a") + format_layer("Scale", "a", "y"))[0]
    assert list_optimised_types(net) == ["BatchNorm"]
    assert list_optimised_types(net, ("a", "y")) == ["BatchNorm", "Scale"]


def test_fusion_skips_overridden_relu():
    body = format_layer("ReLU", "x", "a") + format_pooling("a", "y")
    builtin = list_optimised_types(build_case(body)[0])
    jcaffe.layer("ReLU", config=ReLUParameter)(lambda cfg, params, x: -x)
    overridden = list_optimised_types(build_case(body)[0])
    assert builtin.index("Pooling") < builtin.index("ReLU")
    assert overridden.index("ReLU") < overridden.index("Pooling")


def test_folded_constants_are_shared_between_shapes():
    w = np.arange(6.0, dtype=np.float32).reshape(2, 3)
    constant_folder = ConstantFolder({"w": w})

    def apply_weights(weights, x):
        return x @ jax.jit(jax.numpy.exp)(weights["w"]).T

    x = np.ones((4, 3), np.float32)
    folded = constant_folder.fold_function(apply_weights, x)
    (constant,) = constant_folder.get_constants(folded.constant_keys, folded.compute_constants)
    assert_close(constant, np.exp(w).T)
    assert_close(folded.run_residual([constant], x), x @ np.exp(w).T)
    other = constant_folder.fold_function(apply_weights, x[:1])
    assert (
        constant_folder.get_constants(other.constant_keys, other.compute_constants)[0] is constant
    )


@pytest.mark.parametrize(("phase", "expected_layers"), [("test", []), ("train", ["BatchNorm-y"])])
def test_frozen_program_returns_only_changed_state(phase, expected_layers):
    net, params, state, x = build_case(format_layer("BatchNorm", "x", "y"), phase)
    plan, backend = prune_plan(net.plan, {"x"}, ["y"]), get_backend()
    run = FrozenPartition(plan, net.mode, backend, ConstantFolder((params, state)))
    assert list(run(params, state, {"x": x}, None).state) == expected_layers
