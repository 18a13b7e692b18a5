"""Interoperability with Flax, Orbax and `jax.export`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jcaffe
from jcaffe.compose import layers as L
from jcaffe.testing import check_layer
from tests.support.compare import assert_close

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(8, 2, 6, 5)).astype(np.float32)
LABELS = np.arange(8) % 3


def build_backbone(phase="test"):
    h = L.Convolution(
        L.Input(shape=X.shape, name="data"),
        num_output=4,
        kernel_size=3,
        name="conv/3x3",
        weight_filler={"type": "msra"},
        bias_filler={"value": 1},
        param=[{}, {"lr_mult": 0}],
    )
    h = L.ReLU(L.Scale(L.BatchNorm(h, name="bn"), bias_term=True, name="scale"))
    h = L.Dropout(L.Pooling(h, kernel_size=2, stride=2), dropout_ratio=0.1)
    h = L.InnerProduct(h, num_output=6, weight_filler={"type": "xavier"}, name="fc")
    return jcaffe.Net.from_layers(h, phase=phase)


def test_backbone_trains_with_flax_head_and_saves(tmp_path):
    net, rngs = build_backbone(), nnx.Rngs(0)
    body = jcaffe.nnx.Module(net, rngs=rngs)
    model = nnx.Sequential(body, nnx.Linear(6, 3, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adamw(0.03, weight_decay=0.1), wrt=nnx.Param)
    assert len(jax.tree.leaves(nnx.state(body, nnx.BatchStat))) == 3

    @nnx.jit
    def train_step(model, optimizer):
        loss, grads = nnx.value_and_grad(
            lambda m: optax.softmax_cross_entropy_with_integer_labels(m(X), LABELS).mean()
        )(model)
        optimizer.update(model, grads)
        return loss

    model.train()
    assert (body(X) != body(X)).any()  # Each call samples a new Dropout mask.
    losses = [train_step(model, optimizer) for _ in range(30)]
    assert losses[-1] < 0.3 * losses[0]
    model.eval()
    assert (model(X).argmax(axis=1) == LABELS).all()

    body.save(tmp_path / "w.caffemodel")
    params, state = net.load(tmp_path / "w.caffemodel")
    assert (params["conv/3x3"]["bias"] == 1).all()  # Frozen, so weight decay is not applied.
    assert_close(net.apply(params, state, {"data": X})[0]["fc"], body(data=X))
    assert_close(jax.jit(lambda x: body(x))(X), body({"data": X}))


def test_module_without_rngs_requires_key_argument():
    net = build_backbone()
    params, state = net.init(KEY)
    body = jcaffe.nnx.Module(net, params, state)
    training = nnx.view(body, deterministic=False)
    with pytest.raises(jcaffe.Error, match="pass key="):
        training(X)
    expected = net.replace(train=True).apply(params, state, {"data": X}, key=KEY)[0]["fc"]
    assert_close(training({"data": X}, key=KEY), expected)
    assert body.deterministic


def test_flax_module_registers_as_layer(tmp_path):
    @jcaffe.config("dense_param")
    class DenseParameter:
        width: int

    @jcaffe.nnx.layer("Dense", config=DenseParameter)
    def dense(cfg, x, rngs):
        return nnx.Sequential(
            nnx.Linear(x.shape[-1], cfg.width, rngs=rngs),
            nnx.BatchNorm(cfg.width, momentum=0.5, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )

    x = X.reshape(8, -1)
    top = L.Dense(L.Input(shape=x.shape, name="x"), width=3, name="d")
    net = jcaffe.Net.from_layers(top, phase="train")
    params, state = net.init(KEY)
    out, state = net.apply(params, state, {"x": x}, key=KEY)
    linear = x @ params["d"]["params/layers/0/kernel"]
    assert_close(state["d"]["state/layers/1/mean"], linear.mean(axis=0) / 2)
    assert 0 < (out["d"] == 0).mean() < 1
    with pytest.raises(jcaffe.Error, match="pass key="):
        net.apply(params, state, {"x": x})

    net.save(tmp_path / "w", params, state)
    inference_net = net.replace(phase="test")
    y = inference_net.apply(*inference_net.load(tmp_path / "w"), {"x": x})[0]["d"]
    variance = (1 + linear.var(axis=0)) / 2
    assert_close(y, (linear - linear.mean(axis=0) / 2) / jnp.sqrt(variance + 1e-5))
    check_layer('type: "Dense" dense_param { width: 3 }', (4, 5), train=False)


def test_weights_round_trip_through_orbax(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    net = build_backbone()
    weights = net.init(KEY)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "weights", weights)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "weights", net.init(jax.random.key(1)))
    assert_close(restored, weights, 0)


@pytest.mark.parametrize("phase", ["test", "train"])
def test_export_supports_symbolic_batch_size(phase):
    net = build_backbone(phase)
    params, state = net.init(KEY)

    @jax.jit
    def forward(x):
        return net.apply(params, state, {"data": x}, key=KEY)[0]["fc"]

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2, 6, 5"), jnp.float32)
    exported = jax.export.deserialize(jax.export.export(forward)(spec).serialize())
    for size in (3, 8):
        assert_close(exported.call(X[:size]), forward(X[:size]))
