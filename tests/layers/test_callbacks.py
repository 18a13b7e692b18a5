"""Host layers inside a trace, on several devices, and writing to their own blobs."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jcaffe
import jcaffe.pycaffe as caffe
from jcaffe import Net, Solver
from jcaffe.solvers.replicas import AXIS
from tests.support.compare import assert_close
from tests.support.one_layer import sample_normal

ROOT = Path(__file__).parents[2]


class SameShape(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].shape)


class Center(SameShape):
    """Subtracts the batch's mean, and then multiplies by a learned gain."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = 2

    def forward(self, bottom, top):
        self.centered = bottom[0].data - bottom[0].data.mean(axis=0)
        top[0].data[...] = self.centered * self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[...] += (top[0].diff * self.centered).sum()
        bottom[0].diff[...] = (top[0].diff - top[0].diff.mean(axis=0)) * self.blobs[0].data


class RandomGain(SameShape):
    def setup(self, bottom, top):
        self.random = np.random.RandomState(0) if self.param_str else np.random

    def forward(self, bottom, top):
        self.gain = self.random.rand(*bottom[0].shape)
        top[0].data[...] = bottom[0].data * self.gain

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff * self.gain


class Shrink(SameShape):
    def forward(self, bottom, top):
        top[0].reshape(1, 3)


