"""Installs a hand-written backward as JAX's derivative rule, in forward and reverse mode.

`jax.custom_vjp` does not support forward mode. Instead, the forward has a `jax.custom_jvp` whose
tangent is one linear primitive, and that primitive's transpose rule is the hand-written backward.
Its operands are the values that backward reads, ending with ``y``, followed by the tangents.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[jax.Array]


def attach_backward(
    forward: Callable[[Any, Any], tuple[Any, Any, Any]],
    backward: Callable[[Any, Any, Any, Any, Any], Any],
    *,
    residuals: bool,
) -> Callable[[Any, Any], tuple[Any, Any]]:
    """Return ``(inputs, context) -> (y, aux)``, differentiated in ``inputs`` by ``backward``.

    ``forward(inputs, context)`` returns ``(y, aux, residuals)``, and
    ``backward(inputs, context, y, residuals, dy)`` returns a pytree like ``inputs``. In ``dy``, an
    integer or boolean leaf of ``y`` has None.
    """

    @jax.custom_jvp
    def custom_forward(inputs: Any, context: Any) -> tuple[Any, Any]:
        return forward(inputs, context)[:2]

    @functools.partial(custom_forward.defjvp, symbolic_zeros=True)
    def apply_jvp(primals: Any, tangents: Any) -> Any:
        # A second derivative needs the residuals' own tangents, which only the raw forward has.
        y, aux, saved = forward(*primals) if residuals else (*custom_forward(*primals), None)
        tops, y_tree = jax.tree.flatten(y)
        float_indices = [i for i, top in enumerate(tops) if _has_tangent(top)]
        ys = [tops[i] for i in float_indices]
        primal_leaves, primal_tree = jax.tree.flatten((*primals, y, saved))
        nonzero_tangents = {
            i: t
            for i, t in enumerate(jax.tree.leaves(tangents[0]))
            if type(t) is not SymbolicZero and _has_tangent(t)
        }
        tangent_indices = list(nonzero_tangents)

        def unflatten_tangents(dys: Arrays, fill: Callable[[jax.Array], Any]) -> Any:
            by_index = dict(zip(float_indices, dys, strict=True))
            return jax.tree.unflatten(
                y_tree, [by_index[i] if i in by_index else fill(top) for i, top in enumerate(tops)]
            )

        def run_flat_backward(values: Arrays, dys: Arrays) -> Arrays:
            inputs, context, y, saved = jax.tree.unflatten(primal_tree, values[: -len(dys)])
            dy = unflatten_tangents(dys, lambda top: None)
            grads = jax.tree.leaves(backward(inputs, context, y, saved, dy))
            return [grads[i] for i in tangent_indices]

        if not nonzero_tangents or not ys:
            return (y, aux), jax.tree.map(_make_zero_tangent, (y, aux))
        rule = _BackwardRule(run_flat_backward, len(primal_leaves) + len(ys), len(ys))
        dys = _linear_primitive.bind(
            *unify_varying_axes([*primal_leaves, *ys, *nonzero_tangents.values()]), rule=rule
        )
        dy = unflatten_tangents(dys, _make_zero_tangent)
        return (y, aux), (dy, jax.tree.map(_make_zero_tangent, aux))

    return custom_forward


def _has_tangent(value: jax.Array) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _make_zero_tangent(value: jax.Array) -> SymbolicZero:
    return SymbolicZero(jax.typeof(value).to_tangent_aval())


class _BackwardRule(NamedTuple):
    backward: Callable[[Arrays, Arrays], Arrays]
    value_count: int
    output_count: int

    def split_operands(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Return the values that backward reads, the ``y`` among them, and the tangents."""
        values = list(operands[: self.value_count])
        return values, values[-self.output_count :], list(operands[self.value_count :])


def _get_varying_axes(aval: Any) -> frozenset[Any]:
    return frozenset(aval.manual_axis_type.varying)


