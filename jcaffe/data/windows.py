"""Batches of warped windows from a window file, as R-CNN trains on."""

import array
import math
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jcaffe.data import images
from jcaffe.data.order import Batch, Shard, iterate_batch_positions, make_rng
from jcaffe.data.text import parse_integer, read_numbered_lines
from jcaffe.data.transform import Transform
from jcaffe.data.workers import WorkerPool
from jcaffe.errors import DataError, add_error_location
from jcaffe.formats.files import FilePath


class Window(NamedTuple):
    """A box with inclusive pixel coordinates, its image's index and its line number."""

    image: int
    line: int
    label: int
    x1: int
    y1: int
    x2: int
    y2: int


class WindowFile(NamedTuple):
    """A parsed window file. ``windows`` has a row of `Window` fields for each overlap."""

    paths: list[str]
    channels: int
    windows: np.ndarray
    overlaps: np.ndarray


def read_window_file(source: FilePath, limit: int | None = None) -> WindowFile:
    """Parse a window file, or its first ``limit`` images.

    Each image has ``# index``, a path, ``C H W``, a window count, and that many rows of
    ``label overlap x1 y1 x2 y2``.
    """
    tokens = (
        (number, token) for number, line in read_numbered_lines(source) for token in line.split()
    )
    line = 0

    def read_token(field: str) -> str:
        nonlocal line
        line, token = next(tokens, (line, ""))
        if not token:
            raise DataError(f"{source}:{line}: unexpected end of file; expected {field}")
        return token

    def read_integer(field: str) -> int:
        if (value := parse_integer(token := read_token(field))) is None:
            raise DataError(f"{source}:{line}: {field} must be an integer, not {token[:80]!r}")
        return value

    paths: list[str] = []
    windows, overlaps, channels = array.array("i"), array.array("f"), 0
    for line, marker in tokens:
        if marker != "#":
            raise DataError(f'{source}:{line}: an image must begin with "# ", not {marker[:80]!r}')
        read_integer("the image's index")
        paths.append(os.fsdecode(read_token("the image's path").encode(errors="surrogateescape")))
        channels, _, _ = (
            read_integer(f"the image's {axis}") for axis in ("channels", "height", "width")
        )
        if channels not in (1, 3):
            raise DataError(f"{source}:{line}: an image must have 1 or 3 channels, not {channels}")
        for _ in range(read_integer("the number of windows")):
            label, overlap = read_integer("a label"), read_token("an overlap")
            try:
                overlaps.append(float(overlap))
            except ValueError:
                raise DataError(
                    f"{source}:{line}: overlap must be a number, not {overlap[:80]!r}"
                ) from None
            windows.extend(
                (len(paths) - 1, line, label, *map(read_integer, ("x1", "y1", "x2", "y2")))
            )
        if len(paths) == limit:
            break
    if not paths:
        raise DataError(f"{source}: the window file lists no images")
    rows = np.asarray(windows).reshape(-1, len(Window._fields))
    return WindowFile(paths, channels, rows, np.asarray(overlaps))


def from_windows(
    source: FilePath,
    batch_size: int,
    transform: Transform,
    *,
    root: FilePath = "",
    root_folder: str = "",
    fg_threshold: float = 0.5,
    bg_threshold: float = 0.5,
    fg_fraction: float = 0.25,
    context_pad: int = 0,
    square: bool = False,
    seed: int = 0,
    start: int = 0,
    shard: Shard = (0, 1),
) -> Iterator[Batch]:
    """Iterate over batches of warped image windows, as a WindowData layer does.

    A batch has randomly sampled background windows with label 0, then foreground windows.

    Args:
        source: The path of a window file.
        batch_size: The number of windows per batch, N.
        transform: The mean, scale and mirroring. Windows are warped to its ``crop_size``, S.
        root: The base directory for relative image paths.
        root_folder: Caffe's prefix for each listed path. No separator is inserted.
        fg_threshold: The minimum overlap of a foreground window.
        bg_threshold: The exclusive upper bound on the overlap of a background window.
        fg_fraction: The fraction of a batch that is foreground, rounded down.
        context_pad: The padding of context on each side of a window, in output pixels.
        square: Whether to enlarge each box to a square before warping.
        seed: The seed for sampling and flips.
        start: The number of batches to skip.
        shard: ``(index, count)``: yield every ``count``-th batch, starting at ``index``.

    Returns:
        An infinite iterator of ``(images, labels)``, float32 (N, C, S, S) and (N,).

    Raises:
        DataError: If the settings or the window file are invalid. The iterator raises for an
            unreadable image, or a window outside its image.
    """
    check_sampling(transform.crop_size, context_pad, fg_fraction)
    window_file, root_directory, workers = (
        read_window_file(source),
        os.path.abspath(root),
        WorkerPool(),
    )
    background, foreground = _partition_windows(source, window_file, fg_threshold, bg_threshold)
    foreground_count = int(np.float32(batch_size) * np.float32(fg_fraction))
    shape = (window_file.channels, transform.crop_size, transform.crop_size)
    mean = _crop_mean(transform, shape)

    def build_batch(position: int) -> Batch:
        rng = make_rng(seed, "windows", position)
        sampled = (
            rng.choice(background, batch_size - foreground_count),
            rng.choice(foreground, foreground_count),
        )
        windows = [Window(*row) for row in np.concatenate(sampled).tolist()]
        flips = ((rng.random(batch_size) < 0.5) & transform.mirror).tolist()
        batch = np.zeros((batch_size, *shape), np.float32)

        def write_window(i: int) -> None:
            path = os.path.join(root_directory, root_folder + window_file.paths[windows[i].image])
            with add_error_location(f"{source}:{windows[i].line}", DataError):
                image = images.decode_image(images.read_file(path), window_file.channels == 3, path)
                patch, y, x = _warp_window(
                    image, windows[i], shape[1], context_pad, square, flips[i]
                )
            region = np.s_[:, y : y + patch.shape[0], x : x + patch.shape[1]]
            batch[i][region] = (patch.transpose(2, 0, 1) - mean[region]) * np.float32(
                transform.scale
            )

        workers.map(write_window, range(batch_size), math.prod(shape))
        return batch, np.array([window.label for window in windows], np.float32)

    return map(build_batch, iterate_batch_positions(batch_size, start, shard))


