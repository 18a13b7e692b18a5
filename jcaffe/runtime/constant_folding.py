"""Precomputes the operations of a function that depend only on constant weights.

Layers and kernels simply write ``x @ transform(weight)``. Tracing shows which equations depend only
on the weights, so every transpose, cast and Winograd transform is found without a declaration.
"""

import enum
import hashlib
import inspect
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, primitives

from jcaffe._utils.cached_jit import CachedJit
from jcaffe.kernels.cpu.scheduling import add_control_dependency

# An equation whose result exceeds its operands by this factor is a broadcast, and is not folded.
MAX_GROWTH_FACTOR = 8

# The name in the hint's jit equations. JAX's stub for a jitted function omits `__name__`.
_HINT_NAME = inspect.unwrap(add_control_dependency).__name__

_PLAIN_TYPES = (int, float, str, enum.Enum, np.integer, np.dtype, jax.sharding.NamedSharding)


class FoldedFunction(NamedTuple):
    """A function ``(weights, *args)``, split into its work on the weights and the rest.

    Attributes:
        constant_keys: For each constant, a name that is the same for the same expression, in any
            function of the same weights and in any process.
        constant_types: The shape and dtype of each constant.
        compute_constants: Maps the weights to all the constants.
        run_residual: ``run_residual(constants, *args)`` equals ``function(weights, *args)``.
    """

    constant_keys: list[str]
    constant_types: list[Any]
    compute_constants: Callable[[Any], list[jax.Array]]
    run_residual: Callable[..., Any]


class ConstantFolder:
    """Holds the weights and the constants computed from them, which all input shapes share."""

    def __init__(self, weights: Any) -> None:
        self.weights = weights
        self._folded_values = {str(i): leaf for i, leaf in enumerate(jax.tree.leaves(weights))}

    def fold_function(self, function: Callable[..., Any], *args: Any) -> FoldedFunction:
        """Trace ``function(weights, *args)``, and separate the equations that read no argument."""
        closed, result = jax.make_jaxpr(function, return_shape=True)(self.weights, *args)
        weight_count, inputs = len(jax.tree.leaves(self.weights)), closed.jaxpr.invars
        weights, arguments = inputs[:weight_count], inputs[weight_count:]
        trace = _Trace(weights)
        outputs = trace.inline_call(closed, inputs)

        operands = [
            atom for equation in trace.residual_equations for atom in equation.invars
        ] + outputs
        needed: list[Any] = list(dict.fromkeys(filter(trace.depends_on_weights, operands)))
        compute_flat = trace.build_function(closed, weights, trace.folded_equations, needed)
        run_flat = trace.build_function(
            closed, [*needed, *arguments], trace.residual_equations, outputs
        )

        def run_residual(constants: list[jax.Array], *args: Any) -> Any:
            outputs = run_flat(*constants, *jax.tree.leaves(args))
            return jax.tree.unflatten(jax.tree.structure(result), outputs)

        return FoldedFunction(
            [trace.expression_keys[var] for var in needed],
            [var.aval for var in needed],
            lambda weights: compute_flat(*jax.tree.leaves(weights)),
            run_residual,
        )

    def get_constants(
        self, keys: Sequence[str], compute_constants: Callable[[Any], list[jax.Array]]
    ) -> list[jax.Array]:
        """The constants of a `FoldedFunction`. Only those with new keys are computed."""
        missing = {key: i for i, key in enumerate(keys) if key not in self._folded_values}
        indices = list(missing.values())

        def compute_missing(weights: Any) -> list[jax.Array]:
            constants = compute_constants(weights)
            return [constants[i] for i in indices]

        if missing:
            values = CachedJit(compute_missing)(self.weights)
            self._folded_values |= zip(missing, values, strict=True)
        return [self._folded_values[key] for key in keys]