def unify_varying_axes(arrays: Arrays, *others: Any) -> list[jax.Array]:
    """Under `jax.shard_map`, mark each array as varying along every axis that any of them does."""
    axes_per_array = [_get_varying_axes(jax.typeof(array)) for array in arrays]
    axes = frozenset().union(*axes_per_array, *map(_get_varying_axes, others))
    return [
        jax.lax.pcast(array, tuple(axes - array_axes), to="varying") if axes - array_axes else array
        for array, array_axes in zip(arrays, axes_per_array, strict=True)
    ]


def _run_backward(rule: _BackwardRule, values: Arrays, dys: Arrays, avals: Sequence[Any]) -> Arrays:
    backward = rule.backward
    if jax.sharding.get_abstract_mesh().explicit_axes:
        # Backward has no sharding annotations, so XLA infers them. Results match the inputs'.
        backward = jax.sharding.auto_axes(backward, out_sharding=[a.sharding.spec for a in avals])
    return unify_varying_axes(backward(values, dys), *avals)


def _transpose_rule(cotangents: Sequence[Any], *operands: Any, rule: _BackwardRule) -> list[Any]:
    values, _, tangents = rule.split_operands(operands)
    avals = [t.aval if ad.is_undefined_primal(t) else jax.typeof(t) for t in tangents]
    grads = _run_backward(rule, values, [ad.instantiate_zeros(ct) for ct in cotangents], avals)
    is_linear = [ad.is_undefined_primal(t) for t in tangents]
    return [None] * len(values) + [
        g if is_needed else None for g, is_needed in zip(grads, is_linear, strict=True)
    ]


def _evaluate_tangents(*operands: Any, rule: _BackwardRule) -> Arrays:
    """Evaluate forward mode by transposing backward, so that both modes use the same rule."""
    values, ys, tangents = rule.split_operands(operands)
    avals = [jax.typeof(t) for t in tangents]
    _, transposed = jax.vjp(
        lambda dys: _run_backward(rule, values, dys, avals), [jnp.zeros_like(y) for y in ys]
    )
    return transposed(tangents)[0]


def _jvp_rule(primals: Sequence[Any], tangents: Sequence[Any], *, rule: _BackwardRule) -> Any:
    nonzero_indices = [i for i, t in enumerate(tangents) if type(t) is not ad.Zero]

    def evaluate_perturbed(*perturbed_operands: jax.Array) -> Arrays:
        operands = dict(enumerate(primals)) | dict(
            zip(nonzero_indices, perturbed_operands, strict=True)
        )
        return _evaluate_tangents(*operands.values(), rule=rule)

    return jax.jvp(
        evaluate_perturbed,
        [primals[i] for i in nonzero_indices],
        [tangents[i] for i in nonzero_indices],
    )


def _batching_rule(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, rule: _BackwardRule
) -> Any:
    if all(dim is None for dim in dims):
        return _linear_primitive.bind(*operands, rule=rule), [None] * rule.output_count
    output_start = rule.value_count - rule.output_count
    batched_operands = [
        batching.bdim_at_front(operand, dim, axis.size)
        for operand, dim in zip(operands[output_start:], dims[output_start:], strict=True)
    ]
    backward = jax.vmap(
        rule.backward, in_axes=([*dims[:output_start], *[0] * rule.output_count], 0)
    )
    dys = _linear_primitive.bind(
        *operands[:output_start], *batched_operands, rule=rule._replace(backward=backward)
    )
    return dys, [0] * len(dys)


_linear_primitive = Primitive("hand_written_backward")
_linear_primitive.multiple_results = True
_linear_primitive.def_impl(_evaluate_tangents)
_linear_primitive.def_abstract_eval(lambda *avals, rule: rule.split_operands(avals)[1])
mlir.register_lowering(_linear_primitive, mlir.lower_fun(_evaluate_tangents, multiple_results=True))
ad.primitive_transposes[_linear_primitive] = _transpose_rule
ad.primitive_jvps[_linear_primitive] = _jvp_rule
batching.fancy_primitive_batchers[_linear_primitive] = _batching_rule
