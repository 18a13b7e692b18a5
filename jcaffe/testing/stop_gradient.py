"""Evaluates a forward with the results of `jax.lax.stop_gradient` frozen, for finite differences.

The function that autodiff differentiates treats those results as constants. To evaluate it, the
unperturbed sample and its perturbations run as one `jax.vmap` batch, in which ``stop_gradient`` is
replaced by a primitive that broadcasts batch element 0. That also works in loops and branches.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives
from jax.interpreters import batching, mlir

from jcaffe.registry import BoundLayer
from jcaffe.testing.compilation import jit_by_size
from jcaffe.testing.samples import Sample

# Maps samples with equal state and key to the tops, each stacked along a new first axis.
FrozenForward = Callable[[Sequence[Sample]], tuple[np.ndarray, ...]]

# A custom rule defines the derivative, whatever the body of its function contains.
_CUSTOM_DERIVATIVES = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


def compile_frozen_forward(call: BoundLayer, sample: Sample) -> FrozenForward | None:
    """Return the frozen forward of ``call``, or None if it has no ``stop_gradient``."""
    rewriter, forward = _JaxprRewriter(), call.layer.forward

    @functools.wraps(forward)
    def run_rewritten_forward(*args: Any, **keywords: Any) -> Any:
        jaxpr, shapes = jax.make_jaxpr(lambda: forward(*args, **keywords), return_shape=True)()
        results = core.jaxpr_as_fun(rewriter.rewrite_value(jaxpr))()
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    frozen = call._replace(layer=dataclasses.replace(call.layer, forward=run_rewritten_forward))

    def run_layer(params: Any, xs: Any, state: Any, key: Any) -> Any:
        return frozen(params, state, xs, key, use_custom_backward=False)[0]

    jax.eval_shape(run_layer, *sample[:4])
    if not rewriter.has_stop_gradient:
        return None
    run_batch = jit_by_size(jax.vmap(run_layer, (0, 0, None, None)))

    def run_samples(samples: Sequence[Sample]) -> tuple[np.ndarray, ...]:
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(each[:2] for each in samples))
        return jax.device_get(run_batch(*stacked, *samples[0][2:4]))

    return run_samples


class _JaxprRewriter:
    has_stop_gradient = False

    def rewrite_value(self, value: Any) -> Any:
        """Return a jaxpr, or a parameter of an equation, with ``stop_gradient`` replaced."""
        if isinstance(value, core.Jaxpr):
            return value.replace(eqns=list(map(self._rewrite_equation, value.eqns)))
        if isinstance(value, core.ClosedJaxpr):
            return value.replace(jaxpr=self.rewrite_value(value.jaxpr))
        return tuple(map(self.rewrite_value, value)) if type(value) is tuple else value

    def _rewrite_equation(self, equation: core.JaxprEqn) -> core.JaxprEqn:
        if equation.primitive is primitives.stop_gradient_p:
            self.has_stop_gradient = True
            return equation.replace(primitive=_freeze_primitive)
        if equation.primitive in _CUSTOM_DERIVATIVES:
            return equation
        params = {name: self.rewrite_value(value) for name, value in equation.params.items()}
        return equation.replace(params=params)


def _broadcast_first_element(axis: Any, operands: Any, dims: Any) -> tuple[Any, None]:
    (x,), (dim,) = operands, dims
    return x if dim is None else jnp.take(x, 0, dim), None


_freeze_primitive = core.Primitive("freeze")
_freeze_primitive.def_impl(lambda x: x)
_freeze_primitive.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_freeze_primitive, lambda context, x: [x])
batching.fancy_primitive_batchers[_freeze_primitive] = _broadcast_first_element
