"""The solver classes, with fused and unfused steps, compared with a NumPy loop."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jcaffe.pycaffe as caffe
from jcaffe.errors import JcaffeWarning, NetError
from jcaffe.runtime import cache
from tests.frontend.programs import count_live_programs
from tests.support.compare import assert_close

NET = """
input: "x" input_shape { dim: 2 dim: 3 } input: "t" input_shape { dim: 2 dim: 1 }
layer { name: "fc" type: "InnerProduct" bottom: "x" top: "y"
        inner_product_param { num_output: 1 bias_term: false weight_filler { value: 0.5 } } }
layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "t" top: "loss" }
"""
X, T = np.array([[1.0, -2, 3], [0, 5, -1]]), np.array([[1.0], [-1]])


@pytest.fixture
def make_solver(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def create_solver(settings="", factory=caffe.get_solver, net=NET):
        Path("net.prototxt").write_text(net)
        Path("solver.prototxt").write_text(
            f'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" {settings}'
        )
        solver = factory("solver.prototxt")
        solver.net.blobs["x"].data[...], solver.net.blobs["t"].data[...] = X, T
        return solver

    return create_solver


def compute_gradient(weight):
    return (X @ weight.T - T).T @ X / 2


@pytest.mark.parametrize("has_callbacks", [False, True])
def test_step_updates_weights_blobs_and_diffs(make_solver, has_callbacks):
    solver = make_solver("momentum: 0.5 iter_size: 2 test_iter: 1 test_interval: 100")
    if has_callbacks:
        solver.add_callback(lambda: None, lambda: None)
    weight, update, rate = np.full((1, 3), 0.5), 0, 0.01
    view = solver.test_nets[0].params["fc"][0].data
    for t in range(3):
        solver.step(1)
        update = 0.5 * update + rate * compute_gradient(weight)
        assert_close(solver.net.blobs["y"].data, X @ weight.T)
        assert_close(solver.net.blobs["y"].diff, (X @ weight.T - T) / 2)
        assert_close(solver.net.params["fc"][0].diff, update)
        weight -= update
        assert_close(view, weight)
        assert solver.iter == t + 1
        solver.param.base_lr = rate = 0.02
        view[0, 0] = weight[0, 0] = t
    assert solver.lr == pytest.approx(0.02)


def test_program_count_is_bounded_across_input_shapes(make_solver, monkeypatch):
    monkeypatch.setattr(cache, "MAX_PROGRAMS", 1)
    solver, weight, counts = make_solver(), np.full((1, 3), 0.5), []
    for copies in range(1, 6):
        for name, rows in (("x", X), ("t", T)):
            solver.net.blobs[name].reshape(2 * copies, rows.shape[1])
            solver.net.blobs[name].data[...] = np.tile(rows, (copies, 1))
        solver.step(1)
        weight -= 0.01 * compute_gradient(weight)
        counts.append(count_live_programs())
    assert_close(solver.net.params["fc"][0].data, weight)
    assert counts[-1] <= counts[2]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other devices pool their memory")
def test_step_overwrites_only_unreferenced_weights(make_solver, forced_buffer_reuse):
    solver = make_solver("test_iter: 1 test_interval: 100 test_initialization: false")
    test_net, weights, arrays = solver.test_nets[0], [np.full((1, 3), 0.5)], []
    for t in range(6):
        arrays.append(solver._training.run.params["fc"]["weight"])
        if t == 2:
            test_net.forward(x=X, t=T)
        solver.step(1)
        weights.append(weights[-1] - 0.01 * compute_gradient(weights[-1]))
    assert [array.is_deleted() for array in arrays[1:]] == [True, False, True, False, False]
    assert_close(test_net.blobs["y"].data, X @ weights[2].T)

    solver.net.blobs["t"].reshape(5, 1)
    for _ in range(3):
        with pytest.raises(NetError):
            solver.step(1)
    assert_close(solver.net.params["fc"][0].diff, weights[5] - weights[6])
    assert_close(solver.net.blobs["y"].data, X @ weights[5].T)
    assert_close(solver.net.params["fc"][0].data, weights[6])


def test_step_uses_assigned_output_diff(make_solver):
    solver = make_solver()
    solver.net.blobs["loss"].diff[...] = -3
    solver.step(1)
    start = np.full((1, 3), 0.5)
    assert_close(solver.net.params["fc"][0].data, start + 0.03 * compute_gradient(start))


def test_blobs_after_step_use_its_dropout_mask(make_solver):
    dropout = 'layer { name: "drop" type: "Dropout" bottom: "x" top: "kept" } layer { name: "fc"'
    net = NET.replace('bottom: "x"', 'bottom: "kept"').replace('layer { name: "fc"', dropout)
    solver = make_solver("random_seed: 3", net=net)
    for _ in range(3):
        before = solver.net.params["fc"][0].data.copy()
        solver.step(1)
        kept = solver.net.blobs["kept"].data
        update = 0.01 * (kept @ before.T - T).T @ kept / 2
        assert_close(solver.net.params["fc"][0].data, before - update)


def test_solve_logs_to_stderr_unless_silenced(make_solver, capsys, monkeypatch):
    settings = 'max_iter: 4 display: 2 test_iter: 1 test_interval: 4 snapshot_prefix: "run"'
    monkeypatch.delenv("GLOG_minloglevel", raising=False)
    make_solver(settings).solve()
    out, err = capsys.readouterr()
    assert not out and "Train net output #0: loss = 2.25" in err and "Iteration 4, Testing" in err
    assert Path("run_iter_4.caffemodel").exists()
    monkeypatch.setenv("GLOG_minloglevel", "2")
    solver = make_solver(settings)
    solver.solve("run_iter_4.solverstate")
    assert solver.iter == 4 and capsys.readouterr() == ("", "")


def test_solver_class_selects_update_rule(make_solver):
    assert type(make_solver('type: "AdaGrad"')) is caffe.AdaGradSolver
    with pytest.warns(JcaffeWarning, match="ignores the type Adam"):
        solver = make_solver('type: "Adam"', caffe.SGDSolver)
    assert solver.param.type == "SGD"
    with pytest.raises(AttributeError, match="only base_lr"):
        solver.param.max_iter = 3
