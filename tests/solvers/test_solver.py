"""`Solver`'s pure functions, and the checks on its settings."""

import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jcaffe
from jcaffe import Solver
from jcaffe.errors import DataError, Error, JcaffeWarning, SolverError, WeightsError
from tests.support.compare import assert_close
from tests.support.training import (
    BATCH_NORM_LAYERS,
    DROPOUT_LAYER,
    INPUT_LAYER,
    LINEAR_NET,
    ROOT,
    assert_trees_equal,
    format_hdf5_layer,
    format_inner_product,
    format_loss_head,
    get_training_batch,
)

FROZEN = (
    INPUT_LAYER
    + format_inner_product("fixed", "data", 5, "param { lr_mult: 0 } param { lr_mult: 2 }")
    + format_loss_head("fixed")
)


def test_step_is_pure_and_works_under_scan_and_vmap(make_solver):
    solver = make_solver(
        net=INPUT_LAYER + BATCH_NORM_LAYERS + DROPOUT_LAYER + format_loss_head("drop")
    )
    first = run = solver.init(jax.random.key(0))
    losses = []
    for i in range(3):
        run, metrics = solver.step(run, get_training_batch(i))
        losses.append(metrics["loss"])
    assert (first.iter, run.iter) == (0, 3)
    assert_trees_equal(first, solver.init(jax.random.key(0)))

    stacked = jax.tree.map(lambda *xs: np.stack(xs), *map(get_training_batch, range(3)))

    def run_scan(rate):
        return jax.lax.scan(lambda r, b: solver.step(r, b, rate=rate), first, stacked)

    runs, metrics = jax.jit(jax.vmap(run_scan))(np.float32([0.1, 0]))
    assert_close(metrics["loss"][0], np.array(losses))
    assert_close(jax.tree.map(lambda x: np.asarray(x)[0], runs.params), run.params)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[1], runs.params), first.params, 0)


def test_donated_step_matches_pure_step_and_reuses_buffers(make_solver):
    net = (
        INPUT_LAYER
        + format_inner_product("a", "data", 600)
        + format_inner_product("b", "a", 600)
        + format_loss_head("b")
    )
    solver, key = make_solver("weight_decay: 0.1", net), jax.random.key(0)
    pure, run = solver.init(key), solver.init(key)
    for i in range(3):
        before = run
        pure, run = (
            solver.step(pure, get_training_batch(i))[0],
            solver.step(run, get_training_batch(i), donate=True)[0],
        )
    assert_close((run.params, run.opt), (pure.params, pure.opt))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves((before.params, before.opt.rule)))
    assert not key.is_deleted()

    if jax.default_backend() == "cpu":  # Temporary memory holds the gradient, but no copy.
        program = jax.jit(solver.step, donate_argnums=0).lower(run, get_training_batch()).compile()
        assert program.memory_analysis().temp_size_in_bytes < 600 * 600 * 4 * 1.5
        assert not re.search(r"f32\[600,600\]\S* copy\(", program.as_text())


def test_dropout_mask_differs_between_iterations(make_solver):
    solver = make_solver(
        net=INPUT_LAYER + BATCH_NORM_LAYERS + DROPOUT_LAYER + format_loss_head("drop"), base_lr=0
    )
    run, first = solver.step(solver.init(), get_training_batch())
    assert solver.step(run, get_training_batch())[1]["loss"] != first["loss"]


def test_iter_size_matches_larger_batch(make_solver):
    settings = "weight_decay: 0.1"
    single_pass, two_pass = (
        make_solver(settings, INPUT_LAYER + format_loss_head("data")),
        make_solver(settings, INPUT_LAYER + format_loss_head("data"), iter_size=2),
    )
    run = single_pass.init()
    expected, metrics = single_pass.step(run, get_training_batch(0, 8))
    for batches in (
        get_training_batch(0, 8),
        [get_training_batch(0), get_training_batch(1)],
        map(get_training_batch, range(9)),
    ):
        actual, actual_metrics = two_pass.step(run, batches)
        assert_close((actual.params, actual_metrics["loss"]), (expected.params, metrics["loss"]))
    assert two_pass.step(run, [get_training_batch(0, 3), get_training_batch(1, 5)])[0].iter == 1
    for invalid_batch, message in (
        (get_training_batch(0, 3), "cannot be split"),
        ([get_training_batch()], r"iter_size \(2\)"),
    ):
        with pytest.raises(SolverError, match=message):
            two_pass.step(run, invalid_batch)

    grads, between, _ = two_pass.gradients(run, get_training_batch(0, 8))
    after, diffs = two_pass.apply_update(between, grads)
    assert_close((after.params, after.iter), (expected.params, 1))
    assert_close(jax.tree.map(np.subtract, run.params, after.params), diffs)
    updates, _ = two_pass.optimizer.update(grads, two_pass.optimizer.init(run.params), run.params)
    assert_close(jax.tree.map(np.negative, updates), diffs)


