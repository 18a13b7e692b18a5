"""Caffe's six update rules, each an optax `GradientTransformation`.

They differ from the optax optimisers of the same names in where the learning rate and ``delta``
are applied. In the formulas, ``g`` is the gradient, ``r`` is the learning rate times the blob's
``lr_mult``, and the weights change by ``-u``.

>>> rule = sgd(0.5, momentum=0.9)
>>> updates, state = rule.update(jnp.ones(2), rule.init(jnp.zeros(2)))
>>> updates.tolist()
[-0.5, -0.5]
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from optax import GradientTransformationExtraArgs as Rule
from optax import ScalarOrSchedule as Rate


class RuleState(NamedTuple):
    """The update count, and one or two pytrees with the parameters' shapes: ``h`` and ``v``."""

    count: Array  # type: ignore[assignment]
    history: tuple[Any, ...]


def sgd(learning_rate: Rate, momentum: float = 0.0, *, lr_mult: Any = None) -> Rule:
    """SGD with momentum: ``u = h = momentum * h + r * g``.

    The learning rate is accumulated in ``h``, so a change in it takes effect gradually.

    Args:
        learning_rate: A scalar or an optax schedule.
        momentum: The decay factor of ``h``.
        lr_mult: A pytree with a learning rate multiplier for each parameter, or None for all 1.

    Returns:
        An optax transformation. Its ``update`` accepts ``rate=`` to override ``learning_rate``.
    """

    def compute_update(t: Array, r: Array, g: Array, h: Array) -> tuple[Array, ...]:
        h = momentum * h + r * g
        return h, h

    return _make_rule(compute_update, 1, learning_rate, lr_mult)


def nesterov(learning_rate: Rate, momentum: float = 0.0, *, lr_mult: Any = None) -> Rule:
    """Nesterov momentum: ``u = (1 + momentum) * h_new - momentum * h_old``.

    Args:
        learning_rate: A scalar or an optax schedule.
        momentum: The decay factor of ``h``, which is updated as in `sgd`.
        lr_mult: A pytree with a learning rate multiplier for each parameter, or None for all 1.

    Returns:
        An optax transformation. Its ``update`` accepts ``rate=`` to override ``learning_rate``.
    """

    def compute_update(t: Array, r: Array, g: Array, h: Array) -> tuple[Array, ...]:
        new = momentum * h + r * g
        return momentum * new + r * g, new  # The same `u`, without a subtraction.

    return _make_rule(compute_update, 1, learning_rate, lr_mult)


def adagrad(learning_rate: Rate, delta: float = 1e-8, *, lr_mult: Any = None) -> Rule:
    """AdaGrad: ``h += g**2`` and ``u = r * g / (sqrt(h) + delta)``.

    Args:
        learning_rate: A scalar or an optax schedule.
        delta: The constant that prevents division by zero.
        lr_mult: A pytree with a learning rate multiplier for each parameter, or None for all 1.

    Returns:
        An optax transformation. Its ``update`` accepts ``rate=`` to override ``learning_rate``.
    """

    def compute_update(t: Array, r: Array, g: Array, h: Array) -> tuple[Array, ...]:
        h = h + g * g
        return r * g / (jnp.sqrt(h) + delta), h

    return _make_rule(compute_update, 1, learning_rate, lr_mult)


def rmsprop(
    learning_rate: Rate, rms_decay: float = 0.99, delta: float = 1e-8, *, lr_mult: Any = None
) -> Rule:
    """RMSProp: ``u = r * g / (sqrt(h) + delta)``, where ``h`` is a moving average of ``g**2``.

    Args:
        learning_rate: A scalar or an optax schedule.
        rms_decay: The decay factor of ``h``.
        delta: The constant that prevents division by zero.
        lr_mult: A pytree with a learning rate multiplier for each parameter, or None for all 1.

    Returns:
        An optax transformation. Its ``update`` accepts ``rate=`` to override ``learning_rate``.
    """

    def compute_update(t: Array, r: Array, g: Array, h: Array) -> tuple[Array, ...]:
        h = _update_moving_average(h, g * g, rms_decay)
        return r * g / (jnp.sqrt(h) + delta), h

    return _make_rule(compute_update, 1, learning_rate, lr_mult)


