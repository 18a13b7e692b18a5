"""BoxOutput and DecodeBBox, from MS-CNN and Cascade R-CNN: region proposal and refinement."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jcaffe.layers.axes import get_item_axes
from jcaffe.layers.forks.array_ops import get_namespace
from jcaffe.layers.forks.boxes import (
    INCLUSIVE_CORNER_OFFSET,
    apply_box_offsets,
    compute_cell_coordinates,
)
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.forks.suppression import (
    Suppression,
    find_region_padding,
    join_images,
    select_boxes,
)
from jcaffe.layers.precision import promote_to_float32
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config

# The one row of each top where no image has a box.
PLACEHOLDER_ROWS = np.array([[0, 1, 1, 10, 10]], np.float32), np.zeros((1, 6), np.float32)


@config("box_output_param")
class BoxOutputParameter:
    fg_thr: float = 0.0
    iou_thr: float = 0.5
    nms_type: str = "IOU"
    field_h: tuple[UInt, ...] = ()
    field_w: tuple[UInt, ...] = ()
    downsample_rate: tuple[UInt, ...] = ()
    field_whr: float = 2.0
    field_xyr: float = 2.0
    max_nms_num: UInt = 0
    max_post_nms_num: UInt = 0
    min_size: float = 15.0

    @property
    def offset_limits(self) -> np.ndarray:
        """The maximum magnitude of each of the four offsets."""
        return np.repeat(np.array([1 / self.field_xyr, math.log(self.field_whr)], np.float32), 2)

    def get_base_box(self, i: int) -> np.ndarray:
        """The box of bottom ``i`` that belongs to its first cell."""
        extents = np.array([self.field_w[i], self.field_h[i]], np.float32)
        return (self.downsample_rate[i] + np.hstack([-extents, extents])) / 2


@config("bbox_reg_param")
class BBoxRegParameter:
    bbox_mean: tuple[float, ...] = ()
    bbox_std: tuple[float, ...] = ()
    cls_aware: bool = True  # Only the fork's training layers read it.

    def denormalize_offsets(self, offsets: Any) -> Any:
        """Undo the standardisation of ``offsets``, if ``bbox_mean`` and ``bbox_std`` are set."""
        if not (self.bbox_mean and self.bbox_std):
            return offsets
        if (len(self.bbox_mean), len(self.bbox_std)) != (4, 4):
            raise ValueError("bbox_mean and bbox_std must each be given four times")
        return offsets * np.array(self.bbox_std, np.float32) + np.array(self.bbox_mean, np.float32)


BoxOutputConfig = tuple[BoxOutputParameter, BBoxRegParameter]


def decode_candidates(cfg: BoxOutputConfig, i: int, maps: Any) -> Any:
    """(N, H * W, 5) rows of box and score for bottom ``i``. A rejected box scores -inf."""
    (output_cfg, regression), (n, c, h, w), xp = cfg, maps.shape, get_namespace(maps)
    maps, rate = maps.reshape(n, c, h * w), output_cfg.downsample_rate[i]
    scores = maps[:, 1:-4].max(axis=1) - maps[:, 0]
    fields = (
        compute_cell_coordinates(h, w).reshape(-1, 4) * rate + output_cfg.get_base_box(i)
    ).astype(maps.dtype)
    offsets = regression.denormalize_offsets(maps[:, -4:].swapaxes(1, 2)).clip(
        -output_cfg.offset_limits, output_cfg.offset_limits
    )
    boxes = apply_box_offsets(fields, offsets)
    # A box is shifted into the image at the top and left, but clipped at the bottom and right.
    low = xp.maximum(boxes[..., :2], 0)
    extents = xp.minimum(boxes[..., 2:] - boxes[..., :2], np.array([w, h], maps.dtype) * rate - low)
    is_candidate = (scores >= output_cfg.fg_thr) & (extents >= output_cfg.min_size).all(axis=-1)
    scores = xp.where(is_candidate, scores, -np.inf)
    return xp.concatenate([low, low + extents, scores[..., None]], axis=-1)


@layer(
    "BoxOutput",
    config=(BoxOutputParameter, BBoxRegParameter),
    bottoms=(1, None),
    tops=(1, 2),
    accepts_numpy=True,
    differentiable=False,
    padding=find_region_padding,
    ignores_ties=True,
)
def box_output(cfg: BoxOutputConfig, params: Blobs, x: Arrays, *, num_tops: int = 1) -> Arrays:
    """(R, 5, 1, 1) rows of image, xmin, ymin, xmax and ymax; then (R, 6, 1, 1), with their scores.

    Each bottom is (N, classes + 4, H, W): at every cell, the classes' scores and the offsets of a
    box of ``field_w`` by ``field_h``. A box's score is its maximum class score minus the first,
    the background's. R varies with the data.
    """
    infer_shapes(cfg, x)
    output_cfg, xp = cfg[0], get_namespace(x[0])
    # The rows are reversed since, of equal scores, the last comes first.
    rows = xp.concatenate([decode_candidates(cfg, i, m) for i, m in enumerate(x)], axis=1)[:, ::-1]
    top_k, max_count = output_cfg.max_nms_num or -1, output_cfg.max_post_nms_num or -1
    settings = Suppression(output_cfg.iou_thr, max_count=max_count)
    rows = join_images(*select_boxes(settings, rows[..., 4], rows[..., :4], rows, top_k))
    is_placeholder = (rows[0, 0] < 0) & (xp.arange(len(rows)) == 0)[:, None]
    tops = zip((rows[:, :5], rows), PLACEHOLDER_ROWS[:num_tops], strict=False)
    return tuple(
        xp.where(is_placeholder, placeholder, top)[..., None, None] for top, placeholder in tops
    )


@box_output.def_shapes
def infer_shapes(cfg: BoxOutputConfig, x: tuple[Any, ...], *, num_tops: int = 1) -> list[Any]:
    output_cfg, regression = cfg
    regression.denormalize_offsets(np.zeros(4))
    lists = output_cfg.field_h, output_cfg.field_w, output_cfg.downsample_rate
    if any(len(values) != len(x) or min(values) < 1 for values in lists):
        raise ValueError("each bottom needs a positive field_h, field_w and downsample_rate")
    if output_cfg.nms_type != "IOU":
        raise ValueError(f'nms_type must be "IOU", not "{output_cfg.nms_type}"')
    if not (output_cfg.field_whr >= 1 and output_cfg.field_xyr > 0 and output_cfg.iou_thr >= 0):
        raise ValueError("field_whr must be 1 or more, field_xyr above 0, and iou_thr 0 or more")
    if len({get_image_shape(bottom)[:2] for bottom in x}) > 1 or x[0].shape[1] < 6:
        raise ValueError(
            "the bottoms need equal batch sizes, and equal counts of 6 or more channels"
        )
    return [(1, 5, 1, 1), (1, 6, 1, 1)][:num_tops]


@layer(
    "DecodeBBox",
    config=BBoxRegParameter,
    bottoms=2,
    labels=(1,),
    differentiable=False,
    mixed_axes=get_item_axes,
    ignores_ties=True,
)
def decode_bbox(cfg: BBoxRegParameter, params: Blobs, x: Arrays) -> jax.Array:
    """(R, 5, 1, 1): the second bottom's regions, moved by the last four of the first's 8 offsets.

    It is for the TEST phase: in training, the fork also drops some of the regions.
    """
    count = x[1].shape[0] if x[1].ndim else 0
    if [(b.shape[:1], math.prod(b.shape[1:])) for b in x] != [((count,), 8), ((count,), 5)]:
        raise ValueError("needs 8 offsets for each region, and then the regions' rows of 5 values")
    offsets, rows = (
        promote_to_float32(x[0]).reshape(count, 8),
        promote_to_float32(x[1]).reshape(count, 5),
    )
    boxes = (
        apply_box_offsets(
            rows[:, 1:] + INCLUSIVE_CORNER_OFFSET, cfg.denormalize_offsets(offsets[:, 4:])
        )
        - INCLUSIVE_CORNER_OFFSET
    )
    return jnp.hstack([rows[:, :1], boxes]).reshape(count, 5, 1, 1)


@decode_bbox.def_setup
def reject_training(cfg: BBoxRegParameter, x: Arrays, *, train: bool) -> None:
    if train:
        raise ValueError("it is implemented only for the TEST phase, where no region is dropped")
