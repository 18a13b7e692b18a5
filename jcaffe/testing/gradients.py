"""Compares a layer's gradients with autodiff and central differences, at a smooth point.

With a random ``dy``, each method computes the gradient of the scalar ``sum(dy * y)``.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jcaffe.registry.values import is_floating
from jcaffe.testing.compiled import CompiledLayer, Gradients
from jcaffe.testing.error_map import Element, ErrorMap, build_error_map, unravel_element
from jcaffe.testing.points import draw_unit_noise, get_magnitude
from jcaffe.testing.report import AUTODIFF, DIFFERENCES, Comparison
from jcaffe.testing.samples import Leaf, Sample
from jcaffe.testing.tolerances import FLOAT32, FLOAT64, ToleranceOverrides

MAX_CONCLUSIVE_TOLERANCE = 8e-3  # A comparison that allows more could miss an error of 1%.


class Evaluation:
    """A layer's tops and gradients at one sample.

    Attributes:
        y, dy: All tops and their cotangents, each concatenated into one float64 vector.
        actual: The gradients under test.
        autodiff: The gradients of the raw forward, or None if those are not independent.
        defaults, tolerances: The tolerances for the tops' precision, and those with ``overrides``.
        exact_tolerance, value_tolerance: The relative tolerances for the declarations, where the
            operations are the same, and where only the formula is.
        stopped_leaves: The leaves whose finite differences a ``stop_gradient`` has changed.
    """

    def __init__(
        self,
        compiled: CompiledLayer,
        sample: Sample,
        ys: Sequence[np.ndarray],
        dys: Sequence[np.ndarray],
        leaves: Sequence[Leaf],
        overrides: ToleranceOverrides,
    ) -> None:
        self.compiled, self.sample, self.dys, self.leaves = compiled, sample, dys, leaves
        self.y, self.dy = _concatenate_flat(ys), _concatenate_flat(dys)
        self.actual: Gradients = {}
        self.autodiff: Gradients | None = None
        self.stopped_leaves: set[Leaf] = set()
        if leaves:
            self.actual, self.autodiff = compiled.compute_gradients(sample, leaves, dys)
        # The least precise top sets the precision: a host layer may compute in float32.
        dtypes = [float, *(y.dtype for y in ys if is_floating(y))]
        self.epsilon = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
        self.defaults = FLOAT64 if self.epsilon < 1e-10 else FLOAT32
        self.tolerances = overrides.override_tolerances(self.defaults)
        self.exact_tolerance = overrides.loosen_tolerance(self.defaults.autodiff)
        self.value_tolerance = overrides.loosen_tolerance(self.defaults.differences)
        self.rounding_error = 4 * self.epsilon * float(np.linalg.norm(self.y * self.dy))

    def has_stop_gradient(self) -> bool:
        """Return whether the forward calls ``stop_gradient``. The first call traces it."""
        return self.compiled.get_frozen_forward(self.sample) is not None

    def compute_increments(
        self, offsets: Mapping[Leaf, np.ndarray], factor: float, is_frozen: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the forward and backward differences of ``dy * y``, per element of the tops.

        With ``is_frozen``, each ``stop_gradient`` returns its value at the unperturbed sample.
        """
        samples = [self.sample.shift_leaves(offsets, step) for step in (factor, -factor)]
        if is_frozen and (run_frozen := self.compiled.get_frozen_forward(self.sample)):
            stacked = run_frozen([self.sample, *samples])
            y, above, below = (_concatenate_flat([top[i] for top in stacked]) for i in range(3))
        else:
            y = self.y
            above, below = (_concatenate_flat(self.compiled.run_forward(s).ys) for s in samples)
        if not above.shape == below.shape == y.shape:  # A host layer's tops changed shape.
            above = below = np.full_like(y, np.nan)
        return (above - y) * self.dy, (y - below) * self.dy

    def estimate_gradient_noise(self, leaf: Leaf) -> float:
        """Return the rounding error that is computed for a gradient that is exactly zero."""
        largest_term = get_finite_maximum(self.y * self.dy)
        return 16 * self.epsilon * largest_term / get_magnitude(self.sample.get_leaf(leaf))


def _concatenate_flat(arrays: Sequence[Any]) -> np.ndarray:
    vectors = [np.asarray(array, float).ravel() for array in arrays]
    return vectors[0] if len(vectors) == 1 else np.concatenate(vectors)


def get_finite_maximum(x: np.ndarray) -> float:
    """Return the largest finite absolute value in ``x``, or 0."""
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0))


def make_unit_vector(element: Element, shape: tuple[int, ...]) -> np.ndarray:
    """Return zeros with a 1 at ``element``."""
    vector = np.zeros(shape)
    vector[element] = 1
    return vector


class _Probe(NamedTuple):
    element: Element | None
    actual: float
    expected: float
    uncertainty: float
    direction_norm: float  # The sum of the direction's absolute values.


def compare_gradients(
    evaluation: Evaluation,
    gradients: Gradients,
    names: Mapping[Leaf, str],
    element_count: int,
    rng: np.random.Generator,
) -> list[Comparison]:
    """Compare the gradient of each named leaf. Differences perturb ``element_count`` elements."""
    comparisons = []
    for leaf, name in names.items():
        gradient = gradients[leaf]
        if evaluation.autodiff:
            arrays, noise = (
                (gradient, evaluation.autodiff[leaf]),
                evaluation.estimate_gradient_noise(leaf),
            )
            comparisons.append(compare_arrays(name, AUTODIFF, *arrays, evaluation, noise=noise))
        arguments = name, DIFFERENCES, gradient, evaluation, leaf, element_count, rng
        differences = compare_differences(*arguments)
        if not all(c.ok for c in differences) and evaluation.has_stop_gradient():
            differences = compare_differences(*arguments, is_frozen=True)
            if all(c.ok for c in differences):
                evaluation.stopped_leaves.add(leaf)
        comparisons += differences
    return comparisons