def adadelta(
    learning_rate: Rate, momentum: float = 0.0, delta: float = 1e-8, *, lr_mult: Any = None
) -> Rule:
    """AdaDelta: ``u = r * d``, where ``d = g * sqrt((v + delta) / (h + delta))``.

    ``h`` is a moving average of ``g**2``, and ``v`` is a moving average of the previous ``d**2``.

    Args:
        learning_rate: A scalar or an optax schedule.
        momentum: The decay factor of ``h`` and ``v``.
        delta: The constant added to both moving averages.
        lr_mult: A pytree with a learning rate multiplier for each parameter, or None for all 1.

    Returns:
        An optax transformation. Its ``update`` accepts ``rate=`` to override ``learning_rate``.
    """

    def compute_update(t: Array, r: Array, g: Array, h: Array, v: Array) -> tuple[Array, ...]:
        h = _update_moving_average(h, g * g, momentum)
        d = g * jnp.sqrt((v + delta) / (h + delta))
        return r * d, h, _update_moving_average(v, d * d, momentum)

    return _make_rule(compute_update, 2, learning_rate, lr_mult)


def adam(
    learning_rate: Rate,
    momentum: float = 0.0,
    momentum2: float = 0.999,
    delta: float = 1e-8,
    *,
    lr_mult: Any = None,
) -> Rule:
    """Adam: ``u = r * c * h / (sqrt(v) + delta)``, where ``c`` is the bias correction.

    Args:
        learning_rate: A scalar or an optax schedule.
        momentum: The decay factor of ``h``, the moving average of ``g``. As in Caffe, the default
            is 0.
        momentum2: The decay factor of ``v``, the moving average of ``g**2``.
        delta: The constant that prevents division by zero.
        lr_mult: A pytree with a learning rate multiplier for each parameter, or None for all 1.

    Returns:
        An optax transformation. Its ``update`` accepts ``rate=`` to override ``learning_rate``.
    """

    def compute_update(t: Array, r: Array, g: Array, h: Array, v: Array) -> tuple[Array, ...]:
        h, v = _update_moving_average(h, g, momentum), _update_moving_average(v, g * g, momentum2)
        # 1 - m**(t + 1), for which a float32 subtraction has only four correct digits.
        correction, correction2 = (-jnp.expm1((t + 1) * jnp.log(m)) for m in (momentum, momentum2))
        return (
            (r * jnp.sqrt(correction2) / correction).astype(g.dtype) * h / (jnp.sqrt(v) + delta),
            h,
            v,
        )

    return _make_rule(compute_update, 2, learning_rate, lr_mult)


def _update_moving_average(mean: Array, value: Array, decay: float) -> Array:
    return decay * mean + (1 - decay) * value


def _make_rule(
    formula: Callable[..., tuple[Array, ...]], history_count: int, learning_rate: Rate, lr_mult: Any
) -> Rule:
    """Return a rule that maps ``formula(t, r, g, *history) -> (u, *history)`` over the leaves."""

    def init(params: Any) -> RuleState:
        zeros = tuple(optax.tree.zeros_like(params) for _ in range(history_count))
        return RuleState(jnp.zeros((), jnp.int32), zeros)

    def update(
        grads: Any, state: RuleState, params: Any = None, *, rate: Any = None, **unused: Any
    ) -> tuple[Any, RuleState]:
        if rate is None:
            rate = learning_rate(state.count) if callable(learning_rate) else learning_rate

        def update_leaf(g: Array, mult: float, *history: Array) -> tuple[Array, ...]:
            u, *new = formula(state.count, jnp.asarray(rate * mult, g.dtype), g, *history)
            return -u, *new

        multipliers = jax.tree.map(lambda _: 1.0, grads) if lr_mult is None else lr_mult
        results = jax.tree.map(update_leaf, grads, multipliers, *state.history)
        # In JAX 0.10.0, `jax.tree.transpose` rejects the empty tree of a net with no parameters.
        updates, *history = (
            jax.tree.map(lambda _, result, index=index: result[index], grads, results)
            for index in range(1 + history_count)
        )
        return updates, RuleState(state.count + 1, tuple(history))

    return Rule(init, update)  # type: ignore[arg-type]
