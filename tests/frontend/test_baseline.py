"""A deep net's first passes use the baseline program, and later ones the tuned program."""

import jax
import numpy as np
import pytest

import jcaffe
from jcaffe.compose import layers as L
from jcaffe.frontend import Runner
from jcaffe.runtime import baseline
from tests.support.compare import assert_close

SHAPE = (1, 4, 6, 5)


def build_net(depth, head=lambda x: x, group=2):
    x = L.Input(shape=SHAPE, name="x")
    for _ in range(depth):
        x = L.Convolution(x, num_output=4, kernel_size=3, pad=1, group=group)
    return jcaffe.Net.from_layers(head(x))


@pytest.fixture(params=[2, 4], ids=["grouped", "depthwise"])
def case(request, monkeypatch):
    monkeypatch.setattr(baseline, "MIN_CONVOLUTION_COUNT", 2)
    net, rng = build_net(2, group=request.param), np.random.default_rng(0)
    types, state = jax.eval_shape(net.init, jax.random.key(0))
    params = jax.tree.map(lambda x: rng.standard_normal(x.shape, np.float32), types)
    return Runner(net), (params, state), rng.standard_normal(SHAPE, np.float32)


def test_the_tuned_program_is_compiled_at_the_third_call(case):
    run, weights, x = case
    results, program_counts = [], []
    for _ in range(3):
        results.append(run(*weights, {"x": x})[0])
        program_counts.append(len(run.programs))
    assert program_counts == [0, 0, 1]
    assert_close(results[0], results[1], 0)
    assert_close(results[0], results[2], 1e-5)


def test_the_baseline_keeps_zero_windows_exact_and_nan_in_its_group(case):
    run, (params, state), x = case
    first, last = params.values()
    first["bias"][:], x[:, :2], x[:, 2:] = 0, 0, np.nan
    (y,) = run(params, state, {"x": x})[0].values()
    assert not run.programs and np.isnan(y[:, 2:]).all()
    assert (y[0, :2] == last["bias"][:2, None, None]).all()


@pytest.mark.parametrize(
    "depth, head, batch_size, expected",
    [
        (10, lambda x: x, 1, True),
        (9, lambda x: x, 1, False),
        (10, lambda x: x, 2**20, False),
        (10, lambda x: L.ArgMax(x, axis=3), 1, False),
    ],
)
def test_only_small_passes_of_deep_nets_without_ties_use_it(depth, head, batch_size, expected):
    shapes = {"x": (batch_size, *SHAPE[1:])}
    assert baseline.should_use_baseline(build_net(depth, head).plan, shapes) == expected
