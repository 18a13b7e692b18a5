"""Compares the default compiled net with the plain plan under autodiff.

Only outputs, state, and the gradients of parameters and inputs are compared. At a generic point
they do not depend on how a layer resolves a tie, whereas the gradient of an inner blob does.
"""

import bisect
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.graph import Node, ParameterTree
from jcaffe.net import Net
from jcaffe.registry import flatten_blobs
from jcaffe.registry.values import is_floating
from jcaffe.runtime.dynamic_shapes.row_padding import requires_eager
from jcaffe.testing.declarations import describe_mismatch
from jcaffe.testing.gradients import get_finite_maximum
from jcaffe.testing.points import (
    break_ties,
    cast_floats,
    draw_unit_noise,
    is_constant,
    randomize_constants,
)
from jcaffe.testing.tolerances import NO_OVERRIDES, ToleranceOverrides

Results = dict[str, np.ndarray]  # By description, such as 'output "prob"'.

TOLERANCE = 1e-4
GRADIENT_PREFIX = "the gradient of "


class Criterion(NamedTuple):
    """The thresholds above which a difference is not a rounding error, for one dtype.

    Attributes:
        tolerance: The error allowed, relative to the largest element of each array.
        noise: The error allowed, relative to the largest element of all values or all gradients.
        perturbation: A relative change of the arguments that is well above the rounding error.
            The error may also be `SENSITIVITY_FACTOR` times the effect of such a change.
        absolute: A further error that is allowed in each element.
    """

    dtype: type
    tolerance: float
    noise: float
    perturbation: float
    absolute: float = 0


FLOAT64 = Criterion(np.float64, tolerance=TOLERANCE, noise=1e-10, perturbation=1e-9)
FLOAT32 = Criterion(np.float32, tolerance=1e-2, noise=1e-4, perturbation=1e-4)
SENSITIVITY_FACTOR = 8


class Arguments(NamedTuple):
    """The arguments of a net's forward pass."""

    params: ParameterTree
    state: ParameterTree
    inputs: Mapping[str, Any]


class ComparisonResult(NamedTuple):
    """A summary for the report; if the nets differ, the first such layer and its difference."""

    summary: str
    node: Node | None = None
    difference: str = ""


def make_generic_weights(
    params: ParameterTree, state: ParameterTree, from_fillers: bool, rng: np.random.Generator
) -> tuple[ParameterTree, ParameterTree]:
    """Return weights at which no ReLU or MAX has an exact tie, unless it has for all weights."""

    def randomize_matrix(blob: np.ndarray) -> np.ndarray:
        # A variance of 1 / fan_in keeps the activations of a deep net finite.
        if from_fillers and is_constant(blob) and blob.ndim > 1 and 1 < len(blob) < blob.size:
            return draw_unit_noise(rng, blob.shape) * (len(blob) / blob.size) ** 0.5
        return blob

    params, state = cast_floats((params, state), np.float32)
    params = jax.tree.map(randomize_matrix, params)
    if from_fillers:
        params, state = randomize_constants((params, state), rng)
    return jax.tree.map(lambda blob: break_ties(blob, rng), params), state


