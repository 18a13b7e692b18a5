"""The hand-written backward is the derivative under every transformation."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from tests.conftest import ROOT
from tests.support.compare import assert_close

NET = """
layer { name: "x" type: "Input" top: "x" input_param { shape { dim: 4 dim: 3 } } }
layer { name: "a" type: "InnerProduct" bottom: "x" top: "h"
        inner_product_param { num_output: 5 weight_filler { type: "gaussian" } } }
layer { name: "curve" type: "Curve" bottom: "h" top: "h" }
layer { name: "b" type: "InnerProduct" bottom: "h" top: "y"
        inner_product_param { num_output: 2 weight_filler { type: "gaussian" } } }
"""
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


def build_curve_net(gradient_fn=lambda x, dy: jnp.cos(x) * dy):
    curve = jcaffe.layer("Curve")(lambda cfg, params, x: jnp.sin(x))
    curve.def_backward(lambda cfg, params, x, y, dy: ({}, gradient_fn(x, dy)))
    return jcaffe.Net.from_string(NET)


def build_curve_net_with_residuals():
    curve = jcaffe.layer("Curve", residuals=True)(lambda cfg, params, x: (jnp.sin(x), jnp.cos(x)))
    curve.def_backward(lambda cfg, params, x, y, dy, *, residuals: ({}, residuals * dy))
    return jcaffe.Net.from_string(NET)


def make_scalar_loss(net):
    return lambda params, x: (net.apply(params, {}, {"x": x})[0]["y"] ** 2).sum()


def wrap_in_scan(f):
    return lambda p, x: jax.lax.scan(lambda t, k: (t + f(p, k * x), None), 0.0, jnp.arange(3.0))[0]


def vmap_over_inputs(f):
    return lambda p, x: jax.vmap(f, (None, 0))(p, jnp.stack([x, 2 * x]))


def vmap_over_params(f):
    return lambda p, x: jax.vmap(f, (0, None))(jax.tree.map(lambda w: jnp.stack([w, -w]), p), x)


TRANSFORMS = {
    "grad": lambda f: jax.grad(f, (0, 1)),
    "jvp": lambda f: lambda p, x: jax.jvp(f, (p, x), (p, x)),
    "jacfwd": jax.jacfwd,
    "hessian": lambda f: jax.hessian(f, 1),
    "grad of grad": lambda f: jax.grad(lambda p, x: (jax.grad(f, 1)(p, x) ** 2).sum()),
    "grad of jvp": lambda f: jax.grad(lambda p, x: jax.jvp(f, (p, x), (p, x))[1]),
    "linearize": lambda f: lambda p, x: jax.linearize(f, p, x)[1](p, x),
    "remat": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(wrap_in_scan(f)),
    "vmap of grad": lambda f: vmap_over_inputs(jax.grad(f)),
    "grad of vmap": lambda f: jax.grad(lambda p, x: vmap_over_inputs(f)(p, x).sum()),
    "vmap over weights": lambda f: jax.grad(lambda p, x: vmap_over_params(f)(p, x).sum()),
}


@pytest.mark.parametrize("build_net", [build_curve_net, build_curve_net_with_residuals])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transformed_backward_matches_autodiff(build_net, transform):
    net = build_net()
    params, _ = net.init(jax.random.key(0))
    actual, expected = (
        jax.jit(TRANSFORMS[transform](make_scalar_loss(n)))(params, X)
        for n in (net, net.replace(backward="auto"))
    )
    assert_close(actual, expected)


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_forward_and_reverse_mode_use_custom_backward(derivative):
    net = build_curve_net(lambda x, dy: 3 * jnp.cos(x) * dy)
    params, _ = net.init(jax.random.key(0))
    actual, autodiff_gradient = (
        derivative(make_scalar_loss(n), 1)(params, X) for n in (net, net.replace(backward="auto"))
    )
    assert_close(actual, 3 * autodiff_gradient)


def test_nonlinear_backward_runs_unchanged():
    net = build_curve_net(lambda x, dy: jnp.clip(dy, -0.01, 0.01) + 7)
    params, _ = net.init(jax.random.key(0))
    np.testing.assert_allclose(
        jax.grad(make_scalar_loss(net))(params, X)["a"]["bias"], 28, atol=0.041
    )


@pytest.mark.parametrize(
    ("backward_fn", "message"),
    [
        (lambda dy: dy, r"must return \(dparams, dx\)"),
        (lambda dy: ({}, dy[0]), r"Curve returned shape \(5,\) for bottom 0, not \(4, 5\)"),
    ],
)
def test_malformed_backward_result_raises(backward_fn, message):
    curve = jcaffe.layer("Curve")(lambda cfg, params, x: x)
    curve.def_backward(lambda cfg, params, x, y, dy: backward_fn(dy))
    net = jcaffe.Net.from_string(NET)
    with pytest.raises(ValueError, match=message):
        jax.grad(make_scalar_loss(net))(net.init(jax.random.key(0))[0], X)


SHARDING_SCRIPT = """
import jax
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from tests.test_autodiff import X, assert_close, build_curve_net, make_scalar_loss

net = build_curve_net()
params, f = net.init(jax.random.key(0))[0], make_scalar_loss(net)
expected = jax.jit(jax.grad(make_scalar_loss(net.replace(backward="auto")), (0, 1)))(params, X)
for axis_type in (AxisType.Auto, AxisType.Explicit):
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(axis_type,))
    with jax.set_mesh(mesh):
        p = jax.device_put(params, NamedSharding(mesh, P()))
        x = jax.device_put(X, NamedSharding(mesh, P("batch")))
        assert_close(jax.jit(jax.grad(f, (0, 1)))(p, x), expected)
        total = jax.shard_map(
            lambda p, x: jax.lax.psum(f(p, x), "batch"), in_specs=(P(), P("batch")), out_specs=P()
        )
        assert_close(jax.jit(jax.grad(total, (0, 1)))(p, x), expected)
"""


def test_gradients_match_under_sharded_jit_and_shard_map():
    process = subprocess.run(
        [sys.executable, "-c", SHARDING_SCRIPT], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
