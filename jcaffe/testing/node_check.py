"""The check of one layer: its gradients, layouts and declarations, at every sample."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from jcaffe.graph import Node, Shape
from jcaffe.registry.values import is_floating
from jcaffe.testing import declarations
from jcaffe.testing.compiled import CompiledLayer, Gradients, Outputs
from jcaffe.testing.cost import CostProfiler
from jcaffe.testing.declarations import describe_mismatch
from jcaffe.testing.dependencies import DependencyCheck
from jcaffe.testing.error_map import unravel_element
from jcaffe.testing.gradients import (
    Evaluation,
    compare_arrays,
    compare_gradients,
    get_finite_maximum,
    map_probed_elements,
)
from jcaffe.testing.points import break_ties, draw_unit_noise
from jcaffe.testing.reference_check import ReferenceCheck
from jcaffe.testing.report import NO_GRADIENT, Comparison, LayerReport
from jcaffe.testing.samples import Leaf, Sample
from jcaffe.testing.subgradients import find_subgradient_error
from jcaffe.testing.tolerances import ToleranceOverrides

CHANNELS_LAST = "channel_axis=-1"


class _GradientError(Exception):
    """Ends a check at the first sample that has failed comparisons."""

    def __init__(self, comparisons: Iterable[Comparison], *conditions: str) -> None:
        context = " and ".join(filter(None, conditions))
        self.comparisons = tuple(c._replace(context=context) for c in comparisons)


def _raise_if_failed(comparisons: Sequence[Comparison], *conditions: str) -> None:
    if not all(c.ok for c in comparisons):
        raise _GradientError(comparisons, *conditions)


@contextlib.contextmanager
def _add_context(*conditions: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError) as error:
        context = " and ".join(filter(None, conditions))
        raise ValueError(f"with {context}: {error}" if context else str(error)) from error


@dataclasses.dataclass
class NodeCheck:
    """Checks one node.

    Args:
        fixed_indices: Bottoms, besides the labels, whose gradient is not checked.
        is_channels_last: Also run the layer with ``channel_axis=-1``.
        element_count: The number of elements per array to perturb individually.
        reference: The comparison with the caller's implementation of the forward, if any.
    """

    node: Node
    compiled: CompiledLayer
    fixed_indices: Collection[int]
    is_channels_last: bool
    element_count: int
    overrides: ToleranceOverrides
    rng: np.random.Generator
    reference: ReferenceCheck | None = None

    def __post_init__(self) -> None:
        self.candidate_count = 8 if self.element_count else 2
        self.names: dict[Leaf, str] = {}
        self.top_shapes: list[list[Shape]] = []

    def run(
        self,
        base: Sample,
        edge_samples: Iterable[Sample],
        given_indices: Collection[int] = (),
    ) -> LayerReport:
        """Check ``base`` strictly, and each of ``edge_samples`` for a valid subgradient.

        ``given_indices`` are the bottoms that the caller chose, and that no sample varies.
        """
        node = self.node
        create_report = functools.partial(
            LayerReport, node.name, node.spec.type, surrogate=node.layer.surrogate
        )
        if not node.tops:  # Running a writer would overwrite its file.
            return create_report(note=NO_GRADIENT)
        outputs = self.compiled.run_forward(base)
        self.names = self._get_leaf_names(base) if any(map(is_floating, outputs.ys)) else {}
        if self.names and not _is_finite(outputs.ys):
            hint = "pass valid inputs and weights, or add a def_example"
            return create_report(problem=f"the forward is not finite here; {hint}")
        try:
            with np.errstate(all="ignore"):
                baseline, comparisons = self._check_base(base, outputs, given_indices)
                for sample in edge_samples:
                    self._check_edge_sample(sample, baseline, outputs)
                is_varied = not (given_indices or self.fixed_indices or node.layer.labels)
                declarations.verify_shapes(node, base, outputs.ys, self.top_shapes, is_varied)
        except _GradientError as error:
            return create_report(error.comparisons)
        except (ValueError, TypeError) as error:
            return create_report(problem=str(error))
        if not self.names:
            return create_report(tuple(comparisons), note=NO_GRADIENT)
        # An undeclared label is indistinguishable from a missing gradient.
        leaves = self._get_checked_leaves()
        omitted = [name for leaf, name in self.names.items() if leaf not in leaves]
        note = ", ".join(f"backward returns None for {name}" for name in omitted)
        is_conclusive = node.layer.surrogate or any(c.quantity == "gradient" for c in comparisons)
        has_cost = self.compiled.has_autodiff
        return create_report(
            tuple(comparisons),
            note=note if is_conclusive else "inconclusive",
            remarks=tuple(self._generate_remarks(baseline)),
            profiler=CostProfiler(node.call, base, list(leaves)) if has_cost else None,
        )

    def _generate_remarks(self, baseline: Evaluation) -> Iterator[str]:
        is_surrogate = self.node.layer.surrogate
        stopped = [name for leaf, name in self.names.items() if leaf in baseline.stopped_leaves]
        if is_surrogate:
            yield "its backward is a declared surrogate, so it is not compared with its forward"
        if stopped:
            yield f"stop_gradient changes the gradient of {' and '.join(stopped)}"
        if (is_surrogate or stopped) and self.reference and not self.reference.has_autodiff:
            yield "a NumPy reference cannot define that gradient, but its values are compared"
        if error := self.compiled.autodiff_error:
            yield f"jax.grad cannot differentiate its forward: {error}"

    def _get_leaf_names(self, sample: Sample) -> dict[Leaf, str]:
        layer = self.node.layer
        if not layer.differentiable or (layer.host and not layer.backward):
            return {}
        names: dict[Leaf, str] = {(0, name): f'parameter "{name}"' for name in sample.params}
        for i, bottom in enumerate(self.node.spec.bottom):
            if i not in self.fixed_indices and not layer.is_label(i, len(sample.xs)):
                names[1, i] = f'bottom {i} "{bottom}"'
        arrays = {leaf: sample.get_leaf(leaf) for leaf in names}
        return {leaf: names[leaf] for leaf, x in arrays.items() if x.size and is_floating(x)}

    def _get_checked_leaves(self) -> dict[Leaf, str]:
        """Return the leaves for which backward returns a gradient, with their names."""
        omitted = {(1, i) for i in self.compiled.omitted_indices}
        return {leaf: name for leaf, name in self.names.items() if leaf not in omitted}

    def _evaluate_sample(self, sample: Sample, ys: Sequence[np.ndarray]) -> Evaluation:
        dys = [np.asarray(draw_unit_noise(self.rng, y.shape) * is_floating(y), y.dtype) for y in ys]
        if self.node.layer.host:  # A Python loss layer may assume that dy is its loss_weight.
            weighted = zip(dys, self.node.loss_weights, strict=True)
            dys = [np.full_like(dy, weight) if weight else dy for dy, weight in weighted]
        declarations.verify_padding(self.node, sample, ys)
        self.top_shapes.append([y.shape for y in ys])
        return Evaluation(self.compiled, sample, ys, dys, list(self.names), self.overrides)

    def _check_base(
        self, sample: Sample, outputs: Outputs, given_indices: Collection[int]
    ) -> tuple[Evaluation, list[Comparison]]:
        node = self.node
        declarations.verify_signature(node)
        declarations.verify_state(sample, outputs)
        evaluation = self._evaluate_sample(sample, outputs.ys)
        comparisons = self.reference.compare_values(evaluation, outputs) if self.reference else []
        _raise_if_failed(comparisons)
        comparisons += self._compare_gradients(evaluation, given_indices)
        _raise_if_failed(comparisons)
        declarations.verify_labels(node, evaluation)
        declarations.verify_indices(node, self.compiled, sample, self.is_channels_last)
        declarations.verify_elementwise(node, evaluation, outputs.ys, self.rng)
        declarations.verify_numpy_forward(node, evaluation, outputs.ys)
        DependencyCheck(node, evaluation, outputs, self.rng.spawn(1)[0]).run()
        if self.is_channels_last:
            declarations.verify_allows_channels_last(node, sample)
            gradients = self._run_channels_last(evaluation, outputs, outputs)
            if gradients is not None:
                last = self._compare_gradients(evaluation, given_indices, gradients)
                _raise_if_failed(last, CHANNELS_LAST)
        return evaluation, comparisons

    def _compare_gradients(
        self,
        evaluation: Evaluation,
        given_indices: Collection[int],
        gradients: Gradients | None = None,
    ) -> list[Comparison]:
        """Compare strictly. If given bottoms lie on a kink, compare at a nearby point.

        ``gradients`` are those of the channels-last layout, if that is the one to check.
        """
        if self.node.layer.surrogate:
            return self._check_surrogate(evaluation, gradients, evaluation)
        names, rng, sample = self._get_checked_leaves(), self.rng, evaluation.sample
        gradients, count = gradients or evaluation.actual, self.element_count
        comparisons = compare_gradients(evaluation, gradients, names, count, rng)
        if self.reference:
            comparisons += self.reference.compare_gradients(evaluation, gradients, names)
        given = [leaf for leaf in names if leaf[0] == 1 and leaf[1] in given_indices]
        if not given or all(c.ok for c in comparisons):
            return comparisons
        if find_subgradient_error(evaluation, gradients, names, evaluation, count, rng):
            return comparisons
        sample = sample.replace_leaves(
            {leaf: break_ties(sample.get_leaf(leaf), rng) for leaf in given}
        )
        nearby = self._evaluate_sample(sample, self.compiled.run_forward(sample).ys)
        return self._compare_gradients(nearby, ())

    def _check_surrogate(
        self, evaluation: Evaluation, last_gradients: Gradients | None, baseline: Evaluation
    ) -> list[Comparison]:
        """A surrogate must be finite, equal in both layouts, and equal to the reference's."""
        names, gradients = self._get_checked_leaves(), last_gradients or evaluation.actual
        for leaf, name in names.items():
            if not (is_finite := np.isfinite(gradients[leaf])).all():
                element = unravel_element(is_finite.argmin(), is_finite.shape)
                value = gradients[leaf][element]
                raise ValueError(f"the surrogate gradient of {name} at {list(element)} is {value}")
        if evaluation.sample.has_ties:
            return []
        if last_gradients:
            return [
                compare_arrays(
                    name,
                    "Caffe's layout",
                    gradients[leaf],
                    evaluation.actual[leaf],
                    evaluation,
                    noise=evaluation.estimate_gradient_noise(leaf),
                    min_scale=get_finite_maximum(baseline.actual[leaf]),
                )
                for leaf, name in names.items()
            ]
        if self.reference and self.reference.has_autodiff:
            return self.reference.compare_gradients(evaluation, gradients, names, baseline)
        return []

    def _check_edge_sample(
        self, sample: Sample, baseline: Evaluation, base_outputs: Outputs
    ) -> None:
        if not _is_finite(sample.xs):
            return
        try:
            outputs = self.compiled.run_forward(sample)
        except Exception:
            if self.node.layer.host:  # Only a host layer can reject values, by any exception.
                return
            raise
        if not _is_finite(outputs.ys):
            return
        with _add_context(sample.description):
            evaluation = self._evaluate_sample(sample, outputs.ys)
            declarations.verify_elementwise(self.node, evaluation, outputs.ys, self.rng)
        if self.reference:
            comparisons = self.reference.compare_values(evaluation, outputs, base_outputs)
            _raise_if_failed(comparisons, sample.description)
        self._verify_subgradient(evaluation, None, baseline)
        if self.is_channels_last:
            gradients = self._run_channels_last(evaluation, outputs, base_outputs)
            if gradients is not None:
                self._verify_subgradient(evaluation, gradients, baseline)

    def _verify_subgradient(
        self, evaluation: Evaluation, last_gradients: Gradients | None, baseline: Evaluation
    ) -> None:
        """Check the channels-last gradients if they are given, and otherwise the evaluation's."""
        conditions = CHANNELS_LAST if last_gradients else "", evaluation.sample.description
        if self.node.layer.surrogate:
            with _add_context(*conditions):
                comparisons = self._check_surrogate(evaluation, last_gradients, baseline)
            _raise_if_failed(comparisons, *conditions)
            return
        names, count = self._get_checked_leaves(), self.candidate_count
        gradients = last_gradients or evaluation.actual
        if error := find_subgradient_error(evaluation, gradients, names, baseline, count, self.rng):
            raise _GradientError([self._add_error_map(error, evaluation, gradients)], *conditions)

    def _add_error_map(
        self, error: Comparison, evaluation: Evaluation, gradients: Gradients
    ) -> Comparison:
        """The search for an invalid subgradient ends at one element, so compare the others too."""
        names = self._get_checked_leaves()
        names = {leaf: name for leaf, name in names.items() if name in error.array}
        comparisons = compare_gradients(evaluation, gradients, names, self.element_count, self.rng)
        maps = [c.error_map for c in comparisons if c.error_map]
        if not maps and error.element is not None:
            gradient = gradients[next(iter(names))]
            scale = max(get_finite_maximum(gradient), abs(error.expected), 1e-300)
            return error._replace(error_map=map_probed_elements(gradient, [error], scale))
        return error._replace(error_map=maps[0] if maps else None)

    def _run_channels_last(
        self, evaluation: Evaluation, expected: Outputs, base_outputs: Outputs
    ) -> Gradients | None:
        """Verify the tops and the state. Return the gradients if they differ between layouts."""
        sample, tolerance = evaluation.sample, evaluation.value_tolerance
        with _add_context(CHANNELS_LAST, sample.description):
            actual, gradients = self.compiled.run_channels_last(
                sample, evaluation.leaves, evaluation.dys
            )
            declarations.verify_state(sample, actual)
            named = [each.to_dict() for each in (actual, expected, base_outputs)]
            for name in named[1]:
                value, reference, typical = (each[name] for each in named)
                scale = get_finite_maximum(typical)
                if mismatch := describe_mismatch(value, reference, tolerance, scale):
                    raise ValueError(f"{name} {mismatch} as in Caffe's layout")
        is_equal = not any(
            describe_mismatch(gradient, evaluation.actual[leaf], evaluation.exact_tolerance)
            for leaf, gradient in gradients.items()
        )
        return None if is_equal else gradients


def _is_finite(arrays: Iterable[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