def check_sampling(crop_size: int, context_pad: int, fg_fraction: float) -> None:
    """Raise `DataError` unless the window sampling settings are valid."""
    if crop_size < 1:
        raise DataError("the transform must set crop_size, the size that windows are warped to")
    if not 0 <= 2 * context_pad < crop_size:
        raise DataError(
            f"context_pad {context_pad} must be at least 0 and below half of crop_size {crop_size}"
        )
    if not 0 <= fg_fraction <= 1:
        raise DataError(f"fg_fraction must be from 0 to 1, not {fg_fraction}")


def _partition_windows(
    source: FilePath, window_file: WindowFile, fg_threshold: float, bg_threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    label_column = Window._fields.index("label")
    is_fg = window_file.overlaps >= np.float32(fg_threshold)
    foreground = window_file.windows[is_fg]
    background = window_file.windows[~is_fg & (window_file.overlaps < np.float32(bg_threshold))]
    background[:, label_column] = 0
    if not len(foreground):
        raise DataError(f"{source}: no window's overlap reaches fg_threshold {fg_threshold:g}")
    if not len(background):
        raise DataError(f"{source}: no window's overlap is below bg_threshold {bg_threshold:g}")
    if (lowest := Window(*foreground[foreground[:, label_column].argmin()])).label < 1:
        raise DataError(f"{source}:{lowest.line}: a foreground window needs a label above 0")
    return background, foreground


def _crop_mean(transform: Transform, shape: tuple[int, int, int]) -> np.ndarray:
    mean, size = transform.offset, transform.crop_size
    if len(mean) not in (1, shape[0]) or (transform.has_mean_image and min(mean.shape[1:]) < size):
        raise DataError(f"the mean shape {mean.shape} does not cover the window shape {shape}")
    if transform.has_mean_image:
        y, x = ((extent - size) // 2 for extent in mean.shape[1:])
        mean = mean[:, y : y + size, x : x + size]
    return np.broadcast_to(mean, shape)


def _warp_window(
    image: np.ndarray, window: Window, size: int, pad: int, square: bool, flip: bool
) -> tuple[np.ndarray, int, int]:
    """Return a window clipped to the image and resized, and its (y, x) offset in the output."""
    rows, columns = (window.y1, window.y2), (window.x1, window.x2)
    is_expanded = pad > 0 or square
    if is_expanded:
        # In float32, as in Caffe, because the results are rounded to pixels.
        half_sizes = [np.float32(last - first + 1) / 2 for first, last in (rows, columns)]
        context_scale = np.float32(size) / np.float32(size - 2 * pad)
        radii = [
            (max(half_sizes) if square else half_size) * context_scale for half_size in half_sizes
        ]
        rows, columns = (
            (
                _round_half_away_from_zero(first + half_size - radius),
                _round_half_away_from_zero(first + half_size + radius),
            )
            for (first, _), half_size, radius in zip(
                (rows, columns), half_sizes, radii, strict=True
            )
        )
    height, width = image.shape[:2]
    for (first, last), extent in ((rows, height), (columns, width)):
        clipped_span = min(last, extent - 1) - max(first, 0)
        if clipped_span < 0 or (not is_expanded and clipped_span < last - first):
            raise DataError(f"the window {window[3:]} is outside the image, {width} x {height}")
    row_slice, y, new_height = _clip_axis(*rows, height, size, False)
    column_slice, x, new_width = _clip_axis(*columns, width, size, flip)
    patch = images.resize_image(image[row_slice, column_slice], (new_height, new_width))
    return patch[:, ::-1] if flip else patch, y, x


def _clip_axis(first: int, last: int, extent: int, size: int, flip: bool) -> tuple[slice, int, int]:
    """Clip one axis to the image. Returns the input slice, output offset and output length."""
    before, after = max(0, -first), max(0, last - extent + 1)
    scale = np.float32(size) / np.float32(last - first + 1)
    offset = min(_round_half_away_from_zero((after if flip else before) * scale), size - 1)
    length = _round_half_away_from_zero((last - first + 1 - before - after) * scale)
    return slice(first + before, last - after + 1), offset, max(1, min(length, size - offset))


def _round_half_away_from_zero(value: np.floating) -> int:
    """Round halves away from zero, as C does."""
    return int(float(value) + math.copysign(0.5, value))