class _Trace:
    """A jaxpr's equations with nested jits inlined, classified by whether they read arguments."""

    def __init__(self, weights: Sequence[Var]) -> None:
        self.folded_equations: list[JaxprEqn] = []
        self.residual_equations: list[JaxprEqn] = []
        # A key identifies an argument-independent expression, and is comparable across traces.
        self.expression_keys: dict[Var, str] = {var: str(i) for i, var in enumerate(weights)}
        self._weight_dependent = set(weights)
        self._constants: dict[Var, Any] = {}

    def depends_on_weights(self, atom: Any) -> bool:
        return isinstance(atom, Var) and atom in self._weight_dependent

    def inline_call(
        self, closed: ClosedJaxpr, operands: Sequence[Any], scope: Any = None
    ) -> list[Any]:
        """Append the equations of one call, with fresh variables, and return its results."""
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, operands, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            names[var] = fresh = Var(var.aval)
            self._constants[fresh], self.expression_keys[fresh] = value, _make_constant_key(value)

        def rename_atoms(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            inputs, source = rename_atoms(equation.invars), equation.source_info
            if scope:
                source = source.replace(name_stack=scope + source.name_stack)
            if equation.primitive is not primitives.jit_p:
                results = [Var(var.aval) for var in equation.outvars]
                self._classify_equation(
                    equation.replace(invars=inputs, outvars=results, source_info=source)
                )
            elif (
                equation.params["name"] == _HINT_NAME
                and self._get_expression_key(inputs[0]) is not None
            ):
                results = inputs[:1]  # A control dependency must not prevent folding.
            else:
                results = self.inline_call(equation.params["jaxpr"], inputs, source.name_stack)
            names.update(zip(equation.outvars, results, strict=True))
        return rename_atoms(jaxpr.outvars)

    def _get_expression_key(self, atom: Any) -> str | None:
        return (
            _make_constant_key(atom.val)
            if isinstance(atom, Literal)
            else self.expression_keys.get(atom)
        )

    def _classify_equation(self, equation: JaxprEqn) -> None:
        operand_keys = tuple(map(self._get_expression_key, equation.invars))
        reads_weights = any(map(self.depends_on_weights, equation.invars))
        is_broadcast = reads_weights and _count_elements(
            equation.outvars
        ) > MAX_GROWTH_FACTOR * _count_elements(equation.invars)
        if None in operand_keys or equation.effects or is_broadcast:
            self.residual_equations.append(equation)
            return
        key = _make_equation_key(equation, operand_keys)
        self.expression_keys |= {var: f"{key}.{i}" for i, var in enumerate(equation.outvars)}
        self.folded_equations.append(equation)
        if reads_weights:
            self._weight_dependent.update(equation.outvars)
        else:
            # Constants and indices are cheaper to compute than to load.
            self.residual_equations.append(equation)

    def build_function(
        self, original: ClosedJaxpr, inputs: Any, equations: Any, outputs: Any
    ) -> Callable[..., Any]:
        """The function from ``inputs`` to ``outputs`` that evaluates ``equations``."""
        info = original.jaxpr.debug_info.with_unknown_names()
        subset = Jaxpr(list(self._constants), inputs, outputs, equations, original.effects, info)
        return jaxpr_as_fun(ClosedJaxpr(subset, list(self._constants.values())))


def _make_constant_key(constant: Any) -> str:
    constant = np.asarray(constant)
    return f"{constant.dtype}{constant.shape}{hashlib.sha256(constant.tobytes()).hexdigest()}"


def _make_equation_key(equation: JaxprEqn, operand_keys: tuple[str | None, ...]) -> str:
    """A digest of the expression, or a unique name if a parameter's text may not identify it."""
    if not all(isinstance(leaf, _PLAIN_TYPES) for leaf in jax.tree.leaves(equation.params)):
        return uuid.uuid4().hex
    text = repr((equation.primitive.name, equation.params, operand_keys))
    return hashlib.sha256(text.encode()).hexdigest()


def _count_elements(atoms: Sequence[Any]) -> int:
    return sum(getattr(atom.aval, "size", 0) for atom in atoms)
