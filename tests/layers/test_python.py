"""Python layers under the plain core, and the blobs that they work on."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jcaffe.pycaffe
from jcaffe import Net, Solver, shim
from jcaffe.errors import JcaffeWarning, NetError
from jcaffe.layers.python import Blob
from jcaffe.testing import check_layer
from tests.support.compare import assert_close

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "tests/pycaffe/scripts"


def define_python_layer(layer, module="python_layers"):
    return f'type: "Python" python_param {{ module: "{module}" layer: "{layer}" }}'


@pytest.fixture
def layers(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.chdir(tmp_path)
    with shim.alias_caffe():
        import python_layers
    yield python_layers
    del sys.modules["python_layers"]


def train_with_numpy(sizes, steps=6):
    """The weights after training the net of `python_layers`."""
    random, history = np.random.RandomState(0), [0, 0, 0]
    blobs = [np.full((2, 3), 0.1), np.full(2, 0.2), np.full(2, 1.5)]
    for t in range(steps):
        (weight, bias, gain), x = blobs, random.randn(sizes[t % len(sizes)], 3)
        y = x @ weight.T + bias
        dz = 0.5 * (y * gain - 2 * x[:, 1:] - 1) / len(x)
        grads = (dz * gain).T @ x, (dz * gain).sum(axis=0), (dz * y).sum(axis=0)
        history = [0.9 * old + 0.05 * grad for old, grad in zip(history, grads, strict=True)]
        blobs = [blob - update for blob, update in zip(blobs, history, strict=True)]
    return {"fc": {"weight": blobs[0], "bias": blobs[1]}, "gain": {"blob0": blobs[2]}}


def write_files(layers):
    Path("net.prototxt").write_text(layers.NET % [4, 2])
    Path("solver.prototxt").write_text(layers.SOLVER)


def test_command_line_trains_python_layers(layers, monkeypatch):
    write_files(layers)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{SCRIPTS}")
    command = [sys.executable, "-m", "jcaffe", "train", "--solver", "solver.prototxt"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    params, _ = Net.from_prototxt("net.prototxt").load("run_iter_6.caffemodel")
    assert_close(params, train_with_numpy([4, 2]))


def test_pycaffe_trains_python_layers(layers):
    write_files(layers)
    solver = jcaffe.pycaffe.SGDSolver("solver.prototxt")
    solver.step(6)
    assert_close(solver.net.params["gain"][0].data, train_with_numpy([4, 2])["gain"]["blob0"])
    assert solver.net.layer_dict["loss"].asked == [True, False]


def test_net_with_python_data_layer_supports_jit(layers):
    text = (layers.NET % [4]).split('layer { name: "gain"')[0]
    text += 'layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "target" top: "loss" }'
    solver = Solver.from_string(f'net_param {{ {text} }} base_lr: 0.1 lr_policy: "fixed"')
    run, batch = solver.init(), next(solver.net.batches())
    assert_close(batch["x"], np.random.RandomState(0).randn(4, 3))
    error = 0.1 * batch["x"].sum(axis=1, keepdims=True) + 0.2 - batch["target"]
    assert_close(jax.jit(solver.step)(run, batch)[1]["loss"], (error**2).sum() / 8)


def test_check_layer_rejects_only_incorrect_backward(layers, monkeypatch):
    check_layer('top: "y" ' + define_python_layer("Gain"), (3, 2))
    check_layer('top: "y" ' + define_python_layer("SquaredError"), (3, 2), (3, 2))
    monkeypatch.setattr(layers.Gain, "backward", lambda self, top, down, bottom: None)
    with pytest.raises(AssertionError):
        check_layer('top: "y" ' + define_python_layer("Gain"), (3, 2))


def define_single_layer_net(definition):
    return f"""input: "x" input_shape {{ dim: 1 dim: 2 }}
    layer {{ name: "mine" bottom: "x" top: "y" {definition} }}"""


def test_backward_uses_matching_forward_pass(layers):
    net = Net.from_string(define_single_layer_net(define_python_layer("Gain")))
    params, state = net.init(jax.random.key(0))

    def forward(params, x):
        return net.apply(params, state, {"x": np.array([x])})[0]["y"]

    _, pullback = jax.vjp(lambda params: forward(params, [1.0, 2.0]), params)
    forward(params, [7.0, 7.0])
    assert_close(pullback(np.ones((1, 2), np.float32))[0]["mine"]["blob0"], np.array([1, 2]))


def test_pycaffe_warns_about_skipped_backward(layers):
    Path("net.prototxt").write_text(define_single_layer_net(define_python_layer("Gain")))
    net = jcaffe.pycaffe.Net("net.prototxt", 1)
    net.forward()
    with pytest.warns(JcaffeWarning, match="mine.*force_backward"):
        net.backward(y=np.ones((1, 2)))


def test_caffe_alias_restores_sys_modules(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setitem(sys.modules, "caffe", existing_module := object())
    Net.from_string(define_single_layer_net(define_python_layer("Gain")))
    assert sys.modules.pop("python_layers").caffe is jcaffe.pycaffe
    assert sys.modules["caffe"] is existing_module


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        (define_python_layer("A", "absent_module"), 'no module "absent_module".*PYTHONPATH'),
        (
            define_python_layer("OrderedDict", "collections"),
            'no subclass of caffe.Layer named "OrderedDict"',
        ),
        ('type: "Python"', "both module and layer"),
    ],
)
def test_class_that_cannot_be_found_raises(definition, message):
    with pytest.raises(NetError, match=f"mine.*{message}"):
        Net.from_string(define_single_layer_net(definition))


def test_blob_arrays_are_views():
    blob = Blob((2, 3))
    assert blob.data is not blob.data
    blob.data[1, 2] = 5
    assert blob.data.dtype == np.float32 and blob.data.tolist() == [[0, 0, 0], [0, 0, 5]]
    assert (blob.count, blob.num, blob.channels, blob.height, blob.width) == (6, 2, 3, 1, 1)
    with pytest.raises(AttributeError):
        blob.data = 0
    blob.reshape(2)
    blob.reshape(6)
    assert blob.data[5] == 5
    blob.reshape(7)
    assert not blob.data.any()


ACTIONS = [
    "keep_view",
    "release_views",
    "set_element",
    "write",
    "write_device_array",
    "defer",
    "clear",
    "read",
    "read_device_array",
]


@given(st.lists(st.sampled_from(ACTIONS), min_size=30, max_size=60))
def test_memory_matches_numpy_array_model(actions):
    memory, model, views, snapshots = Blob().values, np.zeros(3, np.float32), [], []
    for n, action in enumerate(actions, 1):
        new = np.full(3, n, np.float32)
        if action == "keep_view":
            views.append(memory.view((3,))[::-1][::-1])
        elif action == "release_views":
            views.clear()
        elif action == "set_element":
            (views[0] if views else memory.view((3,)))[n % 3] = model[n % 3] = -n
        elif action == "clear":
            memory.clear()
            model[:] = 0
        elif action in ("read", "read_device_array"):
            snapshots.append((getattr(memory, action)((3,)), model.copy()))
        else:
            argument = {"write": new, "write_device_array": jax.device_put(new), "defer": new.copy}[
                action
            ]
            getattr(memory, action)(argument)
            model[:] = n
        assert all((view == model).all() for view in views)
        assert memory.cached_array is None or (np.asarray(memory.cached_array) == model).all()
    assert all((np.asarray(value) == expected).all() for value, expected in snapshots)


def test_replace_keeps_class_that_net_was_built_with(layers, monkeypatch):
    net, original = (
        Net.from_string(define_single_layer_net(define_python_layer("Gain"))),
        layers.Gain,
    )
    monkeypatch.setattr(layers, "Gain", type("Gain", (original,), {}))
    assert type(net.replace(phase="train").plan.nodes[-1].cfg.layer) is original
    assert type(Net(net.definition).plan.nodes[-1].cfg.layer) is layers.Gain
