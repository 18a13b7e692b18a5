"""A map of the wrong elements of an array, of bounded size, as text or as HTML."""

import dataclasses
import html
import itertools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jcaffe._utils.tables import escape_nonprintable

Element = tuple[int, ...]

MAX_ROW_COUNT, MAX_COLUMN_COUNT = 20, 48
MAX_LISTED_RANGES = 6


class _Category(NamedTuple):
    """The appearance of the cells whose score is at most ``max_score``."""

    max_score: float
    symbol: str
    color: str
    label: str


# A wrong element's score is its relative error. These are the scores of the other elements.
_NOT_COMPARED, _CORRECT = -2.0, -1.0
# Each color is saturated or translucent, so that it shows on a light and on a dark background.
_CATEGORIES = (
    _Category(_NOT_COMPARED, "?", "rgba(128,128,128,0.08)", "not compared"),
    _Category(_CORRECT, ".", "rgba(128,128,128,0.35)", "correct"),
    _Category(0.01, "+", "#f2b01e", "error up to 1%"),
    _Category(0.25, "x", "#f2711c", "error up to 25%"),
    _Category(sys.float_info.max, "#", "#e01b3c", "error above 25%"),
    _Category(math.inf, "!", "#a855f7", "not finite"),
)


class _Cell(NamedTuple):
    """The worst element of a block of the array."""

    category: _Category
    element: Element
    actual: float
    expected: float


class _Row(NamedTuple):
    label: str
    panels: list[list[_Cell]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ErrorMap:
    """The positions of an array's wrong elements. The last two axes form a panel.

    Attributes:
        description: Lines that give the number of wrong elements, their indices and the layout.
        column_labels: A label for each column of panels.
        panel_rows: For each row of panels, its rows of cells.
    """

    description: Sequence[str]
    column_labels: Sequence[str]
    panel_rows: Sequence[Sequence[_Row]]

    def __repr__(self) -> str:
        return f"<ErrorMap: {self.description[0]}>"

    def _list_categories(self) -> list[_Category]:
        rows = itertools.chain(*self.panel_rows)
        return sorted({cell.category for row in rows for panel in row.panels for cell in panel})

    def to_text(self, title: str) -> str:
        """Return the map with one character for each cell."""
        width = max(len(row.label) for rows in self.panel_rows for row in rows)

        def format_row(row: _Row) -> str:
            panels = ("".join(cell.category.symbol for cell in panel) for panel in row.panels)
            return f"  {row.label:>{width}} {' '.join(panels)}"

        grid = "\n\n".join("\n".join(map(format_row, rows)) for rows in self.panel_rows)
        legend = "   ".join(f"{each.symbol} {each.label}" for each in self._list_categories())
        return "\n".join([escape_nonprintable(title), *self.description, grid, f"  {legend}"])

    def to_html(self, title: str) -> str:
        """Return the map as a table. Jupyter removes SVG from a notebook that is not trusted."""
        label_style = "padding:0 4px;font-size:10px;line-height:12px;font-weight:normal"
        row_start = '<tr style="background:transparent">'
        panel_width = len(self.panel_rows[0][0].panels[0])
        header = "".join(
            f'<th colspan="{panel_width + 1}" style="{label_style};text-align:left">{label}</th>'
            for label in self.column_labels
        )

        def format_row(row: _Row) -> str:
            cells = "".join(
                f'{"".join(map(_format_cell, panel))}<td style="padding:2px"></td>'
                for panel in row.panels
            )
            return f'{row_start}<th style="{label_style}">{row.label}</th>{cells}</tr>'

        grid = f'{row_start}<td style="padding:2px"></td></tr>'.join(
            "".join(map(format_row, rows)) for rows in self.panel_rows
        )
        legend = " &emsp; ".join(
            f'<span style="padding:0 7px;background:{each.color}"></span>&nbsp;{each.label}'
            for each in self._list_categories()
        )
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="margin-top:1em">'
            f"<strong>{html.escape(escape_nonprintable(title))}</strong><br>"
            f"{'<br>'.join(self.description)}"
            '<table style="border-collapse:separate;border-spacing:1px;margin:4px 0;width:auto">'
            f'{row_start}<td style="padding:0"></td>{header}</tr>{grid}</table>{legend}</div>'
        )


def _format_cell(cell: _Cell) -> str:
    tooltip = f' title="{list(cell.element)} is {cell.actual:.4g}, expected {cell.expected:.4g}"'
    is_wrong = cell.category.max_score > _CORRECT
    return f'<td{tooltip * is_wrong} style="padding:6px;background:{cell.category.color}"></td>'