def compare_with_plain_plan(
    net: Net,
    arguments: Arguments,
    differentiated_inputs: Collection[str],
    key: jax.Array,
    rng: np.random.Generator,
    overrides: ToleranceOverrides = NO_OVERRIDES,
) -> ComparisonResult:
    """Compare the whole net. If it differs, find the shortest prefix of its layers that does."""
    nodes = [node for node in net.plan.nodes if node.tops and not node.layer.data]
    if not nodes:
        return ComparisonResult("")
    comparison = _NetComparison(net, nodes, arguments, differentiated_inputs, key, rng)
    actual, expected = comparison.run_both_nets(len(nodes), np.float32)
    for name, value in expected.items():
        if not name.startswith(GRADIENT_PREFIX) and not np.isfinite(value).all():
            return ComparisonResult(
                f"The whole net was not compared with the plain plan: {name} is not finite. "
                "Pass valid inputs and weights."
            )
    # A larger difference may be a ReLU or MAX decision that rounding has changed. That is common
    # in float32 and improbable in float64.
    if any(describe_mismatch(actual[name], value, TOLERANCE) for name, value in expected.items()):
        for default in (FLOAT64, FLOAT32):
            tolerance = overrides.loosen_tolerance(default.tolerance)
            criterion = default._replace(tolerance=tolerance, absolute=overrides.atol or 0)
            find_difference = functools.cache(
                functools.partial(comparison.find_difference, criterion)
            )
            if find_difference(len(nodes)):
                count = bisect.bisect_left(
                    range(len(nodes)), True, 1, key=lambda n: bool(find_difference(n))
                )
                difference = (
                    "it is the first layer at which the compiled net differs from the plain plan "
                    f"under autodiff: in {np.dtype(criterion.dtype)}, {find_difference(count)}"
                )
                return ComparisonResult("", nodes[count - 1], difference)
    return ComparisonResult("The compiled net agrees with the plain plan under autodiff.")


