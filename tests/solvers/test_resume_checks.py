"""A resume rejects a mismatched history or mismatched weights, and accepts matching ones."""

import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jcaffe import pycaffe
from jcaffe.cli import main
from jcaffe.errors import SolverError
from jcaffe.solvers.compatibility import IS_SQUARED
from jcaffe.solvers.optimizer import RULES
from tests.support.snapshots import remove_optional_keys
from tests.support.training import (
    INPUT_LAYER,
    assert_trees_equal,
    format_hdf5_layer,
    format_inner_product,
    format_loss_head,
    get_training_batch,
)

WIDE = format_hdf5_layer() + format_inner_product("a", "data", 400) + format_loss_head("a")


def test_only_the_saved_solver_type_resumes(make_solver):
    assert IS_SQUARED.keys() == RULES.keys()
    solvers = {name: make_solver(type=name, momentum=0, snapshot_prefix=name) for name in RULES}
    paths = {name: solver.snapshot(solver.init()) for name, solver in solvers.items()}
    for saved, resumed in itertools.permutations(RULES, 2):
        with pytest.raises(SolverError, match=f"solver type {saved}, but type is {resumed}"):
            solvers[resumed].restore(paths[saved])


@pytest.mark.parametrize(("saved", "other"), [("SGD", "RMSProp"), ("AdaGrad", "Nesterov")])
def test_history_without_a_type_is_checked_by_sign(make_solver, saved, other):
    solver = make_solver(net=WIDE, type=saved, momentum=0)
    run = solver.step(solver.init(), get_training_batch())[0]
    remove_optional_keys(path := solver.snapshot(run))
    assert_trees_equal(solver.restore(path), run)
    with pytest.raises(SolverError, match=f"another solver type than {other}"):
        make_solver(net=WIDE, type=other, momentum=0).restore(path)


def test_positive_momentum_of_a_linear_regression_resumes(make_solver):
    net = 'input: "data" input_shape { dim: 1 dim: 3000 }' + format_inner_product(
        "y", "data", 1, "loss_weight: 1"
    )
    solver = make_solver(net=net)
    run = solver.step(solver.init(), {"data": np.ones((1, 3000))})[0]
    assert (run.opt.rule.history[0]["y"]["weight"] > 0).all()
    remove_optional_keys(path := solver.snapshot(run))
    assert_trees_equal(solver.restore(path), run)


def test_other_weights_are_rejected_by_every_interface(make_solver, capsys, monkeypatch):
    monkeypatch.setattr("jcaffe.compile_cache.enable", lambda: None)
    solver = make_solver("max_iter: 1")
    path = solver.snapshot(solver.init())
    assert solver.restore(path, jnp.bfloat16).params["scores"]["weight"].dtype == jnp.bfloat16
    solver.net.save("snap_iter_0.caffemodel", *solver.net.init(jax.random.key(9)))
    for restore in (solver.restore, pycaffe.get_solver("solver.prototxt").solve):
        with pytest.raises(SolverError, match="checksum differs"):
            restore(path)
    assert main(["train", "-solver", "solver.prototxt", "-snapshot", str(path)]) == 1
    assert "checksum differs" in capsys.readouterr().err
    assert not list(Path().glob("snap_iter_1*"))


def test_carry_of_an_undeclared_batch_size_is_restored(make_solver):
    solver = make_solver(
        net="""input: "x" input_shape { dim: 1 dim: 1 dim: 2 }
        input: "cont" input_shape { dim: [1, 1] }
        layer { name: "rnn" type: "RNN" bottom: "x" bottom: "cont" top: "y" loss_weight: 1
                recurrent_param { num_output: 2 weight_filler { type: "xavier" } } }"""
    )
    run = solver.step(solver.init(), {"x": np.ones((1, 3, 2)), "cont": np.ones((1, 3))})[0]
    assert_trees_equal(solver.restore(solver.snapshot(run)), run)


@pytest.mark.parametrize(
    "layers",
    [
        format_inner_product("loss3/fc", "data", 2),
        format_inner_product(".", "data", 2),
        format_inner_product("fc", "data", 2)
        + 'layer { name: "fc" type: "ReLU" bottom: "fc" top: "fc" }',
    ],
    ids=["slash", "dot", "duplicate"],
)
@pytest.mark.filterwarnings("ignore::jcaffe.errors.JcaffeWarning")
def test_hdf5_snapshot_that_caffe_cannot_load_is_rejected_before_training(make_solver, layers):
    solver = make_solver(
        "max_iter: 1 snapshot_format: HDF5", format_hdf5_layer() + layers + format_loss_head("data")
    )
    pycaffe_solver = pycaffe.get_solver("solver.prototxt")
    for train in (
        solver.solve,
        pycaffe_solver.solve,
        lambda: pycaffe_solver.step(1),
        pycaffe_solver.snapshot,
    ):
        with pytest.raises(SolverError, match="Caffe would not load the weights of layer"):
            train()
    assert pycaffe_solver.iter == 0 and not solver.history.train and not list(Path().glob("*snap*"))


def test_snapshot_too_large_for_protobuf_is_rejected_before_training(make_solver):
    solver = make_solver(
        net=INPUT_LAYER + format_inner_product("a", "data", 2**25) + format_loss_head("a"),
        type="Adam",
    )
    with pytest.raises(SolverError, match="Set snapshot_format: HDF5"):
        solver.snapshots.check_writable()


@pytest.mark.filterwarnings("ignore:.*has no loss")
def test_net_with_nothing_to_train_is_rejected(make_solver):
    with pytest.raises(SolverError, match="nothing to train"):
        make_solver(
            "max_iter: 1", format_hdf5_layer() + format_inner_product("a", "data", 2)
        ).solve()
