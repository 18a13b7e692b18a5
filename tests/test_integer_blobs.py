"""Integer and boolean bottoms, tops and state."""

import os
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.errors import NetError, WeightsError
from jcaffe.formats import StoredBlob, StoredLayer, write_weights

KEY = jax.random.key(0)
LARGE = 2**24 + 1  # The first integer that float32 rounds.


def build_net(*layers, phase="train", **shapes):
    """Build a net from ``(type, bottoms, tops, fields)``. A layer has the name of its first top."""
    text = "".join(f'layer {{ type: "Input" top: "{name}" }}\n' for name in shapes)
    for type_name, bottoms, tops, *fields in layers:
        blobs = [f'bottom: "{name}"' for name in bottoms.split()]
        blobs += [f'top: "{name}"' for name in tops.split()]
        name = tops.split()[0]
        text += f'layer {{ name: "{name}" type: "{type_name}" {" ".join(blobs + fields)} }}\n'
    return jcaffe.Net.from_string(text, phase, shapes=shapes)


def register_counter(**declared):
    @jcaffe.layer("Counter", state=("count", "is_odd"), labels=(0,), **declared)
    def counter(cfg, params, x, *, state):
        return x, {"count": state["count"] + x[0], "is_odd": ~state["is_odd"]}

    counter.def_init(lambda cfg, key, x: {"count": np.array([LARGE]), "is_odd": np.array([True])})


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("host", [False, True])
def test_labels_tops_and_state_are_exact(host, transform):
    register_counter(host=host)
    net = build_net(("Counter", "x", "y"), x=(2,))
    outputs, state = transform(net.apply)(*net.init(KEY), {"x": np.array([2, LARGE])})
    assert outputs["y"].tolist() == [2, LARGE]
    assert state["y"]["count"].dtype == np.int32 and state["y"]["count"].tolist() == [LARGE + 2]
    assert state["y"]["is_odd"].dtype == bool and not state["y"]["is_odd"]


@pytest.mark.parametrize("name", ["w.caffemodel", "w.h5"])
def test_weights_file_keeps_integer_state(tmp_path, name):
    register_counter()
    net = build_net(("Counter", "x", "y"), x=(2,))
    net.save(tmp_path / name, *net.init(KEY))
    state = net.load(tmp_path / name, dtype=jnp.bfloat16)[1]["y"]
    assert state["count"].tolist() == [LARGE] and state["is_odd"].dtype == bool


def test_caffe_reads_integer_state(tmp_path, caffe):
    counter = jcaffe.layer("Parameter", bottoms=0, state=("n",))(lambda cfg, p, x: jnp.zeros(3))
    counter.def_init(lambda cfg, key, x: {"n": np.array([-3, 0, 2**30])})
    net, names = build_net(("Parameter", "", "y")), ["w.caffemodel", "w.h5"]
    for name in names:
        net.save(tmp_path / name, *net.init(KEY))
    (tmp_path / "net.prototxt").write_text(
        'layer { name: "y" type: "Parameter" top: "y" parameter_param { shape { dim: 3 } } }'
    )
    script = """
        nets = [caffe.Net("net.prototxt", caffe.TEST, weights=name) for name in given]
        result = [net.params["y"][0].data.tolist() for net in nets]"""
    assert caffe.run_python(script, names, cwd=tmp_path) == [[-3, 0, 2**30]] * 2


def test_inexact_stored_value_is_an_error(tmp_path):
    register_counter()
    blobs = [StoredBlob(np.array([0.5])), StoredBlob(np.ones(1))]
    write_weights(tmp_path / "w.caffemodel", [StoredLayer("y", blobs)])
    with pytest.raises(WeightsError, match=r'"count": int32 cannot represent the value 0\.5'):
        build_net(("Counter", "x", "y"), x=(2,)).load(tmp_path / "w.caffemodel")


def test_label_that_overflows_int32_is_an_error():
    register_counter()
    net = build_net(("Counter", "x", "y"), x=(1,))
    with pytest.raises(NetError, match='"x": int32 cannot represent the value 4294967296'):
        net.apply(*net.init(KEY), {"x": np.array([2**32])})


def test_state_that_training_makes_float_is_float_in_both_phases():
    @jcaffe.layer("Average", state=("mean",))
    def average(cfg, params, x, *, state, train):
        return x, {"mean": x.mean()} if train else state

    average.def_init(lambda cfg, key, x: {"mean": jnp.array(0)})
    net = build_net(("Average", "x", "y"), x=(2,))
    assert net.apply(*net.init(KEY), {"x": np.array([0, 1])})[1]["y"]["mean"] == 0.5
    assert net.replace(phase="test").init(KEY)[1]["y"]["mean"].dtype == np.float32


