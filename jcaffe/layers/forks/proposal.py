"""Proposal, from PVANet: Faster R-CNN's region proposals, with no Python layer."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config


@config("proposal_param")
class ProposalParameter:
    feat_stride: UInt = 16
    base_size: UInt = 16
    min_size: UInt = 16
    ratio: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    pre_nms_topn: UInt = 6000
    post_nms_topn: UInt = 300
    nms_thresh: float = 0.7


def generate_anchors(cfg: ProposalParameter) -> np.ndarray:
    """(A, 4): the edges of the first cell's boxes, for each ratio and then each scale."""
    ratios = np.array(cfg.ratio, np.float32)
    # This rounds half up. py-faster-rcnn's Python layer rounds half to even.
    widths = np.floor(np.sqrt(cfg.base_size**2 / ratios) + 0.5)
    extents = np.stack([widths, np.floor(widths * ratios + 0.5)], axis=1)
    extents = (extents[:, None] * np.array(cfg.scale, np.float32)[:, None]).reshape(-1, 2)
    return (cfg.base_size + np.hstack([-extents, extents])) / 2


def get_info_columns(count: int) -> list[int]:
    """Return the columns of width, height and their scales in an image info of ``count`` values."""
    return [1, 0, 3 if count > 3 else 2, 2]


def clip_boxes(cfg: ProposalParameter, boxes: Any, info: Any) -> tuple[Any, Any]:
    """(N, P, 4) boxes clipped to their images, and whether each is then at least ``min_size``."""
    xp, columns = get_namespace(boxes), info[:, None, get_info_columns(info.shape[1])]
    size, scale = columns[..., :2], columns[..., 2:]
    # xmax and ymax are treated as inclusive, which adds a pixel to each box, as in training.
    boxes = xp.maximum(xp.minimum(boxes, xp.tile(size - 1, 2)), 0)
    is_large = boxes[..., 2:] - boxes[..., :2] + 1 >= cfg.min_size * scale
    return boxes, is_large[..., 0] & is_large[..., 1]


@layer(
    "Proposal",
    config=ProposalParameter,
    bottoms=3,
    tops=(1, 2),
    accepts_numpy=True,
    differentiable=False,
    padding=find_region_padding,
    ignores_ties=True,
)
def proposal(cfg: ProposalParameter, params: Blobs, x: Arrays, *, num_tops: int = 1) -> Arrays:
    """(R, 5) rows of image, xmin, ymin, xmax and ymax, then (R,) scores. R varies with the data.

    For A anchors, the bottoms are scores (N, 2A, H, W) with the background's first, offsets
    (N, 4A, H, W), and each image's height, width and scale. A fourth value is the width's own
    scale. A box under ``min_size`` times the scale scores 0. Of the best ``pre_nms_topn``, at most
    ``post_nms_topn`` remain after suppression.
    """
    infer_shapes(cfg, x)
    (n, _, h, w), base_anchors = x[0].shape, generate_anchors(cfg)
    # Each of the 4 coordinates is contiguous in memory, so that NumPy's inner loops are long.
    cells = compute_cell_coordinates(h, w).reshape(-1, 4).T.copy() * cfg.feat_stride
    grid = (cells[..., None] + base_anchors.T[:, None]).astype(x[1].dtype, "C").reshape(4, -1).T
    scores = x[0][:, len(base_anchors) :].transpose(0, 2, 3, 1).reshape(n, -1)
    offsets = x[1].reshape(n, -1, 4, h * w).transpose(0, 2, 3, 1).reshape(n, 4, -1).swapaxes(1, 2)
    boxes, is_large = clip_boxes(cfg, apply_box_offsets(grid, offsets), x[2].reshape(n, -1))
    scores = scores * is_large
    rows = get_namespace(boxes).concatenate([boxes, scores[..., None]], axis=-1)
    settings = Suppression(cfg.nms_thresh, max_count=cfg.post_nms_topn)
    rows = join_images(
        *select_boxes(settings, scores, boxes + INCLUSIVE_CORNER_OFFSET, rows, cfg.pre_nms_topn)
    )
    return (rows[:, :5], rows[:, 5])[:num_tops]


@proposal.def_shapes
def infer_shapes(cfg: ProposalParameter, x: tuple[Any, ...], *, num_tops: int = 1) -> list[Any]:
    if not (cfg.ratio and cfg.scale and all(0 < v < math.inf for v in (*cfg.ratio, *cfg.scale))):
        raise ValueError("ratio and scale must be given, and positive")
    if min(cfg.feat_stride, cfg.base_size, cfg.pre_nms_topn, cfg.post_nms_topn) < 1:
        raise ValueError("feat_stride, base_size, pre_nms_topn and post_nms_topn must be positive")
    if not cfg.nms_thresh >= 0:
        raise ValueError(f"nms_thresh must not be negative, but is {cfg.nms_thresh}")
    (n, _, h, w), count = get_image_shape(x[0]), len(cfg.ratio) * len(cfg.scale)
    scores, offsets = (n, 2 * count, h, w), (n, 4 * count, h, w)
    if (x[0].shape, x[1].shape) != (scores, offsets):
        raise ValueError(
            f"ratio and scale make {count} anchors, which need scores of {scores} and offsets of "
            f"{offsets}"
        )
    is_one_list = n == 1 and x[2].shape[:1] == (x[2].size,)
    if x[2].size < 3 * n or not (is_one_list or x[2].shape[0] == n):
        raise ValueError("the third bottom must hold each image's height, width and scale")
    return [(n * cfg.post_nms_topn, 5), (n * cfg.post_nms_topn,)][:num_tops]


@proposal.def_example
def create_example(cfg: ProposalParameter, key: jax.Array, x: Arrays) -> Arrays:
    n, _, h, w = x[0].shape
    info = jnp.ones((n, x[2].size // n)).at[:, :2].set(jnp.array([h, w]) * cfg.feat_stride)
    return x[0], x[1], info.reshape(x[2].shape)
