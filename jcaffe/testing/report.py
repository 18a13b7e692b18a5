"""The results of a gradient check, and their tables."""

import dataclasses
from typing import NamedTuple

from jcaffe._utils import tables
from jcaffe.testing.cost import Cost, CostProfiler
from jcaffe.testing.error_map import Element, ErrorMap

AUTODIFF = "jax.grad"
DIFFERENCES = "finite differences"
REFERENCE = "the reference"
NO_GRADIENT = "no gradient"

MAX_DISPLAYED_MAPS = 4


class Comparison(NamedTuple):
    """The largest difference between one array's gradient or value and one reference.

    Args:
        array: The parameter, bottom, top or state blob, such as ``bottom 0 "x"``.
        reference: "jax.grad", "finite differences", or "the reference" for the caller's function.
        element: The index of the element, or None for a derivative along a dense direction.
        actual: The value under test.
        expected: The reference value.
        error: The difference, relative to the gradient's scale.
        tolerance: The maximum ``error`` that passes.
        context: The layout and the inputs, if they are not the defaults.
        quantity: "gradient" or "value".
        error_map: The positions of the wrong elements, if the comparison fails and they are known.
    """

    array: str
    reference: str
    element: Element | None
    actual: float
    expected: float
    error: float
    tolerance: float
    context: str = ""
    quantity: str = "gradient"
    error_map: ErrorMap | None = None

    @property
    def ok(self) -> bool:
        """Whether ``error`` is within ``tolerance``."""
        return self.error <= self.tolerance

    def _describe_subject(self) -> str:
        context = f"with {self.context}: " if self.context else ""
        return f"{context}the {self.quantity} of {self.array}"

    def __str__(self) -> str:
        where = f" at {list(self.element)}" if self.element else ""
        where = " along a direction" if self.element is None else where
        return (
            f"{self._describe_subject()}{where} is {self.actual:.9g}, but by "
            f"{self.reference} it is {self.expected:.9g} (relative error {self.error:.2g}, "
            f"allowed {self.tolerance:.2g})"
        )


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """The result of checking one layer.

    Args:
        name: The layer's name.
        type: The layer's type.
        comparisons: A `Comparison` for each array and reference.
        note: The reason why comparisons are missing, if any are.
        problem: The message of a failure that is not a gradient mismatch.
        same_as: The name of an earlier layer with equal settings and shapes, whose result this
            reuses.
        surrogate: Whether the backward is declared to differ from the forward's derivative.
        remarks: Statements of how the check was adapted to the layer.
        profiler: The object that measures `cost`.
    """

    name: str
    type: str
    comparisons: tuple[Comparison, ...] = ()
    note: str = ""
    problem: str = ""
    same_as: str = ""
    surrogate: bool = False
    remarks: tuple[str, ...] = ()
    profiler: CostProfiler | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def cost(self) -> Cost | None:
        """The time and the saved memory of the backward and of autodiff, measured on first use.

        It is None unless the layer has passed, and has both kinds of gradient.
        """
        return self.profiler.cost if self.profiler and not self.error_messages else None

    @property
    def error_messages(self) -> list[str]:
        """A message for each failure of this layer."""
        messages = (
            [self.problem] if self.problem else [str(c) for c in self.comparisons if not c.ok]
        )
        return [f"{self._describe_layer()}: {message}" for message in messages]

    def _describe_layer(self) -> str:
        return f'layer "{self.name}" ({self.type})'


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The results for all layers. It prints as a table, and is true if every layer passes.

    Args:
        layers: A `LayerReport` for each layer.
        end_to_end: A summary of the comparison between the compiled net and the plain plan.
    """

    layers: tuple[LayerReport, ...]
    end_to_end: str = ""

    @property
    def failures(self) -> list[LayerReport]:
        """The layers whose gradient, layout or declaration is wrong."""
        return [layer for layer in self.layers if layer.error_messages]

    @property
    def ok(self) -> bool:
        """Whether every layer passes."""
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    def raise_if_failed(self) -> None:
        """Raise `GradientCheckError`, an `AssertionError`, with every failure message."""
        if not self.ok:
            raise GradientCheckError(self)

    def _format_summary(self) -> str:
        checked_count = sum(bool(layer.comparisons or layer.surrogate) for layer in self.layers)
        error_messages = [message for layer in self.layers for message in layer.error_messages]
        has_surrogate = any(layer.surrogate for layer in self.layers)
        verdict = "No check fails" if has_surrogate else "The gradients agree"
        summary = f"{verdict}. Layers checked: {checked_count} of {len(self.layers)}."
        incomplete = [
            f"{layer._describe_layer()} was not fully checked: {layer.note}"
            for layer in self.layers
            if layer.note not in ("", NO_GRADIENT) and not layer.problem
        ]
        remarks = [
            f"{layer._describe_layer()}: {remark}"
            for layer in self.layers
            for remark in layer.remarks
        ]
        return "\n".join(
            filter(None, [*remarks, *incomplete, *(error_messages or [summary]), self.end_to_end])
        )

    def _build_table(self) -> tables.Table:
        used = (c.reference for layer in self.layers for c in layer.comparisons)
        references = list(dict.fromkeys([AUTODIFF, DIFFERENCES, *used]))
        rows: list[tuple[str, ...]] = []
        marked = set()
        for layer in self.layers:
            if layer.same_as and layer.comparisons and not layer.problem:
                blanks = [""] * (1 + len(references))
                rows.append((layer.name, layer.type, *blanks, f"ok, as {layer.same_as}"))
                continue
            subjects: dict[str, dict[str, Comparison]] = {}
            for c in layer.comparisons:
                subject = c.array if c.quantity == "gradient" else f"{c.array} ({c.quantity})"
                subjects.setdefault(subject, {})[c.reference] = c
            for subject, by_reference in subjects.items() or [("", {})]:
                errors = [
                    f"{by_reference[reference].error:.1e}" if reference in by_reference else ""
                    for reference in references
                ]
                result = "surrogate" if layer.surrogate else "ok" if by_reference else layer.note
                if layer.problem or not all(c.ok for c in by_reference.values()):
                    result = "FAILED"
                    marked.add(len(rows))
                rows.append((layer.name, layer.type, subject, *errors, result))
        header = ("layer", "type", "gradient of", *(f"vs {name}" for name in references), "result")
        numeric = range(3, 3 + len(references))
        return tables.Table(header, rows, self._format_summary(), numeric, marked)

    def _build_cost_tables(self) -> list[tables.Table]:
        """Measure each distinct layer's `Cost`. Return their table, unless there is none."""
        rows = [
            (
                layer.name,
                *(f"{seconds * 1e3:,.3f}" for seconds in cost[:2]),
                *(f"{size:,}" for size in cost[2:]),
            )
            for layer in self.layers
            if self.ok and not layer.same_as and (cost := layer.cost)
        ]
        header = ("layer", "ms by hand", "ms by autodiff", "bytes by hand", "bytes by autodiff")
        title = "Time of forward and backward, and memory saved for backward, in float32"
        return [tables.Table(header, rows, numeric=range(1, 5), title=title)] if rows else []

    def _list_error_maps(self) -> list[tuple[str, ErrorMap]]:
        """Return the first map of each wrong array with its title, up to `MAX_DISPLAYED_MAPS`."""
        maps: dict[str, ErrorMap] = {}
        for layer in self.layers:
            for c in layer.comparisons:
                if c.error_map:
                    subject = f"{layer._describe_layer()}: {c._describe_subject()}"
                    maps.setdefault(subject, c.error_map)
        return list(maps.items())[:MAX_DISPLAYED_MAPS]

    def _format_error_maps(self) -> list[str]:
        return [error_map.to_text(title) for title, error_map in self._list_error_maps()]

    def __repr__(self) -> str:
        costs = (table.to_text() for table in self._build_cost_tables())
        return "\n\n".join([self._build_table().to_text(), *self._format_error_maps(), *costs])

    def _repr_html_(self) -> str:
        maps = (error_map.to_html(title) for title, error_map in self._list_error_maps())
        costs = (table.to_html() for table in self._build_cost_tables())
        return "".join([self._build_table().to_html(), *maps, *costs])


class GradientCheckError(AssertionError):
    """A check has failed. A traceback ends with a map of the errors; a notebook shows the report.

    Args:
        report: The failed report, which is kept as the attribute ``report``.
    """

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report, self._is_displayed = report, False
        self.__notes__ = [f"\n{text}" for text in report._format_error_maps()]

    def __str__(self) -> str:
        return "\n".join(map(tables.escape_nonprintable, self.report._format_summary().split("\n")))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def _repr_html_(self) -> str:
        return self.report._repr_html_()

    def _render_traceback_(self) -> list[str]:
        """IPython calls this for an uncaught exception, and prints the lines that it returns."""
        from IPython.display import display

        if not self._is_displayed:  # IPython calls this again, for its history.
            self._is_displayed = True
            display(self.report)
        return [f"{type(self).__name__}: {self}"]