class Counter(SameShape):
    """Adds blob 0 to its bottom. The forward adds 1 to that blob, and the backward 10 to blob 1."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs.add_blob(1)

    def forward(self, bottom, top):
        self.blobs[0].data[...] += 1
        top[0].data[...] = bottom[0].data + self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[1].data[...] += 10
        self.blobs[0].diff[...] += top[0].diff.sum()


INPUTS = 'input: "x" input_shape { dim: [4, 3] } input: "keep" input_shape { dim: 4 } '
FILTER = 'layer { type: "Filter" bottom: ["x", "keep"] top: "rows" } '
X, KEEP = sample_normal(2, 4, 3), np.float32([[1, 0, 1, 1], [0, 1, 1, 0]])


def define_python(name, bottom="x", fields="", param_str=""):
    return f"""layer {{ name: "py" type: "Python" bottom: "{bottom}" top: "y" {fields}
        python_param {{ module: "tests.layers.test_callbacks" layer: "{name}"
                        param_str: "{param_str}" }} }} """


CUBE = 'layer { type: "Power" bottom: "y" top: "cube" loss_weight: 1 power_param { power: 3 } }'


def compute_centered_loss(gain, x):
    return (((x - x.mean(axis=0)) * gain) ** 3).sum()


@pytest.mark.parametrize(
    "transform", [jax.vmap, lambda f: lambda *xs: jax.lax.map(lambda x: f(*x), xs)]
)
def test_python_layer_runs_forward_and_backward_on_valid_rows(transform):
    net = Net.from_string(INPUTS + FILTER + define_python("Center", "rows") + CUBE)
    params, _ = net.init(jax.random.key(0))

    def compute_loss(params, x):
        return transform(lambda x, keep: net.loss(params, {}, {"x": x, "keep": keep})[0])(
            x, KEEP
        ).sum()

    def compute_expected(params, x):
        gain = params["py"]["blob0"]
        return sum(compute_centered_loss(gain, x[i, KEEP[i] != 0]) for i in range(2))

    actual, expected = (
        jax.jit(jax.value_and_grad(f, (0, 1)))(params, X) for f in (compute_loss, compute_expected)
    )
    assert_close(actual, expected)


def test_backward_pass_uses_random_numbers_of_its_forward_pass():
    def compute_vjp(param_str):
        net = Net.from_string(INPUTS + define_python("RandomGain", param_str=param_str))
        forward = jax.vmap(lambda x: net.apply({}, {}, {"x": x}, outputs="y")[0]["y"])
        y, backward = jax.vjp(forward, X)
        return jax.device_get((y, backward(X)[0]))

    assert_close(*compute_vjp(""), 1e-6)
    with pytest.raises(Exception, match=r'"py".*repeating the first returned different tops'):
        compute_vjp("own generator")


def test_top_that_changes_its_shape_in_trace_is_error():
    net = Net.from_string(INPUTS + define_python("Shrink"))

    def run(x):
        return np.asarray(apply({}, {}, {"x": x, "keep": KEEP[0]})[0]["y"])

    apply = net.apply
    assert run(X[0]).shape == (1, 3)
    apply = jax.jit(net.apply)
    with pytest.raises(Exception, match=r'"py".*changed its shape from \(4, 3\) to \(1, 3\)'):
        run(X[0])


def test_host_layer_keeps_state_and_draws_from_its_key_under_jit():
    @jcaffe.layer("Noisy", host=True, state=("calls",), differentiable=False)
    def noisy(cfg, params, x, *, key, state):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        return x[:, :2] + rng.random(), {"calls": state["calls"] + 1}

    noisy.def_init(lambda cfg, key, x: {"calls": np.zeros(1, np.float32)})
    net = Net.from_string(INPUTS + 'layer { name: "it" type: "Noisy" bottom: "x" top: "y" }')
    key = jax.random.key(3)
    arguments = *net.init(key), {"x": X[0], "keep": KEEP[0]}
    outputs, state = jax.jit(net.apply)(*arguments, key=key)
    assert_close((outputs, state), net.apply(*arguments, key=key), 1e-6)
    assert state["it"]["calls"] == 1


def test_writer_receives_valid_rows_of_each_scan_step(tmp_path):
    text = f"""{INPUTS} {FILTER}
        layer {{ name: "scale" type: "Scale" bottom: "rows" top: "y" loss_weight: 1 }}
        layer {{ type: "HDF5Output" bottom: ["y", "rows"]
                 hdf5_output_param {{ file_name: "out.h5" }} }}"""
    solver = Solver.from_string(
        f'net_param {{ {text} }} base_lr: 0 lr_policy: "fixed"', root=tmp_path
    )
    jax.block_until_ready(jax.lax.scan(solver.step, solver.init(), {"x": X, "keep": KEEP}))
    jax.effects_barrier()
    with h5py.File(tmp_path / "out.h5") as file:
        assert_close(file["data"][:, :, 0, 0], X[KEEP != 0], 0)


def write_counter_solver(directory, fields=""):
    """Two passes for each of 4 iterations, with weight decay, and a test every 2 iterations."""
    (directory / "net.prototxt").write_text(
        """layer { name: "x" type: "DummyData" top: "x" dummy_data_param { shape { dim: 2 } } }"""
        + define_python("Counter", fields=f"loss_weight: 1 {fields}")
    )
    (directory / "solver.prototxt").write_text(f"""
        net: "{directory}/net.prototxt" snapshot_prefix: "{directory}/run" snapshot: 2 max_iter: 4
        base_lr: 0.1 lr_policy: "fixed" weight_decay: 0.5 iter_size: 2 test_iter: 3 test_interval: 2
        solver_mode: CPU""")
    return str(directory / "solver.prototxt")


def simulate_counter():
    blobs = np.zeros(2)
    for iteration in range(4):
        blobs += [3 * (iteration % 2 == 0) + 2, 20]  # The test net shares the blobs.
        blobs -= 0.1 * (np.array([2, 0]) + 0.5 * blobs)
    return blobs


def read_counter(path):
    net = Net.from_prototxt(path.with_name("net.prototxt"))
    return np.concatenate(list(net.load(path)[0]["py"].values()))


def test_parameter_writes_persist_across_snapshot_and_resume(tmp_path):
    path, final_path = write_counter_solver(tmp_path), tmp_path / "run_iter_4.caffemodel"
    solver = Solver.from_prototxt(path)
    solver.solve(show=None)
    assert_close(uninterrupted := read_counter(final_path), simulate_counter(), 1e-6)
    final_path.unlink()
    solver.solve(solver.restore(tmp_path / "run_iter_2.solverstate"), show=None)
    assert_close(read_counter(final_path), uninterrupted, 0)


def test_pycaffe_solver_preserves_parameter_writes(tmp_path):
    caffe.get_solver(write_counter_solver(tmp_path)).solve()
    assert_close(read_counter(tmp_path / "run_iter_4.caffemodel"), simulate_counter(), 1e-6)


@pytest.mark.parametrize(("fields", "backward_total"), [("", 20), ("param { lr_mult: 0 } " * 2, 0)])
def test_scan_preserves_writes_and_skips_frozen_backward(fields, backward_total):
    text = INPUTS + define_python("Counter", fields=f"loss_weight: 1 {fields}")
    solver = Solver.from_string(f'net_param {{ {text} }} base_lr: 0 lr_policy: "fixed"')
    run, _ = jax.lax.scan(solver.step, solver.init(), {"x": X, "keep": KEEP})
    assert [blob.item() for blob in run.params["py"].values()] == [2, backward_total]


def train_on_two_devices():
    """Runs in a child process, which has two virtual CPU devices."""
    layers = define_python("Center", "rows") + CUBE
    counter = define_python("Counter", fields="loss_weight: 1").replace('"y"', '"z"')
    text = INPUTS + FILTER + layers + counter.replace('"py"', '"counter"')
    solver = Solver.from_string(
        f'net_param {{ {text} }} base_lr: 0.01 lr_policy: "fixed"', mesh=jax.devices()
    )
    assert solver.replicas.count == 2
    run, _ = solver.step(solver.init(), {"x": X.reshape(8, 3), "keep": KEEP.ravel()})
    # The loss is cubic in the gain, which starts at 2.
    slopes = [1.5 * compute_centered_loss(2, X[i, KEEP[i] != 0]) for i in range(2)]
    assert_close(run.params["py"]["blob0"][0], 2 - 0.01 * np.mean(slopes), 1e-6)
    assert_close(np.concatenate(list(run.params["counter"].values())), np.array([0.88, 10]), 1e-6)

    # A user's own `shard_map`, which checks the axes along which each value varies.
    net = Net.from_string(INPUTS + FILTER + layers)

    @jax.shard_map(mesh=solver.replicas.mesh, in_specs=(P(), P(AXIS), P(AXIS)), out_specs=P())
    def compute_loss(params, x, keep):
        return jax.lax.pmean(net.loss(params, {}, {"x": x, "keep": keep})[0], AXIS)

    params = {"py": {"blob0": np.float32([2])}}
    loss, grads = jax.jit(jax.value_and_grad(compute_loss))(params, X.reshape(8, 3), KEEP.ravel())
    assert_close((1.5 * loss, grads["py"]["blob0"][0]), (np.mean(slopes),) * 2)


def test_python_layers_and_filter_train_on_two_devices():
    code = "from tests.layers.test_callbacks import train_on_two_devices as run; run()"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True}
    process = subprocess.run([sys.executable, "-c", code], timeout=240, **options)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "transform", [jax.vmap, lambda f: lambda keys: jax.lax.map(f, keys)], ids=["vmap", "scan"]
)
def test_random_python_layer_runs_for_each_key_on_a_constant_input(transform):
    net = Net.from_string(INPUTS + define_python("RandomGain"))
    forward = transform(lambda key: net.apply({}, {}, {"x": X[0]}, key=key, outputs="y")[0]["y"])
    y = np.asarray(jax.jit(forward)(jax.random.split(jax.random.key(0), 3)))
    assert len(np.unique(y[:, 0, 0])) == 3


def test_checkpoint_cannot_repeat_a_python_layer():
    net = Net.from_string(INPUTS + define_python("RandomGain"))
    forward = jax.checkpoint(lambda x: net.apply({}, {}, {"x": x}, outputs="y")[0]["y"].sum())
    with pytest.raises(NotImplementedError, match="Effects not supported"):
        jax.grad(forward)(X[0])
