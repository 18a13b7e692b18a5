"""A tiny training problem that compiles quickly, and that real Caffe can run too."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import jax
import numpy as np

ROOT = Path(__file__).parents[2]
ROW_COUNT = 22  # No batch size divides it, so batches wrap around the end of the file.


def format_hdf5_layer(batch_size=4, extra_fields=""):
    return f"""
    layer {{ name: "data" type: "HDF5Data" top: "data" top: "label"
             hdf5_data_param {{ source: "list.txt" batch_size: {batch_size} {extra_fields} }} }}"""


def format_inner_product(name, bottom, num_output, extra_fields="", param_fields=""):
    return f"""
    layer {{ name: "{name}" type: "InnerProduct" bottom: "{bottom}" top: "{name}" {extra_fields}
             inner_product_param {{ num_output: {num_output} {param_fields}
                                    weight_filler {{ type: "xavier" }} }} }}"""


def format_loss_head(bottom):
    return f"""{format_inner_product("scores", bottom, 3)}
    layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: "scores" bottom: "label" top: "loss" }}
    layer {{ name: "accuracy" type: "Accuracy" bottom: "scores" bottom: "label" top: "accuracy"
             include {{ phase: TEST }} }}"""


INPUT_LAYER = """
    layer { name: "data" type: "Input" top: "data" top: "label"
            input_param { shape { dim: 4 dim: 5 } shape { dim: 4 } } }"""
LINEAR_NET = format_hdf5_layer() + format_loss_head("data")
BATCH_NORM_LAYERS = (
    format_inner_product("hidden", "data", 6, param_fields="bias_term: false")
    + """
    layer { name: "norm" type: "BatchNorm" bottom: "hidden" top: "norm" }"""
)
DROPOUT_LAYER = 'layer { name: "drop" type: "Dropout" bottom: "norm" top: "drop" }'
# An RNN that never resets, so its output depends on its carry. Each batch is one time step.
RECURRENT_LAYERS = """
    layer { name: "steps" type: "Reshape" bottom: "drop" top: "steps"
            reshape_param { shape { dim: 1 dim: 4 dim: -1 } } }
    layer { name: "cont" type: "DummyData" top: "cont"
            dummy_data_param { shape { dim: 1 dim: 4 } data_filler { value: 1 } } }
    layer { name: "rnn" type: "RNN" bottom: "steps" bottom: "cont" top: "rnn"
            recurrent_param { num_output: 2 weight_filler { type: "xavier" } } }
    layer { name: "flat" type: "Flatten" bottom: "rnn" top: "flat"
            flatten_param { axis: 0 end_axis: 1 } }"""
STOCHASTIC_NET = (
    format_hdf5_layer(extra_fields="shuffle: true")
    + BATCH_NORM_LAYERS
    + DROPOUT_LAYER
    + RECURRENT_LAYERS
    + format_loss_head("flat")
)

SGD_SETTINGS = (
    'base_lr: 0.1 momentum: 0.9 lr_policy: "fixed" random_seed: 3 snapshot_prefix: "snap" '
)


def generate_dataset():
    """Return 5-D points, each labelled with the argmax of its first three coordinates."""
    data = (2 * np.sin(np.arange(ROW_COUNT * 5.0) ** 2)).reshape(ROW_COUNT, 5).astype(np.float32)
    return {"data": data, "label": data[:, :3].argmax(axis=1).astype(np.float32)}


def get_training_batch(index=0, size=4):
    rows = np.arange(index * size, (index + 1) * size) % ROW_COUNT
    return {name: value[rows] for name, value in generate_dataset().items()}


def write_problem(directory, settings=SGD_SETTINGS, net=LINEAR_NET, data=None):
    """Write the data, net.prototxt and solver.prototxt, and return the solver's path."""
    with h5py.File(directory / "data.h5", "w") as file:
        file.update(data or generate_dataset())
    (directory / "list.txt").write_text("data.h5\n")
    (directory / "net.prototxt").write_text(f'name: "tiny" {net}')
    (directory / "solver.prototxt").write_text(f'net: "net.prototxt" {settings}')
    return directory / "solver.prototxt"


def assert_trees_equal(actual, expected):
    """Assert that two pytrees are exactly equal."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert np.all(a == b), jax.tree_util.keystr(path)


def start_python(*arguments, cwd, cpu_devices=None, **options):
    """Start Python in a child process, with this checkout on its path and stderr piped."""
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    if cpu_devices:
        env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(cpu_devices)}
    options = {"stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, env=env, **options)
