"""Checks a layer's gradients at a point that may be a kink, a tie or badly conditioned.

There a backward may choose any subgradient, so a disagreement with autodiff is only a candidate
for an error. One-sided differences confirm or reject it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jcaffe.testing.compiled import Gradients
from jcaffe.testing.error_map import Element, unravel_element
from jcaffe.testing.gradients import Evaluation, get_finite_maximum, make_unit_vector
from jcaffe.testing.points import draw_unit_noise, get_magnitude
from jcaffe.testing.report import DIFFERENCES, Comparison
from jcaffe.testing.samples import Leaf

NEIGHBOR_COUNT, TIED_NEIGHBOR_COUNT = 16, 256
# A finite difference is discarded if it changes by more than this fraction when the step doubles.
MAX_STEP_DEPENDENCE = 0.1


Direction = Mapping[Leaf, np.ndarray]


class _Interval(NamedTuple):
    low: float
    high: float


def find_subgradient_error(
    evaluation: Evaluation,
    gradients: Gradients,
    names: Mapping[Leaf, str],
    baseline: Evaluation,
    element_count: int,
    rng: np.random.Generator,
) -> Comparison | None:
    """Return the first comparison that shows that ``gradients`` is not a subgradient, or None.

    ``baseline`` is the evaluation at ordinary inputs. It bounds rounding errors from below, since a
    saturated layer's small results are differences of values of that size.
    """
    checker = _SubgradientChecker(evaluation, gradients, baseline, rng)
    candidates = {leaf: checker.select_candidates(leaf, element_count) for leaf in names}
    for leaf, elements in candidates.items():
        for element in elements:
            if error := checker.check_element(leaf, element, names[leaf]):
                return error
    # Elements of different bottoms can tie, so the bottoms move together.
    groups = [[leaf] for leaf in names if leaf[0] == 0] + [[leaf for leaf in names if leaf[0] == 1]]
    for group in groups:
        name = " and ".join(names[leaf] for leaf in group)
        if any(candidates[leaf] for leaf in group) and (error := checker.check_ties(group, name)):
            return error
    return None


class _SubgradientChecker:
    def __init__(
        self,
        evaluation: Evaluation,
        gradients: Gradients,
        baseline: Evaluation,
        rng: np.random.Generator,
    ) -> None:
        self.evaluation, self.gradients, self.rng = evaluation, gradients, rng
        self.sample, self.tolerances = evaluation.sample, evaluation.tolerances
        self.rounding_error = evaluation.rounding_error + baseline.rounding_error
        self.scales = {
            leaf: max(get_finite_maximum(gradient), get_finite_maximum(baseline.actual[leaf]))
            for leaf, gradient in gradients.items()
        }

    def select_candidates(self, leaf: Leaf, count: int) -> list[Element]:
        """Return up to ``count`` elements that differ from autodiff: the worst, then at random."""
        actual, autodiff = self.gradients[leaf], self.evaluation.autodiff
        errors = np.abs(actual - autodiff[leaf] if autodiff else actual).ravel()
        tolerance = self.tolerances.autodiff * self.scales[leaf] + self.tolerances.absolute
        indices = np.flatnonzero(~(errors <= (tolerance if autodiff else -1)))
        if len(indices) > count:
            priority = np.where(np.isfinite(actual).ravel(), np.nan_to_num(errors), np.inf)
            indices = np.array([priority.argmax(), *self.rng.choice(indices, count - 1, False)])
        return [unravel_element(index, actual.shape) for index in indices]

    def check_element(self, leaf: Leaf, element: Element, name: str) -> Comparison | None:
        """Check that one element's gradient lies between its one-sided derivatives."""
        direction = {leaf: make_unit_vector(element, self.gradients[leaf].shape)}
        error = self._check_direction(name, element, direction, self._get_step(leaf))
        if error and np.isfinite(error.actual):
            return None if self._is_within_nearby_gradients(leaf, element, error) else error
        return error

    def check_ties(self, leaves: list[Leaf], name: str) -> Comparison | None:
        """Check along a direction that preserves ties and zeros, where all subgradients agree."""
        arrays = {leaf: np.asarray(self.sample.get_leaf(leaf), float) for leaf in leaves}
        direction = {leaf: x.clip(-1, 1) * (1.5 + np.cos(17 * x)) for leaf, x in arrays.items()}
        if not np.isfinite(_project_gradients(self.gradients, direction, None)):
            return None  # `check_element` has examined a non-finite element.
        return self._check_direction(name, None, direction, self.tolerances.step)

    def _get_step(self, leaf: Leaf) -> float:
        # A larger step would skip the transition of a saturating function.
        return self.tolerances.step * min(get_magnitude(self.sample.get_leaf(leaf)), 1)

    def _is_within_nearby_gradients(self, leaf: Leaf, element: Element, error: Comparison) -> bool:
        """Return whether the gradients at random neighbors span both values of ``error``.

        In a median of three equal values, the gradient belongs to an element whose one-sided
        derivatives are both zero. That element is the median at a third of the neighbors.
        """
        evaluation, value = self.evaluation, self.sample.get_leaf(leaf)[element]
        equal_count = sum(np.sum(self.sample.get_leaf(each) == value) for each in self.gradients)
        margin = evaluation.value_tolerance * self.scales[leaf]
        low, high = sorted((error.actual, error.expected))
        has_low = has_high = False
        for _ in range(TIED_NEIGHBOR_COUNT if equal_count > 1 else NEIGHBOR_COUNT):
            offsets = {
                each: self._get_step(each) * draw_unit_noise(self.rng, gradient.shape)
                for each, gradient in self.gradients.items()
            }
            neighbor = self.sample.shift_leaves(offsets, 1)
            gradients = evaluation.compiled.compute_gradients(
                neighbor, evaluation.leaves, evaluation.dys
            )[0]
            has_low |= gradients[leaf][element] <= low + margin
            has_high |= gradients[leaf][element] >= high - margin
            if has_low and has_high:
                return True
        return False

    def _check_direction(
        self, name: str, element: Element | None, direction: Direction, step: float
    ) -> Comparison | None:
        """Return a failure if the gradients are outside the one-sided directional derivatives.

        A ``stop_gradient`` is frozen only where the derivatives of the plain forward contradict a
        gradient. Freezing one that merely selects an index would reject other choices at a tie.
        """
        evaluation = self.evaluation
        actual, autodiff = (
            _project_gradients(gradients, direction, element)
            for gradients in (self.gradients, evaluation.autodiff or self.gradients)
        )
        compare = self._prepare_comparison(name, element, direction, step, is_frozen=False)
        if (compare(actual) or compare(autodiff)) and evaluation.has_stop_gradient():
            compare = self._prepare_comparison(name, element, direction, step, is_frozen=True)
        return compare(actual)

    def _prepare_comparison(
        self, name: str, element: Element | None, direction: Direction, step: float, is_frozen: bool
    ) -> Callable[[float], Comparison | None]:
        """Return a function that returns a failure for a slope that finite differences reject."""

        def bound_derivative(step: float) -> _Interval:
            up, down = self.evaluation.compute_increments(direction, step, is_frozen)
            return _Interval(np.minimum(up, down).sum() / step, np.maximum(up, down).sum() / step)

        fine, coarse = bound_derivative(step), bound_derivative(2 * step)
        step_dependence = abs(fine.low - coarse.low) + abs(fine.high - coarse.high)
        norm = sum(self.scales[leaf] * float(np.linalg.norm(d)) for leaf, d in direction.items())
        scale = max(norm, abs(fine.low), abs(fine.high), 1e-300)
        is_unbounded = max(map(abs, fine)) > (1 + MAX_STEP_DEPENDENCE) * max(map(abs, coarse))
        if is_unbounded or not step_dependence <= MAX_STEP_DEPENDENCE * scale:
            return lambda slope: None
        # Each moved element is rounded, as is any intermediate sum with the largest input.
        inputs = (*self.sample.params.values(), *map(self.sample.get_leaf, self.gradients))
        moved_count = sum(np.count_nonzero(d) for d in direction.values())
        input_error = 4 * self.evaluation.epsilon * max(map(get_finite_maximum, inputs))
        input_error *= max(self.scales[leaf] for leaf in direction) * moved_count**0.5
        uncertainty = 2 * step_dependence + (self.rounding_error + input_error) / step
        uncertainty += self.tolerances.absolute * sum(np.abs(d).sum() for d in direction.values())
        allowed = self.tolerances.differences + uncertainty / scale

        def compare_slope(slope: float) -> Comparison | None:
            expected = float(np.clip(np.nan_to_num(slope), fine.low, fine.high))
            error = abs(slope - expected) / scale if np.isfinite(slope) else np.inf
            comparison = Comparison(name, DIFFERENCES, element, slope, expected, error, allowed)
            return None if comparison.ok else comparison

        return compare_slope


def _project_gradients(
    gradients: Gradients, direction: Direction, element: Element | None
) -> float:
    """Return the slope along ``direction``. If that is a unit vector, only ``element`` is read."""
    return sum(
        float(np.vdot(gradients[leaf], vector) if element is None else gradients[leaf][element])
        for leaf, vector in direction.items()
    )
