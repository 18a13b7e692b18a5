"""PriorBox, from SSD: the anchor boxes of one feature map."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from jcaffe.layers.forks.boxes import compute_cell_coordinates
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.windows import ConvolutionParameter
from jcaffe.registry import Arrays, Blobs, Evidence, layer, name_default_engine
from jcaffe.schema import UInt, config, field

Box = tuple[float, float, float, float]


@config("prior_box_param")
class PriorBoxParameter:
    min_size: tuple[float, ...] = ()
    max_size: tuple[float, ...] = ()
    aspect_ratio: tuple[float, ...] = ()
    flip: bool = True
    clip: bool | None = field(None, proto_default=False)  # Absent, the engine decides.
    variance: tuple[float, ...] = ()
    img_size: UInt | None = None
    img_h: UInt | None = None
    img_w: UInt | None = None
    step: float | None = None
    step_h: float | None = None
    step_w: float | None = None
    offset: float = 0.5
    denser_prior_boxes: bool = False  # TextBoxes++'s field.
    # PriorBoxClustered's fields, which OpenCV takes on PriorBox too.
    width: tuple[float, ...] = ()
    height: tuple[float, ...] = ()


def get_explicit_sizes(cfg: PriorBoxParameter) -> list[tuple[float, float]]:
    """Return the pairs of ``width`` and ``height``."""
    if not 0 < len(cfg.width) == len(cfg.height):
        raise ValueError("width and height must each be given once for every box")
    if not all(0 < size < math.inf for size in (*cfg.width, *cfg.height)):
        raise ValueError("every width and height must be positive")
    return list(zip(cfg.width, cfg.height, strict=True))


def compute_box_sizes(cfg: PriorBoxParameter, truncate: bool = False) -> list[tuple[float, float]]:
    """The width and height of each box at one position. ``truncate`` casts the sizes to int."""
    if cfg.width or cfg.height:
        if cfg.min_size or cfg.max_size or cfg.aspect_ratio:
            raise ValueError("width and height exclude min_size, max_size and aspect_ratio")
        return get_explicit_sizes(cfg)
    if not cfg.min_size or not all(0 < size < math.inf for size in (*cfg.min_size, *cfg.max_size)):
        raise ValueError("min_size must be given, and every size must be positive")
    if len(cfg.max_size) not in (0, len(cfg.min_size)):
        raise ValueError("max_size must be given once for each min_size, or not at all")
    if not all(low < high for low, high in zip(cfg.min_size, cfg.max_size, strict=False)):
        raise ValueError("each max_size must be above its min_size")
    ratios = [1.0]
    for ratio in cfg.aspect_ratio:
        if not ratio > 0:
            raise ValueError(f"aspect_ratio must be positive, not {ratio}")
        if all(abs(ratio - known) >= 1e-6 for known in ratios):
            ratios += [ratio, 1 / ratio] if cfg.flip else [ratio]

    min_sizes, max_sizes = (
        [size // 1 if truncate else size for size in sizes]
        for sizes in (cfg.min_size, cfg.max_size)
    )
    if 0 in min_sizes:
        raise ValueError(
            f"min_size {min(cfg.min_size)} truncates to 0 pixels; "
            'the engine "opencv" keeps fractions'
        )
    sizes: list[tuple[float, float]] = []
    for i, side in enumerate(min_sizes):
        sizes.append((side, side))
        if max_sizes:
            middle = math.sqrt(side * max_sizes[i])
            sizes.append((middle, middle))
        sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
    return sizes


def get_size_pair(cfg: PriorBoxParameter, shared: str, h: str, w: str) -> Any:
    """Return (height, width) from the field ``shared``, or ``h`` and ``w``; None if unset."""
    value, pair = getattr(cfg, shared), (getattr(cfg, h), getattr(cfg, w))
    if pair == (None, None):
        if value is None:
            return None
        pair = (value, value)
    elif value is not None or None in pair:
        raise ValueError(f"give either {shared}, or both {h} and {w}")
    if not min(pair) > 0:
        raise ValueError(f"{shared}, {h} and {w} must be positive")
    return pair


def create_centred_box(width: float, height: float, x: float = 0, y: float = 0) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def create_fractional_boxes(cfg: PriorBoxParameter) -> list[Box]:
    """The boxes around one position, in pixels."""
    return [create_centred_box(*size) for size in compute_box_sizes(cfg)]


def create_explicit_boxes(cfg: PriorBoxParameter) -> list[Box]:
    return [create_centred_box(*size) for size in get_explicit_sizes(cfg)]


def create_truncated_boxes(cfg: PriorBoxParameter) -> list[Box]:
    return [create_centred_box(*size) for size in compute_box_sizes(cfg, truncate=True)]


def create_dense_boxes(cfg: PriorBoxParameter) -> list[Box]:
    if cfg.max_size or cfg.aspect_ratio or cfg.width:
        raise ValueError("FaceBoxes' priors are squares: no max_size, aspect_ratio or width")
    boxes = []
    for side, _ in compute_box_sizes(cfg):
        shifts = {32: (-16, -8, 0, 8), 64: (-16, 0)}.get(int(side), (0,))
        positions = itertools.product(shifts, repeat=2)
        boxes += [create_centred_box(int(side) - 1, int(side) - 1, dx, dy) for dy, dx in positions]
    return boxes


def compute_grid_sizes(cfg: PriorBoxParameter, x: Arrays) -> tuple[tuple[Any, Any], ...]:
    """Three pairs of height and width: the feature map's, the image's and one step's."""
    if len(cfg.variance) not in (0, 1, 4) or any(value <= 0 for value in cfg.variance):
        raise ValueError("variance must be positive, and given once or four times")
    rows, columns = get_image_shape(x[0])[2:]
    height, width = get_size_pair(cfg, "img_size", "img_h", "img_w") or get_image_shape(x[1])[2:]
    steps = get_size_pair(cfg, "step", "step_h", "step_w") or (height / rows, width / columns)
    return (rows, columns), (height, width), steps


