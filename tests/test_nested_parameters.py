"""A layer's parameters and state as nested pytrees, compared with plain JAX and flat layers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jcaffe
from jcaffe import formats, pycaffe, summary
from jcaffe.solvers.optimizer import RULES

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
BATCH = {"x": RNG.normal(size=(2, 3)).astype("f"), "target": RNG.normal(size=(2, 5)).astype("f")}
PATHS = ["mlp/0/w", "mlp/0/b", "mlp/1/b", "mlp/1/w", "gain", "stats/mean/0", "stats/steps"]


class Dense(NamedTuple):
    w: jax.Array
    b: jax.Array


def apply_mlp(layers, x):
    first, second = layers
    return jnp.tanh(x @ first.w + first.b) @ second["w"] + second["b"]


def init_mlp(key):
    rng = np.random.default_rng(1)
    w0, b0, w1, b1 = (rng.normal(size=s).astype("f") for s in ((3, 4), 4, (4, 5), 5))
    return [Dense(w0, b0), {"w": w1, "b": b1}]


@pytest.fixture(autouse=True)
def register_layers():
    @jcaffe.layer("Tree", params=("mlp", "gain"), state=("stats",), carry=("previous",))
    def tree(cfg, params, x, *, state, train):
        y = params["gain"] * apply_mlp(params["mlp"], x) + 0.1 * state["previous"]["y"]
        stats = {"mean": (y.mean(0),), "steps": state["stats"]["steps"] + 1}
        return y, {"stats": stats if train else state["stats"], "previous": {"y": y}}

    @tree.def_init
    def init(cfg, key, x):
        stats = {"steps": jnp.int32(2**24 + 1), "mean": (jnp.zeros(5),)}
        previous = {"y": jnp.zeros((x.shape[0], 5))}
        return {"gain": 0.5, "previous": previous, "stats": stats, "mlp": init_mlp(key)}

    bare = jcaffe.layer("BareTree")(lambda cfg, params, x: apply_mlp(params, x))
    bare.def_init(lambda cfg, key, x: init_mlp(key))

    @jcaffe.layer("FlatTree", params=("w0", "b0", "b1", "w1"))
    def flat(cfg, params, x):
        first = Dense(params["w0"], params["b0"])
        return apply_mlp([first, {"w": params["w1"], "b": params["b1"]}], x)

    flat.def_init(
        lambda cfg, key, x: dict(zip(flat.params, jax.tree.leaves(init_mlp(key)), strict=True))
    )


def make_text(type_name="Tree", fields="", more=""):
    return f"""
        layer {{ name: "in" type: "Input" top: "x" top: "target"
                 input_param {{ shape {{ dim: [2, 3] }} shape {{ dim: [2, 5] }} }} }}
        layer {{ name: "a" type: "{type_name}" bottom: "x" top: "y" {fields} }}
        layer {{ name: "loss" type: "EuclideanLoss" bottom: "y" bottom: "target" top: "loss" }}
        {more}"""


def make_solver(root, text, settings="", **options):
    (root / "net.prototxt").write_text(text)
    return jcaffe.Solver.from_string(
        f'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" snapshot_prefix: "run" {settings}',
        root=root,
        **options,
    )


def assert_trees_equal(actual, expected, **tolerances):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert x.dtype == y.dtype
        np.testing.assert_allclose(x, y, **{"rtol": 0} | tolerances)


def compute_plain_gradient(layers):
    return jax.grad(lambda p: ((apply_mlp(p, BATCH["x"]) - BATCH["target"]) ** 2).sum() / 4)(layers)


@pytest.mark.parametrize("mode", ["auto", "hand", "host"])
def test_gradient_of_a_list_matches_plain_jax(mode):
    layer = jcaffe.layer("BareTree", host=mode == "host")(lambda cfg, p, x: apply_mlp(p, x))
    layer.def_init(lambda cfg, key, x: init_mlp(key))
    if mode != "auto":
        layer.def_backward(lambda cfg, p, x, y, dy: jax.vjp(apply_mlp, p, x)[1](dy))
    net = jcaffe.Net.from_string(make_text("BareTree"))
    params, state = net.init(KEY)
    assert_trees_equal(params, {"a": init_mlp(KEY)})
    grads = jax.grad(lambda p: net.loss(p, state, BATCH)[0])(params)
    assert_trees_equal(grads["a"], compute_plain_gradient(params["a"]), rtol=1e-4)


@pytest.mark.parametrize("name", ["w.caffemodel", "w.h5"])
def test_weights_file_holds_the_leaves_in_the_documented_order(tmp_path, name):
    net = jcaffe.Net.from_string(make_text(), "train")
    params, state = net.init(KEY)
    assert [ref.name for ref in net.plan.saved_refs] == PATHS
    net.save(tmp_path / name, params, state)
    (stored,) = (layer for layer in formats.read_weights(tmp_path / name) if layer.blobs)
    assert [blob.data.shape for blob in stored.blobs] == [(3, 4), (4,), (5,), (4, 5), (), (5,), ()]
    assert_trees_equal(net.load(tmp_path / name), (params, state))
    assert summary.rows(net.plan, (params, state))[1][3:5] == (48, 2 * (12 + 20))


def test_each_leaf_has_its_own_multipliers_and_may_be_shared():
    second = """layer { name: "b" type: "BareTree" bottom: "x" top: "z" loss_weight: 1
                        param { name: "w" } }"""
    fields = 'param { name: "w" } param { lr_mult: 0 }'
    net = jcaffe.Net.from_string(make_text("BareTree", fields, second))
    rest = {"w": 1, "b": 1}
    assert net.lr_mult == {"a": [Dense(1, 0), rest], "b": [Dense(None, 1), rest]}
    params, state = net.init(KEY)
    grads = jax.grad(lambda p: net.loss(p, state, BATCH)[0])(params)
    from_second = jax.grad(lambda p: apply_mlp(p, BATCH["x"]).sum())(params["a"])
    expected = compute_plain_gradient(params["a"])[0].w + from_second[0].w
    np.testing.assert_allclose(grads["a"][0].w, expected, rtol=1e-4)
    assert not grads["a"][0].b.any()


@pytest.mark.parametrize("rule", RULES)
def test_update_rule_treats_a_tree_like_flat_blobs(tmp_path, rule):
    settings = f'type: "{rule}" weight_decay: 0.1 clip_gradients: 1'
    results = []
    for type_name in ("BareTree", "FlatTree"):
        solver = make_solver(tmp_path, make_text(type_name, "param { lr_mult: 2 }"), settings)
        run = solver.init(KEY)
        grads = jax.tree.map(np.cos, run.params)
        results.append(solver.apply_update(run, grads)[0].params["a"])
    expected = [results[1][name] for name in ("w0", "b0", "b1", "w1")]
    assert_trees_equal(jax.tree.leaves(results[0]), expected, rtol=1e-6)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.01, 0.9)], ids=["caffe", "optax"])
def test_resumed_run_is_identical(tmp_path, optimizer):
    settings = 'type: "Adam" momentum: 0.9 snapshot_diff: true'
    solver = make_solver(tmp_path, make_text(), settings, optimizer=optimizer)
    run = solver.step(solver.init(KEY), BATCH)[0]
    restored = solver.restore(solver.snapshot(run))
    actual, expected = (solver.step(start, BATCH)[0] for start in (restored, run))
    assert_trees_equal(actual[:3], expected[:3])
    assert isinstance(actual.params["a"]["mlp"][0], Dense)
    assert actual.state["a"]["stats"]["steps"].item() == 2**24 + 3


def test_test_net_reads_the_trained_tree(tmp_path):
    solver = make_solver(tmp_path, make_text(), "test_iter: 1 test_interval: 1")
    run = solver.init(KEY)
    run = run._replace(params=jax.tree.map(lambda w: w * 2, run.params))
    loss = solver.test(run, batches=[BATCH]).loss
    y = apply_mlp(run.params["a"]["mlp"], BATCH["x"])
    assert loss == pytest.approx(float(((y - BATCH["target"]) ** 2).sum()) / 4, rel=1e-5)


def test_pycaffe_shows_one_blob_for_each_leaf(tmp_path):
    (tmp_path / "net.prototxt").write_text(make_text())
    net = pycaffe.Net(str(tmp_path / "net.prototxt"), pycaffe.TRAIN)
    blobs = net.params["a"]
    blobs[4].data[...] = 1
    net.forward(**BATCH)
    net.backward()
    expected = jax.tree.leaves(compute_plain_gradient(init_mlp(KEY)))
    assert_trees_equal([blob.diff for blob in blobs[:4]], expected, rtol=1e-4)
    assert blobs[6].data.item() == 2**24 + 2


def test_nnx_module_updates_nested_state():
    from jcaffe.nnx import Module

    net = jcaffe.Net.from_string(make_text(), "train")
    params, state = net.init(KEY)
    module = Module(net, params, state)
    module(BATCH)
    assert_trees_equal(module.weights(), (params, net.apply(params, state, BATCH)[1]))


def test_onnx_rule_receives_the_tree(tmp_path):
    from jcaffe import onnx

    @onnx.rule(jcaffe.registry.get("BareTree"))
    def export_tree(g, cfg, params, x):
        hidden = g.op("Tanh", g.op("MatMul", x, params[0].w) + params[0].b)
        return g.op("MatMul", hidden, params[1]["w"]) + params[1]["b"]

    net = jcaffe.Net.from_string(make_text("BareTree"))
    assert onnx.export(net, *net.init(KEY), tmp_path / "m.onnx", outputs=["y"]).difference < 1e-5


def test_mismatched_tree_names_the_missing_leaf():
    net = jcaffe.Net.from_string(make_text("BareTree"))
    params, state = net.init(KEY)
    with pytest.raises(jcaffe.errors.Error, match="1/b"):
        net.apply({"a": params["a"][:1]}, state, BATCH)