def test_embed_reads_an_index_above_the_precision_of_float32():
    fields = f"embed_param {{ input_dim: {LARGE + 1} num_output: 1 bias_term: false }}"
    net = build_net(("Embed", "ids", "y", fields), ids=(2,))
    weight = np.zeros((LARGE + 1, 1), np.float32)
    weight[LARGE] = 7
    outputs, _ = net.apply({"y": {"weight": weight}}, {}, {"ids": np.array([LARGE, LARGE - 1])})
    assert outputs["y"].tolist() == [[7], [0]]


@pytest.mark.parametrize(
    "layer",
    [
        ("SoftmaxWithLoss", "x label", "y", "loss_param { ignore_label: -1 }"),
        ("SigmoidCrossEntropyLoss", "x x", "y"),
        (
            "InnerProduct",
            "x",
            "y",
            "inner_product_param { num_output: 2 weight_filler { value: 1 } }",
        ),
        ("Threshold", "x", "y"),
    ],
    ids=lambda layer: layer[0],
)
def test_builtin_layer_computes_uint8_as_float32(layer):
    net = build_net(layer, x=(2, 300), label=(2,))
    inputs = {"x": np.arange(600).reshape(2, 300).astype("u1"), "label": np.array([1, 0], "u1")}
    floats = {name: x.astype("f") for name, x in inputs.items()}
    actual, expected = (net.apply(*net.init(KEY), x)[0]["y"] for x in (inputs, floats))
    assert actual.dtype == np.float32
    np.testing.assert_array_equal(actual, expected)


def test_integer_bottom_that_is_not_a_label_is_float():
    jcaffe.layer("Sign")(lambda cfg, params, x: x > 1)
    jcaffe.layer("Center")(lambda cfg, params, x: x - 128)
    net = build_net(("Sign", "x", "s"), ("Center", "s", "a"), ("Center", "x", "b"), x=(2,))
    assert [net.plan.values[name].dtype for name in "sab"] == [bool, np.float32, np.float32]
    outputs, _ = net.apply({}, {}, {"x": np.array([1, 2], np.uint8)})
    assert outputs["a"].tolist() == [-128, -127] and outputs["b"].tolist() == [-127, -126]


@pytest.mark.parametrize(
    ("accepts_integers", "expected"),
    [(False, ["float32"] * 2), ("declared", ["float32", "bool"]), (True, ["uint8", "bool"])],
)
def test_accepts_integers_selects_the_bottoms_that_keep_their_dtype(accepts_integers, expected):
    jcaffe.layer("Sign")(lambda cfg, params, x: x > 1)
    jcaffe.layer("Copy", pairwise=True, accepts_integers=accepts_integers)(lambda cfg, p, x: x)
    net = build_net(("Sign", "x", "s"), ("Copy", "x s", "a b"), x=(2,))
    outputs, _ = net.apply({}, {}, {"x": np.array([1, 2], np.uint8)})
    assert [outputs[name].dtype for name in "ab"] == expected


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_labels_are_converted_only_where_the_forward_requires_it(dtype):
    @jcaffe.layer("Lookup", bottoms=3, labels=(0, 1, 2))
    def lookup(cfg, params, x):
        weights, ids, is_padding = x
        return jnp.where(~is_padding, jnp.arange(5.0)[ids] * weights, -1)

    net = build_net(("Lookup", "w ids pad", "y"), w=(2,), ids=(2,), pad=(2,))
    inputs = {"w": np.array([0.5, 0.5]), "ids": np.array([3, 4], dtype), "pad": np.array([0.0, 1])}
    assert net.apply({}, {}, inputs)[0]["y"].tolist() == [1.5, -1]


