"""The rules and the rate policies alone, against plain NumPy."""

import math

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jcaffe import solvers
from jcaffe.errors import SolverError
from jcaffe.schema import SolverParameter
from jcaffe.solvers import schedules
from tests.support.compare import assert_close

M, DECAY, DELTA = 0.8, 0.95, 1e-3


def compute_reference_update(name, t, r, g, h, v):
    if name in ("sgd", "nesterov"):
        new = M * h + r * g
        return (new if name == "sgd" else (1 + M) * new - M * h), new, v
    if name in ("adagrad", "rmsprop"):
        h = h + g**2 if name == "adagrad" else DECAY * h + (1 - DECAY) * g**2
        return r * g / (np.sqrt(h) + DELTA), h, v
    if name == "adadelta":
        h = M * h + (1 - M) * g**2
        d = g * np.sqrt((v + DELTA) / (h + DELTA))
        return r * d, h, M * v + (1 - M) * d**2
    h, v = M * h + (1 - M) * g, DECAY * v + (1 - DECAY) * g**2
    return r * math.sqrt(1 - DECAY ** (t + 1)) / (1 - M ** (t + 1)) * h / (np.sqrt(v) + DELTA), h, v


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sgd", (M,)),
        ("nesterov", (M,)),
        ("adagrad", (DELTA,)),
        ("rmsprop", (DECAY, DELTA)),
        ("adadelta", (M, DELTA)),
        ("adam", (M, DECAY, DELTA)),
    ],
)
def test_rule_in_an_optax_chain_under_scan(name, settings):
    grads = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
    rate = solvers.schedule("exp", base_lr=0.1, gamma=0.5)
    rule = getattr(solvers, name)(rate, *settings, lr_mult=({"w": 3.0},))
    chain = optax.chain(optax.scale(2), rule)

    def apply_step(state, g):
        updates, state = chain.update(({"w": g},), state)
        return state, updates[0]["w"]

    actual = jax.jit(lambda gs: jax.lax.scan(apply_step, chain.init(({"w": gs[0]},)), gs)[1])(grads)
    expected, h, v = [], 0, 0
    for t, g in enumerate(grads.astype(float)):
        u, h, v = compute_reference_update(name, t, 3 * 0.1 * 0.5**t, 2 * g, h, v)
        expected.append(-u)
    assert_close(actual, np.array(expected), 1e-5)


@pytest.mark.parametrize(
    ("policy", "factor"),
    [
        ("fixed", lambda t: 1),
        ("step", lambda t: 0.9 ** (t // 4)),
        ("exp", lambda t: 0.9**t),
        ("inv", lambda t: (1 + 0.9 * t) ** -0.5),
        ("multistep", lambda t: 0.9 ** ((t >= 3) + (t >= 7))),
        ("poly", lambda t: max(1 - t / 10, 0) ** 0.5),
        ("sigmoid", lambda t: 1 / (1 + math.exp(-0.9 * (t - 4)))),
    ],
)
def test_policy_matches_formula(policy, factor):
    rate = solvers.schedule(
        policy, base_lr=0.2, gamma=0.9, power=0.5, stepsize=4, stepvalue=(3, 7), max_iter=10
    )
    actual = jax.jit(jax.vmap(rate))(np.arange(12))
    np.testing.assert_allclose(actual, [0.2 * factor(t) for t in range(12)], rtol=1e-5)


@given(st.lists(st.integers(-2, 6), min_size=3, max_size=3))
def test_multistep_consumes_one_stepvalue_per_iteration(values):
    cfg = SolverParameter(lr_policy="multistep", base_lr=1, gamma=0.5, stepvalue=tuple(values))
    passed, steps = 0, np.int32(0)
    for t in range(9):
        passed += passed < 3 and t >= values[passed]
        steps = schedules.compute_current_step(cfg, t, steps)
        assert steps == passed
        assert solvers.schedule(cfg)(t) == pytest.approx(0.5**passed)


def test_schedule_validates_fields():
    with pytest.raises(SolverError, match="stepsize above 0"):
        solvers.schedule("step", gamma=0.1)
