"""Caffe's seven learning-rate policies."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jcaffe.errors import SolverError, format_suggestions
from jcaffe.schema import SolverParameter

# The multiplier of `base_lr` at iteration `t`. `steps` is the number of `stepvalue`s reached.
POLICIES: dict[str, Callable[[SolverParameter, Any, Any], Any]] = {
    "fixed": lambda cfg, t, steps: 1.0,
    "step": lambda cfg, t, steps: cfg.gamma ** _to_float(t // cfg.stepsize),
    "exp": lambda cfg, t, steps: cfg.gamma ** _to_float(t),
    "inv": lambda cfg, t, steps: (1 + cfg.gamma * _to_float(t)) ** -cfg.power,
    "multistep": lambda cfg, t, steps: cfg.gamma ** _to_float(steps),
    "poly": lambda cfg, t, steps: (
        (_to_float(jnp.clip(cfg.max_iter - t, 0)) / cfg.max_iter) ** cfg.power
    ),
    "sigmoid": lambda cfg, t, steps: jax.nn.sigmoid(cfg.gamma * _to_float(t - cfg.stepsize)),
}


def _to_float(value: Any) -> jax.Array:
    return jnp.asarray(value, jnp.result_type(float))


def check_policy(cfg: SolverParameter) -> None:
    """Raise unless ``lr_policy`` is known and has the fields that it needs."""
    policy = cfg.lr_policy
    if policy not in POLICIES:
        message = f'lr_policy "{policy}" is unknown' if policy else "lr_policy is missing"
        hint = format_suggestions(policy, POLICIES) or f" Choose from {', '.join(POLICIES)}."
        raise SolverError(f"{message}.{hint}")
    if policy in ("step", "sigmoid") and cfg.stepsize <= 0:
        raise SolverError(f'lr_policy "{policy}" needs a stepsize above 0, not {cfg.stepsize}')
    if policy == "poly" and cfg.max_iter <= 0:
        raise SolverError(f'lr_policy "poly" needs a max_iter above 0, not {cfg.max_iter}')
    if policy not in ("fixed", "poly") and cfg.gamma < 0:
        raise SolverError(f'lr_policy "{policy}" needs a gamma of 0 or more, not {cfg.gamma:g}')


def compute_rate(cfg: SolverParameter, t: Any, steps: Any, base_lr: Any = None) -> jax.Array:
    """Return the learning rate at iteration ``t``. Only "multistep" reads ``steps``."""
    base_lr = cfg.base_lr if base_lr is None else base_lr
    return _to_float(base_lr * POLICIES[cfg.lr_policy](cfg, t, steps))


def compute_current_step(cfg: SolverParameter, t: Any, steps: Any) -> jax.Array:
    """Return Caffe's ``current_step`` at iteration ``t``, given its previous value ``steps``.

    It is state, and not a function of ``t``, because ``stepvalue`` may be edited before a resume.
    """
    if cfg.lr_policy == "step":
        return t // cfg.stepsize
    if cfg.lr_policy == "multistep" and cfg.stepvalue:
        next_boundary = jnp.take(jnp.array(cfg.stepvalue), steps, mode="clip")
        return steps + ((steps < len(cfg.stepvalue)) & (t >= next_boundary))
    return steps


def schedule(lr_policy: str | SolverParameter, **fields: Any) -> optax.Schedule:
    """Return a learning rate policy as an optax schedule.

    >>> float(schedule("step", base_lr=1.0, gamma=0.5, stepsize=10)(25))
    0.25

    Args:
        lr_policy: The name of a policy, or a solver's settings.
        **fields: With a name, the solver fields that the policy reads, such as ``base_lr``.

    Returns:
        A function from the iteration number to the scalar learning rate.

    Raises:
        SolverError: If the policy is unknown, or a field that it reads is invalid.
    """
    is_name = isinstance(lr_policy, str)
    cfg: Any = SolverParameter(lr_policy=lr_policy, **fields) if is_name else lr_policy  # type: ignore[arg-type]
    check_policy(cfg)
    # Caffe consumes at most one stepvalue per iteration, so duplicates apply consecutively.
    _, *boundaries = itertools.accumulate(cfg.stepvalue, lambda a, b: max(a + 1, b), initial=-1)
    return lambda t: compute_rate(cfg, t, jnp.sum(t >= jnp.array(boundaries, jnp.int32)))
