"""A solver that is given a `Net`."""

import jax
import numpy as np
import optax
import pytest

import jcaffe
from jcaffe import Net, Solver
from jcaffe.errors import SolverError
from tests.support.compare import assert_close

TEXT = """
    input: "x" input_shape { dim: [1, 3] } input: "target" input_shape { dim: [1, 2] }
    layer { name: "fc" type: "InnerProduct" bottom: "x" top: "h"
            inner_product_param { num_output: 2 weight_filler { type: "xavier" } } }
    layer { name: "mode" type: "Moded" bottom: "h" top: "y" }
    layer { name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "target" top: "loss" }"""
SHAPES = {"x": (4, 3), "target": (4, 2)}
RNG = np.random.default_rng(0)
BATCHES = [{name: RNG.normal(size=s).astype("f4") for name, s in SHAPES.items()} for _ in range(3)]


def compute_loss(params, batch, scale):
    y = scale * (batch["x"] @ params["fc"]["weight"].T + params["fc"]["bias"])
    return ((y - batch["target"]) ** 2).sum() / 8


@pytest.fixture
def net(tmp_path):
    jcaffe.layer("Moded", engine="mine")(lambda cfg, params, x, *, train: x * (2 if train else 3))
    net = Net.from_string(TEXT, shapes=SHAPES, engines={"Moded": "mine"}, root=tmp_path)
    jcaffe.layer("Moded", engine="mine")(lambda cfg, params, x: 0 * x)
    return net


def test_optimizer_alone_trains_tests_and_snapshots(net, tmp_path):
    adam = optax.adam(0.1)
    solver = Solver(net, optimizer=adam, max_iter=3, snapshot_prefix="run")
    start = solver.init(jax.random.key(0))
    run = solver.solve(start, batches=BATCHES, test_batches=BATCHES[:2], show=None)

    params, optimizer_state = start.params, adam.init(start.params)
    for batch in BATCHES:
        gradients = jax.jit(jax.grad(compute_loss))(params, batch, 2)
        updates, optimizer_state = jax.jit(adam.update)(gradients, optimizer_state)
        params = optax.apply_updates(params, updates)
    assert_close(run.params, params, 1e-5)
    test_losses = [compute_loss(params, batch, 3) for batch in BATCHES]
    (record,) = solver.history.tests[0]
    assert record.loss == pytest.approx(np.mean(test_losses[:2]), 1e-4)
    assert solver.test(run, batches=BATCHES).loss == pytest.approx(np.mean(test_losses), 1e-4)
    assert_close(solver.restore(tmp_path / "run_iter_3.solverstate").params, run.params, 0)

    assert solver.solve(run, iterations=1, batches=BATCHES, show=None).iter == 4


@pytest.mark.parametrize("field", ["settings", "net", "net_param", "train_net", "train_net_param"])
def test_net_keeps_its_layers_and_options(net, field):
    net = net.replace(phase="train", train=True, level=2, stages=["a"], compute_dtype="bfloat16")
    solver = Solver(**{field: net}, base_lr=0.1)
    assert solver.net is net and solver.root == net.root
    assert solver.test_nets == [net.replace(phase="test", train=None)]


def test_solver_arguments_override_options_of_net(net):
    shapes = {"x": (6, 3), "target": (6, 2)}
    solver = Solver(net, base_lr=0.1, shapes=shapes, backward="auto", root=".")
    assert solver.net == net.replace(phase="train", shapes=shapes, backward="auto", root=".")


def test_nets_replace_those_of_solver_file(net):
    text = 'net: "absent" test_net: "absent" test_iter: 2 test_interval: 5 lr_policy: "fixed"'
    test_net = net.replace(optimise=False)
    solver = Solver.from_string(text, net=net, test_net=test_net)
    assert solver.net == net.replace(phase="train") and solver.test_nets[0] is test_net


def test_net_with_phase_rules_is_tested_only_with_test_iter():
    text = TEXT.replace('"Moded"', '"ReLU"')
    text += 'layer { type: "TanH" bottom: "y" top: "score" include { phase: TEST } }'
    net = Net.from_string(text)
    assert Solver(net, base_lr=0.1, test_iter=2).test_nets[0].outputs == ("loss", "score")
    with pytest.raises(SolverError, match="test_interval needs test_iter"):
        Solver(net, base_lr=0.1, test_interval=2)
    with pytest.raises(SolverError, match=r"no test net 0\. Set test_iter"):
        Solver(net, base_lr=0.1, max_iter=1).solve(batches=BATCHES, test_batches=BATCHES)