@pytest.mark.parametrize("host", [False, True])
def test_backward_runs_beside_an_integer_top(host):
    @jcaffe.layer("MaxAndIndex", tops=2, host=host)
    def max_and_index(cfg, params, x):
        return x.max(1), x.argmax(1)

    @max_and_index.def_backward
    def backward(cfg, params, x, y, dy):
        return {}, (np.arange(3) == y[1][:, None]) * (dy[0] + dy[1])[:, None]

    jcaffe.layer("Pick", bottoms=2, labels=(1,))(lambda cfg, params, x: x[0] * x[0][x[1]])
    net = build_net(("MaxAndIndex", "x", "max index"), ("Pick", "max index", "y"), x=(3, 3))
    assert net.plan.values["index"].dtype == np.int32
    x = np.random.default_rng(0).normal(size=(3, 3)).astype("f")
    actual = jax.jit(jax.grad(lambda x: net.apply({}, {}, {"x": x})[0]["y"].sum()))(x)
    expected = jax.grad(lambda x: (x.max(1) * x.max(1)[x.argmax(1)]).sum())(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("backward", ["hand", "auto"])
def test_surrogate_of_a_boolean_forward_passes_the_gradient(backward):
    step = jcaffe.layer("Step")(lambda cfg, params, x: x > 0)
    step.def_backward(surrogate=True)(lambda cfg, params, x, y, dy: ({}, 3 * dy))
    net = build_net(("Step", "x", "y"), x=(2,)).replace(backward=backward)
    grad = jax.grad(lambda x: net.apply({}, {}, {"x": x})[0]["y"].sum())(jnp.array([-1.0, 1]))
    assert grad.tolist() == [3, 3]


def test_integer_top_keeps_its_dtype_through_a_layout_transpose():
    jcaffe.layer("Quantize", elementwise=True)(lambda cfg, params, x: x.astype(int) + LARGE)
    fields = "convolution_param { num_output: 2 kernel_size: 1 }"
    net = build_net(("Convolution", "x", "c", fields), ("Quantize", "c", "y"), x=(1, 3, 4, 5))
    y = net.apply(*net.init(KEY), {"x": np.ones((1, 3, 4, 5), np.uint8)})[0]["y"]
    assert y.shape == (1, 2, 4, 5) and np.unique(y).tolist() == [LARGE]


def test_onnx_model_returns_integer_and_boolean_tops(tmp_path):
    import onnxruntime

    from jcaffe import onnx

    layer = jcaffe.layer("Rank", tops=2)(lambda cfg, p, x: (x.argmax(1) + LARGE, x > 0))
    onnx.rule(layer)(lambda g, cfg, p, x: (g.op("ArgMax", x, axis=1, keepdims=0) + LARGE, x > 0))
    net = build_net(("Rank", "x", "index mask"), ("ReLU", "mask", "y"), x=(2, 3))
    onnx.export(net, {}, {}, tmp_path / "m.onnx", outputs=["index", "mask", "y"])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    index, mask, y = session.run(None, {"x": np.eye(2, 3, dtype="f")})
    assert index.tolist() == [LARGE, LARGE + 1] and (mask.dtype, y.dtype) == (bool, np.float32)


def test_counter_survives_several_devices_and_a_snapshot(tmp_path):
    script = f"""
        import jax, numpy as np, jcaffe

        @jcaffe.layer("Count", bottoms=2, labels=(1,), params=("w",), state=("n",), carry=("h",))
        def count(cfg, params, x, *, state):
            n = {{"steps": state["n"]["steps"] + 1, "last": x[1][0], "seen": x[1][0] > 0}}
            return params["w"][0] * x[0], {{"n": n, "h": [state["h"][0] + x[1]]}}

        @count.def_init
        def init(cfg, key, x):
            n = {{"steps": {LARGE}, "last": 0, "seen": False}}
            return {{"w": [1.0], "n": n, "h": [np.zeros(1, int)]}}

        solver = jcaffe.Solver.from_string('''
            base_lr: 0.1 lr_policy: "fixed" snapshot_prefix: "run" net_param {{
              layer {{ type: "Input" top: "x" top: "ids" input_param {{ shape {{ dim: 1 }} }} }}
              layer {{ name: "c" type: "Count" bottom: "x" bottom: "ids" top: "y" loss_weight: 1 }}
            }}''', mesh=jax.devices())
        batch = {{"x": np.ones(2, "f"), "ids": np.array([{LARGE}, 3])}}
        run = solver.step(solver.init(), batch)[0]
        state = solver.step(solver.restore(solver.snapshot(run)), batch)[0].state
        n = jax.tree.map(lambda x: x.item(), state["c"]["n"])
        assert n == {{"steps": {LARGE} + 2, "last": {LARGE}, "seen": True}}, n
        assert state["c (each device)"]["h/0"].tolist() == [[2 * {LARGE}], [6]]"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", textwrap.dedent(script)]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