def compare_arrays(
    name: str,
    reference: str,
    actual: np.ndarray,
    expected: np.ndarray,
    evaluation: Evaluation,
    *,
    noise: float = 0,
    min_scale: float = 0,
) -> Comparison:
    """Compare each element, relative to the largest of ``expected``. ``noise`` always passes."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    default, relative = (
        each.autodiff if reference == AUTODIFF else each.differences
        for each in (evaluation.defaults, evaluation.tolerances)
    )
    scale = max(get_finite_maximum(expected), min_scale, noise / default, 1e-300)
    tolerance = max(relative, noise / scale) + evaluation.tolerances.absolute / scale
    # Where a reference is not finite, as for the slope of a square root at zero, it is not valid.
    errors = np.where(np.isfinite(expected), np.abs(actual - expected), 0)
    worst = unravel_element(errors.argmax(), errors.shape)  # argmax prefers NaN.
    error = float(np.nan_to_num(errors[worst], nan=np.inf, posinf=np.inf)) / scale
    comparison = Comparison(
        name, reference, worst, actual[worst], expected[worst], error, tolerance
    )
    if comparison.ok:
        return comparison
    is_wrong = ~(errors / scale <= tolerance)
    return comparison._replace(error_map=build_error_map(actual, expected, is_wrong, scale))


def compare_differences(
    name: str,
    reference: str,
    gradient: np.ndarray,
    evaluation: Evaluation,
    leaf: Leaf,
    element_count: int,
    rng: np.random.Generator,
    *,
    is_frozen: bool = False,
) -> list[Comparison]:
    """Return the worst failure, or else the worst conclusive comparison, if any."""
    tolerances, probes = evaluation.tolerances, []
    step = tolerances.step * get_magnitude(evaluation.sample.get_leaf(leaf))
    for element, direction in _generate_directions(gradient, element_count, rng):
        up, down = evaluation.compute_increments({leaf: direction}, step, is_frozen)
        actual = float(gradient[element] if element is not None else np.vdot(gradient, direction))
        # The one-sided differences disagree at a kink, where the central one is not valid.
        uncertainty = (2 * float(np.linalg.norm(up - down)) + evaluation.rounding_error) / step
        slope = float(up.sum() + down.sum()) / 2 / step
        if np.isfinite(slope + uncertainty):
            probes.append(_Probe(element, actual, slope, uncertainty, np.abs(direction).sum()))

    finite = np.where(np.isfinite(gradient), gradient, 0)
    slopes = [abs(probe.expected) for probe in probes if probe.element is not None]
    largest, norm = max([np.abs(finite).max(), *slopes, 1e-300]), np.linalg.norm(finite)
    max_uncertainty = MAX_CONCLUSIVE_TOLERANCE - evaluation.defaults.differences
    comparisons, conclusive = [], []
    for element, actual, expected, uncertainty, direction_norm in probes:
        scale = float(max(largest if element is not None else norm, abs(expected), 1e-300))
        error = abs(actual - expected) / scale if np.isfinite(actual) else np.inf
        allowed = (
            tolerances.differences + (uncertainty + tolerances.absolute * direction_norm) / scale
        )
        comparisons.append(Comparison(name, reference, element, actual, expected, error, allowed))
        if uncertainty / scale <= max(max_uncertainty, tolerances.differences):
            conclusive.append(comparisons[-1])
    if failures := [c for c in comparisons if not c.ok]:
        worst = max(failures, key=lambda c: (c.element is not None, c.error))
        return [worst._replace(error_map=map_probed_elements(gradient, comparisons, largest))]
    return [max(conclusive, key=lambda c: c.error)] if conclusive else []


def map_probed_elements(
    gradient: np.ndarray, comparisons: Sequence[Comparison], scale: float
) -> ErrorMap | None:
    """Return a map of the comparisons of single elements, or None if none of them is wrong."""
    expected, is_wrong = np.full(gradient.shape, np.nan), np.array(~np.isfinite(gradient))
    for comparison in comparisons:
        if (element := comparison.element) is not None:
            expected[element], is_wrong[element] = comparison.expected, not comparison.ok
    return build_error_map(gradient, expected, is_wrong, scale) if is_wrong.any() else None


def _generate_directions(
    gradient: np.ndarray, element_count: int, rng: np.random.Generator
) -> Iterator[tuple[Element | None, np.ndarray]]:
    """Yield unit vectors, largest gradient first; then dense directions if elements remain."""
    random_indices = rng.choice(gradient.size, min(element_count, gradient.size), False)
    flat_indices = [int(np.abs(gradient).argmax()), *random_indices] if element_count else []
    for flat_index in dict.fromkeys(flat_indices):
        element = unravel_element(flat_index, gradient.shape)
        yield element, make_unit_vector(element, gradient.shape)
    if element_count < gradient.size:
        yield None, draw_unit_noise(rng, gradient.shape)
        yield None, draw_unit_noise(rng, gradient.shape)
        # An error in the norm of the gradient is largest along the gradient.
        if np.isfinite(gradient).all() and gradient.any():
            yield None, np.sign(gradient)