def test_learning_rate_depends_on_iteration(make_solver):
    solver = make_solver(
        net=INPUT_LAYER + format_loss_head("data"), lr_policy="step", stepsize=1, gamma=0.5
    )
    run, metrics = solver.step(solver.init(), get_training_batch())
    rates = [metrics["rate"], solver.compute_rate(run), solver.compute_rate(run, 2.0)]
    assert_close(rates, [0.1, 0.05, 1.0])


def test_optax_optimizer_applies_lr_mult(make_solver):
    solver = make_solver(net=FROZEN, optimizer=optax.adamw(0.01, weight_decay=0.5))
    run = solver.init()
    after, metrics = solver.step(run, get_training_batch())
    grads = jax.grad(solver.net.loss, has_aux=True)(run.params, run.state, get_training_batch())[0]
    expected = jax.tree.map(
        lambda w, g, mult: w - mult * 0.01 * (np.sign(g) + 0.5 * w),
        run.params,
        grads,
        solver.net.lr_mult,
    )
    assert_close(after.params, expected)
    assert_trees_equal(after.params["fixed"]["weight"], run.params["fixed"]["weight"])
    assert metrics["rate"] is None
    with pytest.raises(SolverError, match="optimizer= defines the learning rate"):
        solver.step(run, get_training_batch(), rate=0.1)


def test_optimizer_factory_receives_schedule(make_solver):
    settings = {"net": FROZEN, "lr_policy": "exp", "gamma": 0.5, "momentum": 0, "weight_decay": 0.1}
    caffe_run, optax_run = (
        make_solver(**settings, optimizer=optimizer).solve(
            iterations=3, batches=get_training_batch(), show=None
        )
        for optimizer in (None, optax.sgd)
    )
    assert_close(optax_run.params, caffe_run.params)


def test_line_search_optimizer_reduces_loss(make_solver):
    solver = make_solver(
        net=INPUT_LAYER + format_loss_head("data"), optimizer=optax.lbfgs(), display=1
    )
    solver.solve(iterations=8, batches=get_training_batch(), show=None)
    assert solver.history.train[-1].loss < 0.05 * solver.history.train[0].loss


def test_host_layer_training_matches_compiled_layer(make_solver):
    actual = []
    for host in (True, False):
        layer = jcaffe.layer("Twice", host=host)(lambda cfg, params, x: 2 * x)
        layer.def_backward(lambda cfg, params, x, y, dy: ({}, 2 * dy))
        layer.def_shapes(lambda cfg, x: [x.shape])
        net = format_hdf5_layer() + format_inner_product("a", "data", 4)
        net += 'layer { name: "b" type: "Twice" bottom: "a" top: "b" }' + format_loss_head("b")
        solver = make_solver("max_iter: 3 display: 3 test_iter: 2 test_interval: 3", net)
        assert solver.net.on_host == host
        run = solver.solve(show=None)
        actual.append((run.params, solver.history.train[-1].loss, solver.history.tests[0][-1].loss))
    assert_close(*actual)


def test_float64_run_survives_snapshot_round_trip(make_solver, float64):
    solver = make_solver(net=INPUT_LAYER + format_loss_head("data"), type="Adam")
    run = solver.step(solver.init(dtype=np.float64), get_training_batch())[0]
    assert run.params["scores"]["weight"].dtype == np.float64
    assert_trees_equal(solver.restore(solver.snapshot(run), np.float64), run)


def test_out_of_range_label_is_reported_from_any_pass(make_solver):
    solver = make_solver(net=INPUT_LAYER + format_loss_head("data"), iter_size=2)
    bad = get_training_batch() | {"label": np.float32([0, 7, 1, 2])}
    with pytest.raises(DataError, match=r'layer "loss".*label 7 is out of range'):
        solver.step(solver.init(), [bad, get_training_batch()])


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_training_step_lowers_for_accelerators(platform):
    path = ROOT / "configs/cifar_quick/solver.prototxt"
    solver = Solver.from_prototxt(path, root=ROOT, compute_dtype="bfloat16")
    inputs = {name: jax.ShapeDtypeStruct(s, "float32") for name, s in solver.net.inputs.items()}
    run = jax.eval_shape(solver.init, jax.random.key(0))
    exported = jax.export.export(jax.jit(solver.step), platforms=[platform])(run, inputs)
    assert exported.mlir_module().count("stablehlo.convolution") == 8  # No gradient for the images.


