"""YoloDetectionOutput and Yolov3DetectionOutput, from MobileNet-YOLO.

A bottom is (N, B * (5 + classes), H, W): for each of B anchors in each cell, the box's x, y, width
and height, its objectness, and a score for each class. The top is like DetectionOutput's, with
classes counted from 1 and the best box first.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jcaffe.layers.forks.array_ops import get_namespace
from jcaffe.layers.forks.images import get_image_shape
from jcaffe.layers.forks.suppression import (
    Suppression,
    find_detection_padding,
    select_boxes,
    tabulate_detections,
)
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import UInt, config


@config("yolo_detection_output_param")
class YoloDetectionOutputParameter:
    num_classes: UInt = 20
    num_box: UInt = 5
    confidence_threshold: float = 0.01
    nms_threshold: float = 0.45
    biases: tuple[float, ...] = ()
    # These change nothing in the fork either.
    side: UInt = 13
    coords: UInt = 4
    label_map_file: str = ""


@config("yolov3_detection_output_param")
class Yolov3DetectionOutputParameter:
    num_classes: UInt = 20
    num_box: UInt = 3
    confidence_threshold: float = 0.01
    nms_threshold: float = 0.45
    biases: tuple[float, ...] = ()
    anchors_scale: tuple[UInt, ...] = ()
    mask_group_num: UInt = 2
    mask: tuple[UInt, ...] = ()


YoloConfig = YoloDetectionOutputParameter | Yolov3DetectionOutputParameter


def get_anchors(cfg: YoloConfig, bottom: int) -> np.ndarray:
    """(B, 2): the width and height of one bottom's anchors, in cells."""
    sizes = np.array(cfg.biases[: len(cfg.biases) // 2 * 2], np.float32).reshape(-1, 2)
    if isinstance(cfg, YoloDetectionOutputParameter):
        selected, scale = tuple(range(cfg.num_box)), 1
    else:
        selected = cfg.mask[bottom * (len(cfg.mask) // cfg.mask_group_num) :][: cfg.num_box]
        scale = cfg.anchors_scale[bottom]
        if len(selected) < cfg.num_box:
            raise ValueError(f"mask must name num_box {cfg.num_box} anchors for each bottom")
    if max(selected) >= len(sizes):
        raise ValueError(f"biases must hold a width and a height for {max(selected) + 1} anchors")
    return sizes[list(selected)] / scale


def compute_sigmoid(x: Any) -> Any:
    return 1 / (1 + get_namespace(x).exp(-x))


def decode_grid(cfg: YoloConfig, bottom: int, x: Any) -> Any:
    """(N, H * W * B, 6) rows of class, score and box, from one bottom."""
    xp, (n, _, h, w) = get_namespace(x), x.shape
    grid = x.reshape(n, cfg.num_box, 5 + cfg.num_classes, h, w)
    classes = grid[:, :, 5:]
    best = classes.max(axis=2, keepdims=True)
    # This is `argmax + 1`, which both NumPy and XLA compute far more slowly along an inner axis.
    reversed_indices = np.arange(cfg.num_classes, 0, -1).astype(np.min_scalar_type(cfg.num_classes))
    first = ((classes == best) * reversed_indices[:, None, None]).max(axis=2, keepdims=True)
    labels = cfg.num_classes + 1 - first.astype(x.dtype)
    if isinstance(cfg, YoloDetectionOutputParameter):
        probability = 1 / xp.exp(classes - best).sum(axis=2, keepdims=True)
    else:  # The other classes' boxes would all be suppressed.
        probability = compute_sigmoid(best)
    grid_size = np.array([w, h], x.dtype)[:, None, None]
    centres = (np.indices((h, w), x.dtype)[::-1] + compute_sigmoid(grid[:, :, :2])) / grid_size
    half_sizes = xp.exp(grid[:, :, 2:4]) * get_anchors(cfg, bottom)[..., None, None] / grid_size / 2
    columns = [
        labels,
        compute_sigmoid(grid[:, :, 4:5]) * probability,
        centres - half_sizes,
        centres + half_sizes,
    ]
    return xp.concatenate(columns, axis=2).transpose(0, 3, 4, 1, 2).reshape(n, -1, 6)


def detect_objects(cfg: YoloConfig, x: Arrays, compare: Callable[[Any, float], Any]) -> jax.Array:
    """The top, of the boxes for which ``compare(score, confidence_threshold)``.

    Unlike in SSD, a box suppresses those of other classes too, and so does an equal overlap.
    """
    infer_shapes(cfg, x)
    xp = get_namespace(x[0])
    rows = xp.concatenate([decode_grid(cfg, i, bottom) for i, bottom in enumerate(x)], axis=1)
    scores = xp.where(compare(rows[..., 1], cfg.confidence_threshold), rows[..., 1], -np.inf)
    threshold = float(np.nextafter(np.float32(cfg.nms_threshold), -1)) if cfg.nms_threshold else -1
    return tabulate_detections(*select_boxes(Suppression(threshold), scores, rows[..., 2:], rows))


DECLARED: dict[str, Any] = {
    "accepts_numpy": True,
    "ignores_ties": True,
    "differentiable": False,
    "padding": find_detection_padding,
}


@layer("YoloDetectionOutput", config=YoloDetectionOutputParameter, bottoms=(1, 2), **DECLARED)
def yolo_detection_output(cfg: YoloDetectionOutputParameter, params: Blobs, x: Arrays) -> jax.Array:
    """YOLOv2's detections, (1, 1, K, 7). ``biases`` are the anchors' sizes in cells."""
    return detect_objects(cfg, x, operator.ge)


@layer(
    "Yolov3DetectionOutput", config=Yolov3DetectionOutputParameter, bottoms=(1, None), **DECLARED
)
def yolov3_detection_output(
    cfg: Yolov3DetectionOutputParameter, params: Blobs, x: Arrays
) -> jax.Array:
    """YOLOv3's detections, (1, 1, K, 7), from a bottom for each scale.

    ``biases`` are the anchors' sizes in pixels, ``mask`` assigns them to the bottoms, and
    ``anchors_scale`` is each bottom's stride in pixels.
    """
    return detect_objects(cfg, x, operator.gt)


@yolo_detection_output.def_shapes
@yolov3_detection_output.def_shapes
def infer_shapes(cfg: YoloConfig, x: tuple[Any, ...]) -> list[tuple[int, ...]]:
    if min(cfg.num_classes, cfg.num_box) < 1:
        raise ValueError("num_classes and num_box must be positive")
    if not 0 <= cfg.nms_threshold <= 1:
        raise ValueError(f"nms_threshold must be from 0 to 1, not {cfg.nms_threshold}")
    if isinstance(cfg, Yolov3DetectionOutputParameter):
        if cfg.mask_group_num != len(x):
            raise ValueError(f"mask_group_num {cfg.mask_group_num} must equal the bottom count")
        if len(cfg.anchors_scale) < len(x) or 0 in cfg.anchors_scale:
            raise ValueError("anchors_scale must be given for each bottom, and positive")
    channel_count = cfg.num_box * (5 + cfg.num_classes)
    for i, bottom in enumerate(x):
        if get_image_shape(bottom)[:2] != (x[0].shape[0], channel_count):
            raise ValueError(
                f"with num_box {cfg.num_box} and num_classes {cfg.num_classes}, the bottoms need "
                f"the same batch size and {channel_count} channels each"
            )
        get_anchors(cfg, i)
    return [(1, 1, 1, 7)]
