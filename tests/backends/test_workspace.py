"""Persistent workspace buffers hold the temporaries and do not change the results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jcaffe
from jcaffe.backends import get_backend
from jcaffe.backends.cpu import workspace
from jcaffe.backends.cpu.buffer_estimation import estimate_buffer_sizes
from jcaffe.compose import layers as L

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU has a workspace")


@pytest.fixture
def workspace_case(monkeypatch):
    monkeypatch.setattr(workspace, "MIN_BUFFER_ELEMENTS", 1000)
    monkeypatch.setattr(workspace, "MIN_WORKSPACE_ELEMENTS", 1000)
    x = L.Input(shape=(4, 16, 24, 20), name="data")
    for _ in range(3):
        x = L.ReLU(L.Convolution(x, num_output=32, kernel_size=1, weight_filler={"type": "xavier"}))
    net = jcaffe.Net.from_layers(L.Reduction(x, loss_weight=1), phase="train")
    params, state = net.init(jax.random.key(0))

    def compute_gradients(params, batch):
        return jax.grad(net.loss, has_aux=True)(params, state, batch)[0]

    return workspace.Workspace(get_backend().apply_passes(net.plan)), compute_gradients, params


def make_batch(seed, size=4):
    return {"data": np.random.default_rng(seed).standard_normal((size, 16, 24, 20), np.float32)}


def assert_trees_close(actual, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5 * abs(b).max()), actual, expected
    )


def test_results_stay_valid_after_later_calls(workspace_case):
    instance, compute_gradients, params = workspace_case
    call, batches = (
        instance.jit(compute_gradients),
        [make_batch(0), make_batch(1), make_batch(2, size=3), make_batch(3)],
    )
    results = [call(params, inputs) for inputs in batches]
    assert len(instance._free_buffers) == 1
    for actual, inputs in zip(results, batches, strict=True):
        assert_trees_close(actual, compute_gradients(params, inputs))


def test_buffers_are_reused_and_hold_the_temporaries(workspace_case):
    instance, compute_gradients, params = workspace_case
    call, addresses = instance.jit(compute_gradients), []
    for seed in range(2):
        call(params, make_batch(seed))
        (buffers,) = instance._free_buffers.values()
        addresses.append(sorted(buffer.unsafe_buffer_pointer() for buffer in buffers))
    assert addresses[0] == addresses[1]

    def measure_temporary_bytes(function, *args):
        return (
            function.lower(*args, params, make_batch(0))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    call_with_workspace = workspace.jit_with_buffers(compute_gradients, ())
    direct_bytes = measure_temporary_bytes(jax.jit(compute_gradients))
    assert measure_temporary_bytes(call_with_workspace, buffers) < direct_bytes / 2
    assert sum(buffer.nbytes for buffer in buffers) < 1.5 * direct_bytes


@pytest.mark.parametrize("donate_argnums", [(), (0,)])
def test_the_function_is_traced_and_compiled_once(workspace_case, donate_argnums, caplog):
    instance, _, params = workspace_case
    traces = []

    def scale_weights(params, batch):
        traces.append(batch)
        return jax.tree.map(lambda x: x * jnp.sort(batch["data"]).max(), params)

    call, expected = instance.jit(scale_weights, donate_argnums), jax.tree.map(np.array, params)
    with jax.log_compiles():
        for seed in range(3):
            params = call(params, make_batch(seed))
            expected = jax.tree.map(make_batch(seed)["data"].max().__mul__, expected)
    assert len(traces) == 1
    assert caplog.text.count("Finished XLA compilation of jit(call_with_workspace)") == 1
    assert_trees_close(params, expected)


def multiply_chain(x, w):
    for _ in range(5):
        x = x @ w
    return x.sum()


def add_parallel_products(x, w):
    return (x @ w + x @ (w + 1) + x @ (w + 2) + x @ w).sum()


def multiply_in_loop(x, w):
    return jax.lax.map(lambda rows: (rows @ w).sum(), x.reshape(4, 25, 10))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (multiply_chain, [4000, 4000]),
        (add_parallel_products, [4000, 4000, 4000]),
        (multiply_in_loop, [1000]),
        (lambda x, w: (jnp.tanh(x) + 1).sum(), []),
        (lambda x, w: (x @ w, x.sum())[1], []),
        (lambda x, w: x @ w, []),
    ],
)
def test_buffer_estimate_counts_arrays_that_are_live_together(function, expected):
    jaxpr = jax.make_jaxpr(jax.jit(function))(np.ones((100, 10), "f"), np.ones((10, 10), "f")).jaxpr
    assert estimate_buffer_sizes(jaxpr, 1000, reuses_outputs=False) == expected


def test_buffer_estimate_stores_temporaries_in_the_outputs():
    jaxpr = jax.make_jaxpr(lambda x: x @ x @ x @ x)(np.ones((20, 20), "f")).jaxpr
    assert estimate_buffer_sizes(jaxpr, 1000, reuses_outputs=False) == [1600, 1600]
    assert estimate_buffer_sizes(jaxpr, 1000, reuses_outputs=True) == [1600]


def test_enclosing_jit_leaks_no_tracer(workspace_case):
    instance, compute_gradients, params = workspace_case
    assert_trees_close(
        jax.jit(instance.jit(compute_gradients))(params, make_batch(0)),
        compute_gradients(params, make_batch(0)),
    )
    assert not instance._free_buffers