def test_weights_load_in_order_into_every_net(make_solver):
    test_only_layer = format_inner_product("probe", "scores", 2, "include { phase: TEST }")
    solver = make_solver(
        "test_iter: 1 test_interval: 1",
        format_hdf5_layer()
        + format_inner_product("a", "data", 5)
        + format_loss_head("a")
        + test_only_layer,
    )
    for value, layers in ((1, ("a", "scores")), (2, ("scores", "probe"))):
        stored = [
            jcaffe.formats.StoredLayer(
                node.name,
                [
                    jcaffe.formats.StoredBlob(np.full(s.shape, value, "f"))
                    for s in node.parameter_refs
                ],
            )
            for node in solver.test_nets[0].plan.nodes
            if node.name in layers
        ]
        jcaffe.formats.write_weights(f"{value}.caffemodel", stored)
    weights_solver = Solver(solver.settings, weights="1.caffemodel, 2.caffemodel")
    params, _ = weights_solver.get_test_weights(weights_solver.init())
    assert {k: set(np.ravel(v["weight"])) for k, v in params.items()} == {
        "a": {1},
        "scores": {2},
        "probe": {2},
    }
    with pytest.warns(JcaffeWarning, match='no weights for "a"'):
        weights_solver.init(weights=Path("2.caffemodel"))
    with pytest.warns(JcaffeWarning, match='"probe" of test net 0 is not in the training net'):
        solver.init(partial=True)
    with pytest.raises(WeightsError, match=r'"probe" of test net 0 .* would score untrained'):
        solver.init()
    jcaffe.formats.write_weights(
        "other.caffemodel", [jcaffe.formats.StoredLayer("x", stored[0].blobs)]
    )
    with pytest.raises(WeightsError, match=r"other\.caffemodel: no layer matches"):
        solver.init(weights=["1.caffemodel", "other.caffemodel"])


def test_inline_v1_net_is_upgraded():
    solver = Solver.from_string("""
        base_lr: 1 lr_policy: "fixed" solver_type: ADAGRAD
        train_net_param { input: "x" input_dim: [2, 3, 1, 1]
            layers { name: "ip" type: INNER_PRODUCT bottom: "x" top: "y" blobs_lr: 0 blobs_lr: 2
                     inner_product_param { num_output: 1 } loss_weight: 1 } }""")
    assert solver.net.lr_mult == {"ip": {"weight": 0, "bias": 2}}
    assert solver.settings.type == "AdaGrad"


def test_root_and_shapes_options_are_applied(make_solver, tmp_path, monkeypatch):
    make_solver("test_iter: 1 test_interval: 1")
    (tmp_path / "data.h5").unlink()
    monkeypatch.chdir(tmp_path.parent)
    shapes = {"data": (4, 5), "label": (4,)}
    solver = Solver.from_prototxt(
        tmp_path / "solver.prototxt", root=tmp_path, shapes=shapes, max_iter=1
    )
    with pytest.raises(DataError, match=r"data\.h5"):
        solver.solve(show=None)
    solver.solve(batches=get_training_batch(), test_batches=get_training_batch(1), show=None)
    assert (tmp_path / "snap_iter_1.solverstate").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "Adamm"}, 'type "Adamm" is unknown. Did you mean "Adam"'),
        ({"type": "AdaGrad"}, "AdaGrad takes no momentum"),
        ({"type": "RMSProp", "momentum": 0, "rms_decay": 1}, "rms_decay must be .* below 1"),
        ({"lr_policy": ""}, "lr_policy is missing"),
        ({"lr_policy": "steps"}, 'Did you mean "step"'),
        ({"lr_policy": "sigmoid"}, "stepsize above 0"),
        ({"lr_policy": "inv", "gamma": -1}, "gamma of 0 or more"),
        ({"regularization_type": "L3"}, "regularization_type"),
        ({"iter_size": 0}, "iter_size must be at least 1"),
        ({"average_loss": 0}, "average_loss must be at least 1"),
        ({"base_lr": float("nan")}, "base_lr must be a finite number"),
        ({"train_net": "net.prototxt"}, "it has net and train_net"),
        ({"test_iter": 1}, "test_interval above 0"),
        ({"test_iter": 0, "test_interval": 1}, "test_iter must be at least 1"),
        ({"test_net": "net.prototxt"}, "test_iter has 0 values for 1 test nets"),
        ({"max_iters": 3}, 'Did you mean "max_iter"'),
        ({"max_iter": "many"}, "max_iter cannot be 'many'"),
        ({"snapshot_format": "JSON"}, "snapshot_format cannot be 'JSON'"),
    ],
)
def test_invalid_settings_are_rejected(make_solver, changes, message):
    with pytest.raises(SolverError, match=rf"^solver\.prototxt: .*{message}"):
        make_solver(**changes)


def test_blob_shape_mismatch_between_nets_is_rejected(make_solver):
    other = LINEAR_NET.replace("num_output: 3", "num_output: 4")
    with pytest.raises(Error, match=r'"scores".*\(4, 5\).* in test net 0, but .*\(3, 5\)'):
        make_solver(f"test_iter: 1 test_interval: 1 test_net_param {{ {other} }}")