def tile_boxes(cfg: PriorBoxParameter, x: Arrays, cell_boxes: list[Box]) -> np.ndarray:
    """Return the top: ``cell_boxes`` at each position. It is a constant, computed in NumPy."""
    (rows, columns), (height, width), steps = compute_grid_sizes(cfg, x)
    centres = (compute_cell_coordinates(rows, columns) + cfg.offset) * np.array(
        [steps[1], steps[0]] * 2
    )
    corners = np.array(cell_boxes)
    if cfg.denser_prior_boxes:  # Each box is followed by a copy on its cell's lower edge.
        lower = corners + np.array([0, 1, 0, 1]) * (1 - cfg.offset) * steps[0]
        corners = np.hstack([corners, lower]).reshape(-1, 4)
    boxes = (centres + corners) / np.array([width, height] * 2)
    if cfg.clip:
        boxes = boxes.clip(0, 1)
    top = np.stack([boxes, np.broadcast_to(cfg.variance or 0.1, boxes.shape)])
    return top.reshape(1, 2, -1).astype(jnp.promote_types(x[0].dtype, jnp.float32))


def infer_shapes(
    create_boxes: Callable[[PriorBoxParameter], list[Box]], cfg: PriorBoxParameter, x: Arrays
) -> list[tuple[int, ...]]:
    boxes_per_cell = len(create_boxes(cfg)) * (1 + cfg.denser_prior_boxes)
    return [(1, 2, 4 * math.prod(compute_grid_sizes(cfg, x)[0]) * boxes_per_cell)]


