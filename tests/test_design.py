"""End-to-end examples of the public API, written as user code."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jcaffe
from jcaffe.fillers import fill
from jcaffe.layers.inner_product import InnerProductParameter
from jcaffe.testing import check_layer
from tests.conftest import ROOT
from tests.support.compare import assert_close


def test_custom_layer_definition_can_be_executed_twice():
    for _ in range(2):

        @jcaffe.config("my_maxout_param")
        class MyMaxoutParameter:
            num_output: int

        def split_groups(cfg, x):
            n, c, *rest = x.shape
            if cfg.num_output < 1 or c % cfg.num_output:
                raise ValueError(f"num_output {cfg.num_output} must divide {c} channels")
            return x.reshape(n, cfg.num_output, -1, *rest)

        @jcaffe.layer("MyMaxout", config=MyMaxoutParameter, pairwise=True)
        def maxout(cfg, params, x):
            return split_groups(cfg, x).max(axis=2)

        @maxout.def_backward
        def maxout_backward(cfg, params, x, y, dy):
            g = split_groups(cfg, x)
            argmax_mask = jax.nn.one_hot(g.argmax(axis=2), g.shape[2], axis=2, dtype=dy.dtype)
            return {}, (argmax_mask * dy[:, :, None]).reshape(x.shape)

    report = check_layer('type: "MyMaxout" my_maxout_param { num_output: 3 }', (2, 6, 4, 4))
    assert len(report.layers[0].comparisons) == 2
    assert jcaffe.registry.get("MyMaxout") is maxout
    assert maxout(MyMaxoutParameter(num_output=2), {}, np.arange(4)[None]).tolist() == [[1, 3]]
    with pytest.raises(jcaffe.Error, match=r"\(MyMaxout\): num_output 4 must divide 6 channels"):
        check_layer('type: "MyMaxout" my_maxout_param { num_output: 4 }', (2, 6, 4, 4))
    with pytest.raises(jcaffe.Error, match="num_output"):
        check_layer('type: "MyMaxout"', (2, 6, 4, 4))


def test_custom_layer_with_parameters_passes_gradient_check():
    @jcaffe.layer("InnerProduct", config=InnerProductParameter, params=("weight", "bias"))
    def inner_product(cfg, params, x):
        return x @ params["weight"].T + params["bias"]

    @inner_product.def_init
    def init(cfg, key, x):
        weight = fill(cfg.weight_filler, key, (cfg.num_output, x.shape[1]), x.dtype)
        return {"weight": weight, "bias": jnp.zeros(cfg.num_output, x.dtype)}

    @inner_product.def_backward
    def backward(cfg, params, x, y, dy):
        return {"weight": dy.T @ x, "bias": dy.sum(axis=0)}, dy @ params["weight"]

    report = check_layer('type: "InnerProduct" inner_product_param { num_output: 3 }', (2, 5))
    assert len(report.layers[0].comparisons) == 6


def test_loaded_weights_run_inference(tmp_path):
    net = jcaffe.Net.from_prototxt(ROOT / "configs/lenet/deploy.prototxt")
    net.save(tmp_path / "model.caffemodel", *net.init(jax.random.key(0)))
    images = np.random.default_rng(0).random((3, 1, 28, 28))

    params, state = net.load(tmp_path / "model.caffemodel")
    out, _ = net.apply(params, state, {"data": images}, outputs=["prob", "ip1"])

    scores = out["ip1"] @ params["ip2"]["weight"].T + params["ip2"]["bias"]
    assert_close(out["prob"], jax.nn.softmax(scores), 1e-5)


@pytest.fixture(scope="module")
def lenet():
    path = ROOT / "configs/lenet/train_test.prototxt"
    net = jcaffe.Net.from_prototxt(path, phase="train", root=ROOT)
    return net, next(net.batches())


def test_custom_training_loop_reduces_loss(lenet):
    net, batch = lenet
    params, state = net.init(jax.random.key(0))
    tx = optax.adamw(1e-3)
    optimizer_state = tx.init(params)

    @jax.jit
    def train_step(params, state, optimizer_state, batch, key):
        grad_fn = jax.value_and_grad(net.loss, has_aux=True)
        (loss, (_, state)), grads = grad_fn(params, state, batch, key=key)
        updates, optimizer_state = tx.update(grads, optimizer_state, params)
        return optax.apply_updates(params, updates), state, optimizer_state, loss

    losses = []
    for key in jax.random.split(jax.random.key(1), 10):
        params, state, optimizer_state, loss = train_step(
            params, state, optimizer_state, batch, key
        )
        losses.append(loss)
    assert losses[-1] < losses[0] / 2


def test_solver_steps_solves_and_snapshots(workdir, lenet):
    path = workdir / "configs/lenet/solver.prototxt"
    path.write_text(path.read_text().replace("max_iter: 750", "max_iter: 4"))

    solver = jcaffe.Solver.from_prototxt("configs/lenet/solver.prototxt")
    run = solver.init(jax.random.key(0))
    run, metrics = solver.step(run, lenet[1])
    assert run.iter == 1
    assert metrics["loss"] == pytest.approx(np.log(10), rel=0.2)
    run = solver.solve(run)

    assert run.iter == 4
    assert_close(solver.net.load("configs/lenet/lenet_iter_4.caffemodel")[0], run.params, 0)
    assert isinstance(solver.optimizer, optax.GradientTransformation)


def test_lenet_backward_matches_autodiff(lenet):
    (net, batch), key = lenet, jax.random.key(0)
    params, state = net.init(key)
    batch = {name: values[:4] for name, values in batch.items()}
    # Constant backgrounds cause ties in pooling, where Caffe's rule and autodiff may differ.
    batch["data"] = batch["data"] + np.random.default_rng(0).random(batch["data"].shape)

    autodiff_net = net.replace(backward="auto")
    actual, expected = (
        jax.grad(n.loss, has_aux=True)(params, state, batch, key=key)[0]
        for n in (net, autodiff_net)
    )
    assert_close(actual, expected, 1e-4)
