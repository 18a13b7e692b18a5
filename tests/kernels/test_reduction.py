"""The one-pass sums against NumPy in float64, and BatchNorm with them against the plain plan."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jcaffe.kernels import dispatch, reduction
from jcaffe.kernels.cpu import reduction as cpu
from tests.backends.test_pipelines import (
    build_case,
    format_batch_norm_block,
    format_convolution,
    format_layer,
    format_relu,
)
from tests.support.compare import assert_close


@pytest.fixture(autouse=True)
def select_cpu_kernels(monkeypatch):
    monkeypatch.setattr(cpu, "MIN_ELEMENTS", 1)
    with dispatch.force_platform("cpu"):
        yield


def create_normal(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_moments(x):
    assert cpu.supports_shape(x.shape)
    mean, variance = jax.jit(reduction.compute_moments)(x)
    pixels = x.reshape(-1, x.shape[-1]).astype(np.float64)
    root_mean_square = np.sqrt(np.square(pixels).mean(0))
    np.testing.assert_array_less(np.abs(mean - pixels.mean(0)), 1e-6 * root_mean_square)
    np.testing.assert_allclose(variance, pixels.var(0), rtol=2e-5, atol=1e-12)


@pytest.mark.parametrize("shape", [(3, 7, 7, 5), (2, 13, 17, 9), (1, 4, 3), (2, 3, 5, 8, 4)])
def test_moments_match_numpy(shape):
    assert_moments(create_normal(shape))


def test_moments_keep_their_accuracy_with_an_offset_or_an_outlier():
    x = create_normal((2, 24, 30, 70))
    x[..., 0] += 1e4
    x[..., 1] = 3.3
    # One outlier in each channel, at consecutive pixels, so that some are in the sample.
    x.reshape(-1, 70)[np.arange(68), np.arange(2, 70)] = 1e6
    assert_moments(x)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_affects_only_its_channel(value):
    x = create_normal((2, 24, 30, 70))
    x[1, 2, 3, 4] = value
    for moment in jax.jit(reduction.compute_moments)(x):
        assert np.flatnonzero(~np.isfinite(moment)).tolist() == [4]


def test_prime_pixel_count_uses_plain_sums():
    a, b = create_normal((2, 17, 1, 3)), create_normal((2, 17, 1, 3), 1)
    assert not cpu.supports_shape(a.shape)
    assert_close(jax.jit(reduction.sum_pair)(a, b), (a.sum((0, 1, 2)), b.sum((0, 1, 2))))


def test_moments_support_vmap_and_second_derivatives():
    def differentiate_twice(compute_moments):
        gradient = jax.grad(lambda x: jnp.sin(jnp.stack(compute_moments(x))).sum())
        return jax.jit(jax.vmap(jax.grad(lambda x: jnp.square(gradient(x)).sum())))

    xs = 10 * create_normal((2, 3, 4, 6, 5))
    assert_close(
        differentiate_twice(reduction.compute_moments)(xs),
        differentiate_twice(lambda x: (x.mean((0, 1, 2)), x.var((0, 1, 2))))(xs),
    )


def test_moments_accept_an_explicitly_sharded_batch():
    mesh = jax.sharding.AbstractMesh((2,), ("items",), (jax.sharding.AxisType.Explicit,))
    x = jax.ShapeDtypeStruct(
        (4, 6, 20, 3), "float32", sharding=jax.NamedSharding(mesh, jax.P("items"))
    )
    with jax.sharding.use_abstract_mesh(mesh):
        moments = jax.eval_shape(reduction.compute_moments, x)
    assert [moment.shape for moment in moments] == [(3,), (3,)]


def test_batch_norm_matches_the_plain_plan():
    body = (
        format_batch_norm_block("x")
        + format_convolution("x", "a", 6, 1, "bias_term: false")
        + format_layer("BatchNorm", "a", "b")
        + format_layer("BatchNorm", "a", "c", "batch_norm_param { use_global_stats: true }")
        + format_relu("c")
        + format_layer("BatchNorm", "a", "d")
        + format_relu("d", -0.5)
        + format_layer("Eltwise", "b c d", "y")
    )
    net, params, state, x = build_case(body)
    dy = create_normal(net.shapes["y"])

    def lower_vjp(net):
        def run_vjp(params, x):
            out, pullback, new_state = jax.vjp(
                lambda p, x: net.apply(p, state, {"x": x}), params, x, has_aux=True
            )
            return out, new_state, pullback({"y": dy})

        return jax.jit(run_vjp).lower(params, x)

    tuned, plain = lower_vjp(net), lower_vjp(net.replace(optimise=False))
    assert [":2 = stablehlo.reduce" in each.as_text() for each in (tuned, plain)] == [True, False]
    assert_close(tuned.compile()(params, x), plain.compile()(params, x))
