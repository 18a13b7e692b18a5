"""Plots of training history, filters and activations.

Each function returns a Matplotlib figure, which a notebook displays and ``savefig`` writes.
"""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jcaffe.errors import Error, escape_controls, import_optional_module
from jcaffe.formats.files import FilePath
from jcaffe.solvers import History, Record, read_log
from jcaffe.solvers.history import LEARNING_RATE

MAX_TILES = 256  # With more, each tile is too small to read.


def _create_figure(width: float, height: float) -> Any:
    # Avoids pyplot, which requires a backend and retains each figure until it is closed.
    figure = import_optional_module("matplotlib.figure", "plot").Figure(
        (width, height), layout="constrained"
    )

    def render_png() -> bytes:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png")
        return buffer.getvalue()

    figure._repr_png_ = render_png
    return figure


def history(source: History | FilePath) -> Any:
    """Plot the loss, the learning rate and every scalar output against the iteration.

    Args:
        source: A ``solver.history``, or the path of a training log.

    Returns:
        A Matplotlib figure with one panel per quantity.

    Raises:
        Error: If the history has no records.
    """
    training_history = source if isinstance(source, History) else read_log(source)
    records_by_label = {"train": training_history.train}
    for i, records in enumerate(training_history.tests):
        records_by_label["test" if len(training_history.tests) == 1 else f"test net {i}"] = records
    curves = {label: _extract_curves(records) for label, records in records_by_label.items()}
    names = list(dict.fromkeys(name for series in curves.values() for name in series))
    names.sort(key=lambda name: (name != "loss", name == LEARNING_RATE))
    if not names:
        raise Error("the history is empty: set display or test_interval in the solver")

    column_count = min(len(names), 3)
    row_count = math.ceil(len(names) / column_count)
    figure = _create_figure(3.8 * column_count, 2.9 * row_count)
    for index, name in enumerate(names):
        panel = figure.add_subplot(row_count, column_count, index + 1)
        for color_index, (label, series) in enumerate(curves.items()):
            if name in series:
                marker = "o" if len(series[name]) < (50 if color_index else 2) else None
                panel.plot(
                    *np.transpose(series[name]), color=f"C{color_index}", marker=marker, label=label
                )
        panel.set_title(escape_controls(name), parse_math=False)
        panel.set_xlabel("iteration")
        panel.grid(alpha=0.3)
        panel.legend()
    return figure


def _extract_curves(records: Sequence[Record]) -> dict[str, list[tuple[int, float]]]:
    curves: dict[str, list[tuple[int, float]]] = {}
    for record in records:
        for name, value in record.get_scalars().items():
            curves.setdefault(name, []).append((record.iter, value))
    return curves


def filters(weight: ArrayLike, *, bgr: bool = True) -> Any:
    """Plot convolution filters as a grid of tiles, with 0 as mid-grey.

    With C = 3, each filter is a color tile, and with C = 1 a grey one. Otherwise there is one row
    per filter and one column per input channel. At most 256 tiles are drawn.

    Args:
        weight: A Convolution weight of shape (O, C, H, W).
        bgr: Whether three channels are in Caffe's BGR order instead of RGB.

    Returns:
        A Matplotlib figure.
    """
    w = np.asarray(weight, np.float32)
    if w.ndim != 4:
        raise Error(f"weight must have shape (O, C, H, W), got {w.shape}")
    w = 0.5 + 0.5 * w / (np.abs(w).max() or 1)
    if w.shape[1] == 3:
        return _plot_tiles(np.moveaxis(w[:, ::-1] if bgr else w, 1, -1), vmin=0, vmax=1)
    if w.shape[1] == 1:
        return _plot_tiles(w[:, 0], cmap="gray", vmin=0, vmax=1)
    max_grid_size = math.isqrt(MAX_TILES)
    visible = w[:max_grid_size, :max_grid_size]
    title = f"the first {len(visible)} x {visible.shape[1]} of {len(w)} x {w.shape[1]}"
    tiles = visible.reshape(-1, *w.shape[2:])
    return _plot_tiles(
        tiles, visible.shape[1], title * (visible.size < w.size), cmap="gray", vmin=0, vmax=1
    )


def activations(blob: ArrayLike, item: int = 0) -> Any:
    """Plot the activations of one batch item.

    Args:
        blob: An array of shape (N, ...). An (N, C, H, W) blob is drawn as one tile per channel, and
            any other shape, or H = W = 1, as one bar per element.
        item: The index in the batch.

    Returns:
        A Matplotlib figure.
    """
    x = np.asarray(blob, np.float32)[item]
    if x.ndim == 3 and x.shape[1:] != (1, 1):
        return _plot_tiles(x, cmap="viridis", vmin=x.min(), vmax=x.max())
    figure = _create_figure(7, 2.5)
    figure.add_subplot(xlabel="unit").stairs(x.ravel(), np.arange(x.size + 1) - 0.5, fill=True)
    return figure


def images(batch: ArrayLike, titles: Sequence[str] = (), *, bgr: bool = True) -> Any:
    """Plot a batch of images, each normalized to its own range.

    Args:
        batch: An array of shape (N, 1 or 3, H, W). At most 256 images are drawn.
        titles: A title for each image.
        bgr: Whether three channels are in Caffe's BGR order instead of RGB.

    Returns:
        A Matplotlib figure.
    """
    x = np.asarray(batch, np.float32)[:MAX_TILES]
    if x.ndim != 4 or x.shape[1] not in (1, 3) or not len(x):
        raise Error(f"batch must have shape (N, 1 or 3, H, W), got {x.shape}")
    column_count = min(len(x), 8)
    row_count = math.ceil(len(x) / column_count)
    title_line_count = max((len(str(title).splitlines()) for title in titles), default=0)
    figure = _create_figure(1.25 * column_count, (1.25 + 0.22 * title_line_count) * row_count)
    for i, image in enumerate(x):
        scaled = (image - image.min()) / (np.ptp(image) or 1)
        panel = figure.add_subplot(row_count, column_count, i + 1)
        panel.imshow(np.moveaxis(scaled[::-1] if bgr else scaled, 0, -1), cmap="gray")
        panel.set_title(titles[i] if i < len(titles) else "", fontsize=8, parse_math=False)
        panel.set_axis_off()
    return figure


def _plot_tiles(
    tiles: np.ndarray, column_count: int = 0, title: str = "", **imshow_options: Any
) -> Any:
    """Plot ``tiles``, (N, H, W) or (N, H, W, 3), as one image with white separators."""
    if len(tiles) > MAX_TILES:
        tiles, title = tiles[:MAX_TILES], f"the first {MAX_TILES} of {len(tiles)}"
    tile_count, h, w, *rgb = tiles.shape
    column_count = column_count or min(tile_count, math.ceil(math.sqrt(2 * tile_count)))
    row_count = math.ceil(tile_count / column_count)
    grid = np.full((row_count * column_count, h + 1, w + 1, *rgb), 1 if rgb else np.nan, np.float32)
    grid[:tile_count, :h, :w] = tiles
    grid = grid.reshape(row_count, column_count, *grid.shape[1:]).swapaxes(1, 2)
    grid = grid.reshape(row_count * (h + 1), column_count * (w + 1), *rgb)[:-1, :-1]
    inches_per_pixel = 6 / max(grid.shape[:2])
    figure = _create_figure(
        inches_per_pixel * grid.shape[1], inches_per_pixel * grid.shape[0] + 0.3 * bool(title)
    )
    panel = figure.add_subplot(title=title)
    panel.imshow(grid, interpolation="nearest", **imshow_options)
    panel.set_axis_off()
    return figure
