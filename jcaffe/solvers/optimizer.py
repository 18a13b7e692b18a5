"""A solver's update as one optax transformation: clipping, weight decay and the update rule."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jcaffe.errors import SolverError, format_suggestions
from jcaffe.net import Net
from jcaffe.schema import SolverParameter
from jcaffe.solvers import rules, schedules

# An optimiser, or a function such as `optax.adam` that makes one from a schedule.
CustomOptimizer: TypeAlias = (
    optax.GradientTransformation | Callable[[optax.Schedule], optax.GradientTransformation]
)

# Each `type`, with the settings that it reads.
RULES: dict[str, tuple[Callable[..., rules.Rule], tuple[str, ...]]] = {
    "SGD": (rules.sgd, ("momentum",)),
    "Nesterov": (rules.nesterov, ("momentum",)),
    "AdaGrad": (rules.adagrad, ("delta",)),
    "RMSProp": (rules.rmsprop, ("rms_decay", "delta")),
    "AdaDelta": (rules.adadelta, ("momentum", "delta")),
    "Adam": (rules.adam, ("momentum", "momentum2", "delta")),
}
REGULARIZER_GRADIENTS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "L2": lambda w: w,
    "L1": jnp.sign,
}


class OptimizerState(NamedTuple):
    """``current_step`` counts learning rate decays. ``rule`` is the update rule's state."""

    count: jax.Array  # type: ignore[assignment]
    current_step: jax.Array
    rule: Any


def make_caffe_rule(cfg: SolverParameter, lr_mult: Any = None) -> rules.Rule:
    """Return the update rule for ``cfg.type``. Each update must be passed ``rate=``."""
    if cfg.type not in RULES:
        hint = format_suggestions(cfg.type, RULES) or f" Choose from {', '.join(RULES)}."
        raise SolverError(f'type "{cfg.type}" is unknown.{hint}')
    make_rule, fields = RULES[cfg.type]
    if cfg.momentum and "momentum" not in fields:
        raise SolverError(f"{cfg.type} takes no momentum, but it is {cfg.momentum:g}")
    # These are moving average coefficients. At 1, Adam's bias correction would also divide by 0.
    for name in fields if cfg.type in ("RMSProp", "Adam") else ():
        if name != "delta" and not 0 <= getattr(cfg, name) < 1:
            raise SolverError(f"{name} must be at least 0 and below 1, not {getattr(cfg, name):g}")
    # Caffe stores its settings in float32, whose rounding is significant in 1 - 0.999.
    values = {name: float(np.float32(getattr(cfg, name))) for name in fields}
    return make_rule(cfg.base_lr, **values, lr_mult=lr_mult)


def compute_next_rate(
    cfg: SolverParameter, state: OptimizerState, base_lr: Any = None
) -> jax.Array:
    """Return the learning rate of the next update under ``cfg.lr_policy``."""
    steps = schedules.compute_current_step(cfg, state.count, state.current_step)
    return schedules.compute_rate(cfg, state.count, steps, base_lr)


def build_optimizer(
    cfg: SolverParameter, net: Net, custom: CustomOptimizer | None = None
) -> rules.Rule:
    """Return the transformation of the mean gradient over ``iter_size`` passes.

    ``custom`` replaces the update rule and the learning rate. ``lr_mult`` scales its updates.
    """
    if cfg.regularization_type not in REGULARIZER_GRADIENTS:
        raise SolverError(
            f'regularization_type must be "L2" or "L1", not "{cfg.regularization_type}"'
        )
    lr_mult, decay_mult = net.lr_mult, net.decay_mult
    if custom is None:
        schedules.check_policy(cfg)
        rule = make_caffe_rule(cfg, lr_mult)
    else:
        transformation = custom(schedules.schedule(cfg)) if callable(custom) else custom
        rule = optax.with_extra_args_support(transformation)

    def init(params: Any) -> OptimizerState:
        return OptimizerState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), rule.init(params))

    def add_weight_decay(g: jax.Array, w: jax.Array, mult: float) -> jax.Array:
        decay = cfg.weight_decay * mult
        return g + decay * REGULARIZER_GRADIENTS[cfg.regularization_type](w) if decay else g

    def update(
        grads: Any, state: OptimizerState, params: Any = None, *, rate: Any = None, **extra: Any
    ) -> tuple[Any, OptimizerState]:
        if cfg.clip_gradients >= 0:
            # Caffe clips the sum over the passes, before it adds the decay.
            norm, max_norm = optax.tree.norm(grads), cfg.clip_gradients / cfg.iter_size
            scale = jnp.where(norm > max_norm, max_norm / norm, 1)
            grads = jax.tree.map(lambda g: g * scale, grads)
        if cfg.weight_decay:
            if params is None:
                raise SolverError("weight_decay requires params: call update(grads, state, params)")
            grads = jax.tree.map(add_weight_decay, grads, params, decay_mult)
        if custom is None:
            extra = {"rate": compute_next_rate(cfg, state) if rate is None else rate}
        elif rate is not None:
            raise SolverError("rate cannot be set, because optimizer= defines the learning rate")
        updates, rule_state = rule.update(grads, state.rule, params, **extra)

        def apply_lr_mult(u: jax.Array, mult: float) -> jax.Array:
            return jnp.zeros_like(u) if mult == 0 else u if custom is None else u * mult

        steps = schedules.compute_current_step(cfg, state.count, state.current_step)
        return jax.tree.map(apply_lr_mult, updates, lr_mult), OptimizerState(
            state.count + 1, steps, rule_state
        )

    return rules.Rule(init, update)  # type: ignore[arg-type]
