"""Compares a layer's values and gradients with those of the caller's reference function."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jcaffe.registry import get_keywords
from jcaffe.testing.compiled import CompiledLayer, Gradients, Outputs
from jcaffe.testing.gradients import (
    Evaluation,
    compare_arrays,
    compare_differences,
    get_finite_maximum,
)
from jcaffe.testing.report import REFERENCE, Comparison
from jcaffe.testing.samples import Leaf
from jcaffe.testing.tolerances import ToleranceOverrides


@dataclasses.dataclass
class ReferenceCheck:
    """Runs ``compiled``, the result of `compile_reference`, at the samples of a layer's check.

    ``element_count`` is the number of elements per array that finite differences perturb.
    """

    compiled: CompiledLayer
    element_count: int
    overrides: ToleranceOverrides
    rng: np.random.Generator

    @property
    def has_autodiff(self) -> bool:
        """Whether PyTorch or JAX differentiates the reference. If not, finite differences do."""
        layer = self.compiled.call.layer
        return bool(layer.backward) or not layer.host

    def compare_values(
        self, evaluation: Evaluation, outputs: Outputs, base_outputs: Outputs | None = None
    ) -> list[Comparison]:
        """Compare the tops, and the new state if the reference takes the state.

        ``base_outputs`` is given at an edge sample, which is skipped if it is outside the domain of
        the reference, and sets the minimum scale of the errors.
        """
        try:
            with np.errstate(over="raise" if base_outputs else "ignore"):
                expected = self.compiled.run_forward(evaluation.sample)
        except Exception:  # The reference has run at the first sample, so it rejects these values.
            return []
        if "state" not in get_keywords(self.compiled.call.layer.forward):
            outputs = outputs._replace(state={})
        actual_arrays, expected_arrays = outputs.to_dict(), expected.to_dict()
        for name, actual in actual_arrays.items():
            value = expected_arrays.get(name)
            if value is None or np.shape(value) != actual.shape:
                problem = "is missing" if value is None else f"has {np.shape(value)}"
                raise ValueError(
                    f"{name} has the shape {actual.shape}, but the reference's {problem}"
                )
            if base_outputs and not np.isfinite(value).all():
                return []
            if (np.isfinite(actual) & ~np.isfinite(value)).any():
                raise ValueError(f"the reference's {name} is not finite, unlike the forward's")
        coarser = _select_less_precise(evaluation, self._evaluate(evaluation, expected, {}))
        typical = base_outputs.to_dict() if base_outputs else {}
        return [
            compare_arrays(
                name,
                REFERENCE,
                actual,
                expected_arrays[name],
                coarser,
                min_scale=get_finite_maximum(typical.get(name, np.zeros(()))),
            )._replace(quantity="value")
            for name, actual in actual_arrays.items()
            if actual.size
        ]

    def compare_gradients(
        self,
        evaluation: Evaluation,
        gradients: Gradients,
        names: Mapping[Leaf, str],
        baseline: Evaluation | None = None,
    ) -> list[Comparison]:
        """Compare the gradient of each named leaf. ``baseline`` sets the minimum scale."""
        outputs, comparisons = self.compiled.run_forward(evaluation.sample), []
        reference = self._evaluate(evaluation, outputs, names if self.has_autodiff else {})
        coarser = _select_less_precise(evaluation, reference)
        for leaf, name in names.items():
            compared = name, REFERENCE, gradients[leaf]
            if self.has_autodiff:
                scale = get_finite_maximum(baseline.actual[leaf]) if baseline else 0
                expected, noise = reference.actual[leaf], coarser.estimate_gradient_noise(leaf)
                comparisons.append(
                    compare_arrays(*compared, expected, coarser, noise=noise, min_scale=scale)
                )
            elif leaf not in evaluation.stopped_leaves:
                count = self.element_count
                comparisons += compare_differences(*compared, reference, leaf, count, self.rng)
        return comparisons

    def _evaluate(
        self, evaluation: Evaluation, outputs: Outputs, names: Mapping[Leaf, str]
    ) -> Evaluation:
        """Evaluate the reference at the layer's sample and cotangents."""
        pairs = zip(evaluation.dys, outputs.ys, strict=True)
        dys = [dy.astype(y.dtype) for dy, y in pairs]
        return Evaluation(
            self.compiled, evaluation.sample, outputs.ys, dys, list(names), self.overrides
        )


def _select_less_precise(*evaluations: Evaluation) -> Evaluation:
    return max(evaluations, key=lambda evaluation: evaluation.epsilon)