class _NetComparison:
    def __init__(
        self,
        net: Net,
        nodes: Sequence[Node],
        arguments: Arguments,
        differentiated_inputs: Collection[str],
        key: jax.Array,
        rng: np.random.Generator,
    ) -> None:
        self.default_net = net.replace(optimise=True, backward="hand", compute_dtype=None)
        self.plain_net = net.replace(optimise=False, backward="auto", compute_dtype=None)
        self.nodes, self.arguments, self.key, self.rng = nodes, arguments, key, rng
        self.differentiated_inputs = differentiated_inputs
        layers = [node.layer for node in nodes]
        self.has_gradient = not any(x.host and x.differentiable and not x.backward for x in layers)
        self.run_both_nets = functools.lru_cache(2)(self._run_both_nets)
        self._get_function = functools.lru_cache(2)(self._make_function)

    def _list_outputs(self, count: int) -> list[str]:
        """Return the tops of the first ``count`` layers, except non-loss intermediate blobs."""
        prefix, suffix = self.nodes[:count], self.nodes[count:]
        consumed = {bottom for node in prefix for bottom in node.bottoms}
        consumed -= {bottom for node in suffix for bottom in node.bottoms}
        consumed -= self.default_net.plan.loss_weights.keys()
        return [top for node in prefix for top in node.tops if top not in consumed]

    def _make_function(self, net: Net, count: int) -> Callable[..., Any]:
        outputs = self._list_outputs(count)

        def run_net(
            params: ParameterTree, state: ParameterTree, inputs: Mapping[str, Any], key: jax.Array
        ) -> Any:
            def run_forward(params: ParameterTree, variables: Any) -> Any:
                result = net.run(params, state, {**inputs, **variables}, key=key, outputs=outputs)
                return result.outputs, result.state

            if not self.has_gradient:
                return *run_forward(params, {}), {}, {}
            variables = {name: inputs[name] for name in self.differentiated_inputs}
            ys, backward, new_state = jax.vjp(run_forward, params, variables, has_aux=True)
            dys = {name: _make_cotangent(ys[name], i) for i, name in enumerate(outputs)}
            return ys, new_state, *backward(dys)

        return run_net if requires_eager(net.plan) else jax.jit(run_net)

    def _run_net(self, net: Net, count: int, arguments: Arguments, dtype: type) -> Results:
        arguments = cast_floats(arguments, dtype)
        with jax.enable_x64(np.dtype(dtype) == np.float64):
            ys, state, dparams, dinputs = self._get_function(net, count)(*arguments, self.key)
            results = {f'output "{name}"': y for name, y in ys.items()}
            if net.phase == "test":
                # `predictor` has passes of its own, and removes the padding that a trace keeps.
                if net.optimise or any(node.layer.padding for node in self.nodes):
                    predict = net.predictor(arguments.params, arguments.state, list(ys))
                    ys = predict(arguments.inputs, self.key)
                results |= {f'the predictor\'s output "{name}"': y for name, y in ys.items()}
        for prefix, tree in (("state", state), (f"{GRADIENT_PREFIX}parameter", dparams)):
            for layer, blobs in tree.items():
                results |= {
                    f'{prefix} "{name}" of "{layer}"': v for name, v in flatten_blobs(blobs).items()
                }
        results |= {f'{GRADIENT_PREFIX}input "{name}"': dx for name, dx in dinputs.items()}
        return {
            name: np.asarray(v, None if is_floating(v) else float) for name, v in results.items()
        }

    def _run_both_nets(self, count: int, dtype: type) -> tuple[Results, Results]:
        actual = self._run_net(self.default_net, count, self.arguments, dtype)
        return actual, self._run_net(self.plain_net, count, self.arguments, dtype)

    def find_difference(self, criterion: Criterion, count: int) -> str:
        """Describe the first result of the first ``count`` layers that differs, or return ""."""
        actual, expected = self.run_both_nets(count, criterion.dtype)
        maxima = {name: get_finite_maximum(value) for name, value in expected.items()}
        largest = {False: 1.0, True: 1.0}  # Of the values, and of the gradients.
        for name, maximum in maxima.items():
            is_gradient = name.startswith(GRADIENT_PREFIX)
            largest[is_gradient] = max(largest[is_gradient], maximum)

        def describe_first_mismatch(sensitivity: Mapping[str, float]) -> str:
            for name, value in expected.items():
                allowed = criterion.noise * largest[name.startswith(GRADIENT_PREFIX)]
                allowed += SENSITIVITY_FACTOR * sensitivity.get(name, 0) + criterion.absolute
                scale = allowed / criterion.tolerance
                if np.isfinite(scale) and (
                    mismatch := describe_mismatch(actual[name], value, criterion.tolerance, scale)
                ):
                    return f"{name} {mismatch}"
            return ""

        return describe_first_mismatch({}) and describe_first_mismatch(
            self._measure_sensitivity(criterion, count, expected)
        )

    def _measure_sensitivity(
        self, criterion: Criterion, count: int, expected: Results
    ) -> dict[str, float]:
        """Return the largest change of each reference result under small argument perturbations.

        A decision that is within rounding of its threshold flips under one of the two signs.
        """

        def perturb_array(factor: float, value: np.ndarray, noise: np.ndarray) -> np.ndarray:
            if not is_floating(value):
                return value
            is_integer = value == np.round(value)  # It may be a label.
            return np.where(is_integer, value, value * (1 + factor * noise))

        sensitivity = dict.fromkeys(expected, 0.0)
        for _ in range(2):
            noise = jax.tree.map(lambda v: draw_unit_noise(self.rng, np.shape(v)), self.arguments)
            for factor in (criterion.perturbation, -criterion.perturbation):
                arguments = jax.tree.map(
                    functools.partial(perturb_array, factor), self.arguments, noise
                )
                for name, value in self._run_net(
                    self.plain_net, count, arguments, criterion.dtype
                ).items():
                    is_comparable = value.shape == expected[name].shape
                    change = get_finite_maximum(value - expected[name]) if is_comparable else np.inf
                    sensitivity[name] = max(sensitivity[name], change)
        return sensitivity


def _make_cotangent(y: jax.Array, seed: int) -> Any:
    """Return nonzero pseudo-random values in (-1, 1). This compiles faster than `jax.random`."""
    if not is_floating(y):
        return np.zeros(y.shape, jax.dtypes.float0)
    index = jnp.arange(y.size, dtype=jnp.uint32).reshape(y.shape) + 7919 * (seed + 1)
    return (((index * index * 40503 + index * 9973) % 1021).astype(y.dtype) - 510.5) / 511