def select_engine(evidence: Evidence) -> None:
    """Reject SSD's priors if the convolutions that predict the offsets expect a denser fork's.

    A count does not identify the fork: ports of FaceBoxes order the same priors differently.
    """
    net, spec, cfg = evidence.net, evidence.spec, evidence.spec.get_block(PriorBoxParameter)
    # DetectionOutput compares the counts itself.
    if "DetectionOutput" in net.types or cfg.denser_prior_boxes or not spec.bottom:
        return
    channel_counts = {
        head.get_block(ConvolutionParameter).num_output
        for head in net.find_readers(spec.bottom[0])
        if head.type == "Convolution"
        and any(reader.type == "Permute" for top in head.top for reader in net.find_readers(top))
    }
    prior_count = len(compute_box_sizes(cfg))
    denser_counts = {2 * prior_count}
    if not (cfg.max_size or cfg.aspect_ratio or cfg.width):
        denser_counts.add(len(create_dense_boxes(cfg)))
    if 4 * prior_count not in channel_counts and any(
        4 * n in channel_counts for n in denser_counts
    ):
        raise evidence.create_ambiguity_error(
            f'the convolutions on "{spec.bottom[0]}" predict more priors than SSD\'s {prior_count}',
            faceboxes="FaceBoxes",
            textboxes="TextBoxes",
            whole_pixels="SSD",
        )


def clip_by_default(cfg: PriorBoxParameter, x: Arrays) -> PriorBoxParameter:
    return dataclasses.replace(cfg, clip=cfg.clip is not False)


DECLARED: dict[str, Any] = {"config": PriorBoxParameter, "bottoms": 2, "differentiable": False}
DECLARED |= {"ignores_ties": True}


@layer(
    "PriorBox",
    **DECLARED,
    shapes=partial(infer_shapes, create_truncated_boxes),
    select_engine=select_engine,
)
def prior_box(cfg: PriorBoxParameter, params: Blobs, x: Arrays) -> np.ndarray:
    """(1, 2, 4P): P boxes as (xmin, ymin, xmax, ymax) divided by the image size, then variances.

    Only the shapes of the bottoms are read: the feature map's, then the image's.
    ``min_size`` and ``max_size`` are truncated to integers, and ``clip`` is false by default.
    ``denser_prior_boxes`` repeats each box on the lower edge of its cell. As in OpenCV, lists of
    ``width`` and ``height`` may replace the sizes and ratios.
    """
    return tile_boxes(cfg, x, create_truncated_boxes(cfg))


name_default_engine("PriorBox", "whole_pixels")


@layer(
    "PriorBox",
    **DECLARED,
    shapes=partial(infer_shapes, create_fractional_boxes),
    setup=clip_by_default,
    engine="opencv",
)
def opencv_prior_box(cfg: PriorBoxParameter, params: Blobs, x: Arrays) -> np.ndarray:
    """OpenCV's priors: the sizes keep their fractions, and ``clip`` is true by default."""
    return tile_boxes(cfg, x, create_fractional_boxes(cfg))


@layer("PriorBox", **DECLARED, shapes=partial(infer_shapes, create_dense_boxes), engine="faceboxes")
def dense_prior_box(cfg: PriorBoxParameter, params: Blobs, x: Arrays) -> np.ndarray:
    """FaceBoxes' squares: one pixel smaller, with sixteen of size 32 and four of size 64."""
    return tile_boxes(cfg, x, create_dense_boxes(cfg))


@layer(
    "PriorBox",
    **DECLARED,
    shapes=partial(infer_shapes, create_fractional_boxes),
    engine="textboxes",
)
def text_prior_box(cfg: PriorBoxParameter, params: Blobs, x: Arrays) -> np.ndarray:
    """TextBoxes' priors: OpenCV's, with every box repeated on the lower edge of its cell."""
    return tile_boxes(cfg, x, create_fractional_boxes(cfg))


@text_prior_box.def_setup
def enable_denser_boxes(cfg: PriorBoxParameter, x: Arrays) -> PriorBoxParameter:
    return dataclasses.replace(clip_by_default(cfg, x), denser_prior_boxes=True)


@layer("PriorBoxClustered", **DECLARED, shapes=partial(infer_shapes, create_explicit_boxes))
def clustered_prior_box(cfg: PriorBoxParameter, params: Blobs, x: Arrays) -> np.ndarray:
    """PriorBox with a box for each ``width`` and ``height``. As in its fork, the other sizes and
    the ratios are ignored.
    """
    return tile_boxes(cfg, x, create_explicit_boxes(cfg))


for variant in (prior_box, opencv_prior_box, dense_prior_box, text_prior_box, clustered_prior_box):
    variant.def_numpy_forward(variant.forward)
