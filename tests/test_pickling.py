"""A pickled net works in another process, with its users' layers."""

import copy
import os
import pickle
import subprocess
import sys

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn.initializers import he_normal

import jcaffe
from jcaffe import Net, registry
from jcaffe.compose import layers as L
from jcaffe.registry.pickling import deserialize_value, serialize_value
from tests.conftest import ROOT
from tests.support.compare import assert_close

LAYER_SOURCE = """
import jcaffe

@jcaffe.config("{name}_param")
class Parameter:
    factor: float

def multiply(a, b):
    return a * b

@jcaffe.layer("{name}", config=Parameter)
def forward(cfg, params, x):
    return multiply(cfg.factor, x)

forward.def_backward(lambda cfg, params, x, y, dy: ({{}}, 10 * dy))
"""
WRITER = """
import pickle, imported_layer
net = jcaffe.Net.from_string('''
    input: "x" input_shape { dim: 1 }
    layer { type: "imported" bottom: "x" top: "h" imported_param { factor: 2 } }
    layer { type: "cell" bottom: "h" top: "y" cell_param { factor: 3 } loss_weight: 1 }''')
content = pickle.dumps(net)
"""
READER = """
import pickle, sys, jax, numpy as np
net, fingerprint, text = pickle.load(sys.stdin.buffer)
net = pickle.loads(net)
loss, gradient = jax.value_and_grad(lambda x: net.loss({}, {}, {"x": x})[0])(np.ones(1))
assert (loss, gradient) == (6, 100), (loss, gradient)
assert net.to_prototxt() == text and "cell_param" in text
assert net.fingerprint == fingerprint
assert net.plan.nodes[1].layer.forward is sys.modules["imported_layer"].forward.forward
"""


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_net_round_trips_with_its_options(pickler):
    path = ROOT / "configs/lenet/train_test.prototxt"
    net = Net.from_prototxt(path, "train", root=ROOT, compute_dtype="bfloat16", backward="auto")
    restored = pickler.loads(pickler.dumps(net))
    assert restored == net == copy.deepcopy(net)
    assert restored.get_arguments()["shapes"] == {}
    assert next(restored.batches())["data"].shape == net.inputs["data"]


def test_standard_pickle_accepts_lambdas_and_initializers():
    x = L.InnerProduct(L.Input(shape=(2, 3), name="x"), num_output=2, weight_filler=he_normal())
    double = jax.jit(lambda x: 2 * x)
    net = Net.from_layers(L.Lambda(L.Lambda(x, fn=jnp.sin), fn=lambda x: double(x), name="y"))
    restored = pickle.loads(pickle.dumps(net))
    assert restored == net
    params, state = restored.init(jax.random.key(0))
    y = restored.apply(params, state, {"x": np.eye(3)[:2]})[0]["y"]
    (blobs,) = net.init(jax.random.key(0))[0].values()
    assert_close(y, 2 * np.sin(blobs["weight"].T[:2]), 1e-5)


def test_unpickling_does_not_open_data_source():
    batches = [[[1.0, 2.0]]]
    jcaffe.layer("Once", data=True)(lambda cfg: iter([batches.pop()]))
    net = Net.from_string('layer { type: "Once" top: "x" }')
    assert pickle.loads(pickle.dumps(net)).inputs == {"x": (2,)}


def test_builtin_functions_are_stored_by_reference():
    # Passes and ONNX rules identify a built-in layer by these two functions.
    layers = [layer for name in registry.list_types() for layer in registry.list_variants(name)]
    for layer, restored in zip(layers, deserialize_value(serialize_value(layers)), strict=True):
        assert (restored.forward, restored.backward) == (layer.forward, layer.backward), layer


def test_module_and_notebook_layers_run_in_new_process(tmp_path, monkeypatch):
    (tmp_path / "imported_layer.py").write_text(LAYER_SOURCE.format(name="imported"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{ROOT}", prepend=os.pathsep)
    notebook = {"__name__": "__main__"}
    exec(LAYER_SOURCE.format(name="cell") + WRITER, notebook)
    del sys.modules["imported_layer"]
    net = notebook["net"]
    message = pickle.dumps((notebook["content"], net.fingerprint, net.to_prototxt()))
    process = subprocess.run([sys.executable, "-c", READER], input=message, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