def build_error_map(
    actual: np.ndarray, expected: np.ndarray, is_wrong: np.ndarray, scale: float
) -> ErrorMap:
    """Summarize a comparison. ``expected`` is NaN for the elements that were not compared.

    Errors are shown relative to ``scale``.
    """
    with np.errstate(all="ignore"):
        errors = np.where(np.isfinite(actual), np.abs(actual - expected) / scale, np.inf)
    scores = np.where(is_wrong, errors, np.where(np.isfinite(expected), _CORRECT, _NOT_COMPARED))

    # The axes of the grid are: panel row, panel column, row and column.
    axes = [axis for axis, size in enumerate(actual.shape) if size > 1]
    groups = [axes[:-3], axes[-3:-2], axes[-2:-1], axes[-1:]]
    sizes = [math.prod(actual.shape[axis] for axis in group) for group in groups]
    steps = [1] * 4
    steps[::2] = _choose_block_sizes(sizes[::2], MAX_ROW_COUNT)
    steps[1::2] = _choose_block_sizes(sizes[1::2], MAX_COLUMN_COUNT)
    starts = [range(0, size, step) for size, step in zip(sizes, steps, strict=True)]
    grid = scores.reshape(sizes)

    def summarize_block(*start: int) -> _Cell:
        block = grid[tuple(slice(i, i + step) for i, step in zip(start, steps, strict=True))]
        index: Any = np.add(start, np.unravel_index(block.argmax(), block.shape))
        element = unravel_element(np.ravel_multi_index(index, sizes), actual.shape)
        category = next(each for each in _CATEGORIES if not scores[element] > each.max_score)
        return _Cell(category, element, float(actual[element]), float(expected[element]))

    def build_row(panel_row: int, row: int) -> _Row:
        indices = [*unravel_element(panel_row, [actual.shape[axis] for axis in groups[0]]), row]
        panels = [[summarize_block(panel_row, i, row, j) for j in starts[3]] for i in starts[1]]
        return _Row(", ".join(map(str, indices)) if groups[2] else "", panels)

    compared_count = int((scores > _NOT_COMPARED).sum())
    is_complete = compared_count == actual.size
    summary = (
        f"{int(is_wrong.sum())} of {compared_count} {'' if is_complete else 'compared '}elements "
        f"are wrong, in an array of shape {actual.shape}."
    )
    indices = {axis: _describe_indices(is_wrong, axis) for axis in axes}
    layout = [
        f"{name}: {'axis' if len(group) == 1 else 'axes'} {', '.join(map(str, group))}."
        for name, group in (("Rows", groups[0] + groups[2]), ("Columns", groups[1] + groups[3]))
        if group
    ]
    if (block_size := math.prod(steps)) > 1:
        layout.append(f"A cell shows the worst of up to {block_size} elements.")
    description = [summary]
    if is_complete and set(indices.values()) - {"all"}:
        ranges = (f"axis {axis}: {text}" for axis, text in indices.items())
        description.append(f"Their indices: {'; '.join(ranges)}.")
    return ErrorMap(
        [*description, " ".join(layout)] if layout else description,
        [str(start) for start in starts[1]] if groups[1] else [],
        [[build_row(panel_row, row) for row in starts[2]] for panel_row in starts[0]],
    )


def _choose_block_sizes(sizes: Sequence[int], max_cell_count: int) -> list[int]:
    """Return a block size for each of two nested axes, which share ``max_cell_count`` cells."""
    counts = [min(size, max_cell_count) for size in sizes]
    while math.prod(counts) > max_cell_count:
        counts[counts[1] >= counts[0]] -= 1
    return [math.ceil(size / count) for size, count in zip(sizes, counts, strict=True)]


def _describe_indices(is_wrong: np.ndarray, axis: int) -> str:
    """Return the indices along ``axis`` that have a wrong element, as in "0, 3-5" or "all"."""
    mask = is_wrong.any(tuple(other for other in range(is_wrong.ndim) if other != axis))
    if mask.all():
        return "all"
    bounds = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    ranges = [
        f"{start}-{stop - 1}" if stop > start + 1 else str(start)
        for start, stop in bounds[:MAX_LISTED_RANGES]
    ]
    return ", ".join(ranges) + (", ..." if len(bounds) > MAX_LISTED_RANGES else "")


def unravel_element(flat_index: Any, shape: Sequence[int]) -> Element:
    """Return the index tuple of an element, as Python integers."""
    return tuple(map(int, np.unravel_index(flat_index, shape)))
