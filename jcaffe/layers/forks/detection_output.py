"""DetectionOutput, from SSD: decodes boxes against their priors and applies suppression."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import jax
import numpy as np

from jcaffe.layers.forks.array_ops import find_top_scores, get_namespace
from jcaffe.layers.forks.boxes import apply_box_offsets
from jcaffe.layers.forks.suppression import (
    Suppression,
    find_detection_padding,
    suppress_boxes,
    tabulate_detections,
    take_rows,
)
from jcaffe.registry import Arrays, Blobs, layer
from jcaffe.schema import Enum, UInt, config, message

CodeType = Annotated[Literal["CORNER", "CENTER_SIZE", "CORNER_SIZE"], Enum("CodeType", (1, 2, 3))]


@message
class NonMaximumSuppressionParameter:
    nms_threshold: float = 0.3
    top_k: int = -1
    eta: float = 1.0


@message
class SaveOutputParameter:
    output_directory: str = ""
    output_name_prefix: str = ""
    output_format: str = ""
    label_map_file: str = ""
    name_size_file: str = ""
    num_test_image: UInt = 0


@config("detection_output_param")
class DetectionOutputParameter:
    num_classes: UInt = 0
    share_location: bool = True
    background_label_id: int = 0
    nms_param: NonMaximumSuppressionParameter | None = None
    code_type: CodeType = "CORNER"
    variance_encoded_in_target: bool = False
    keep_top_k: int = -1
    confidence_threshold: float | None = None
    save_output_param: SaveOutputParameter | None = None
    visualize: bool = False
    visualize_threshold: float = 0.6
    save_file: str = ""
    clip: bool = False  # OpenCV's field: boxes are clipped to the image before they are compared.
    objectness_score: float = 0.01  # RefineDet's field.
    use_polygon: bool | None = None  # TextBoxes++'s field.

    @property
    def coordinate_count(self) -> int:
        """The number of coordinates per detection: a box, and an optional quadrilateral."""
        return 12 if self.use_polygon else 4

    @property
    def nms(self) -> NonMaximumSuppressionParameter:
        return self.nms_param or NonMaximumSuppressionParameter()


def decode_boxes(
    cfg: DetectionOutputParameter, offsets: jax.Array, priors: jax.Array, variances: jax.Array
) -> jax.Array:
    """Decode (..., 4) ``offsets`` relative to ``priors``."""
    if not cfg.variance_encoded_in_target:
        offsets = offsets * variances
    if cfg.code_type == "CORNER":
        return priors + offsets
    if cfg.code_type == "CORNER_SIZE":
        return priors + offsets * get_namespace(priors).tile(priors[..., 2:] - priors[..., :2], 2)
    return apply_box_offsets(priors, offsets)


def decode_quadrilaterals(offsets: jax.Array, priors: jax.Array, variances: jax.Array) -> jax.Array:
    """(..., 8) corners, moved from those of the priors: clockwise from the top left."""
    units = variances[..., :2] * (priors[..., 2:] - priors[..., :2])
    return priors[..., [0, 1, 2, 1, 2, 3, 0, 3]] + offsets * get_namespace(units).tile(units, 4)


def rank_candidates(cfg: DetectionOutputParameter, scores: Any) -> tuple[Any, Any, Any]:
    """The score, class and prior of each candidate, best first, from (N, P, classes) scores."""
    xp, (n, count, _) = get_namespace(scores), scores.shape
    labels = [i for i in range(cfg.num_classes) if i != cfg.background_label_id]
    threshold = -np.inf if cfg.confidence_threshold is None else cfg.confidence_threshold
    if not (labels and cfg.nms.top_k):
        labels, threshold = [0], np.inf
    scores = scores.swapaxes(1, 2)[:, np.array(labels)]
    top_k = cfg.nms.top_k if cfg.nms.top_k > 0 else count
    scores, priors = find_top_scores(scores, top_k, threshold)
    width = scores.shape[2]
    scores, order = find_top_scores(scores.reshape(n, -1), len(labels) * width)
    return scores, xp.asarray(labels)[order // width], take_rows(priors.reshape(n, -1), order)


def detect_objects(cfg: DetectionOutputParameter, x: tuple[Any, ...]) -> tuple[Any, Any]:
    """Each image's rows of class, score and box, best first, as (N, capacity, W); and counts."""
    xp, n, count = get_namespace(*x), len(x[0]), count_priors(cfg, x)
    x, images = tuple(map(xp.asarray, x)), np.arange(n)[:, None]
    scores, refinements = x[1].reshape(n, count, -1), get_refinement_bottoms(x)
    if refinements:
        is_background = refinements[0].reshape(n, count, 2)[..., 1:] < cfg.objectness_score
        scores = xp.where(is_background, np.arange(cfg.num_classes) == 0, scores)
    scores, labels, indices = rank_candidates(cfg, scores)

    offsets = x[0].reshape(n, count, -1, cfg.coordinate_count)
    offsets = offsets[images, indices, 0 if cfg.share_location else labels]
    priors, variances = x[2][0].reshape(2, count, 4)[:, indices]
    if len(refinements) == 2:
        refinement_offsets = take_rows(refinements[1].reshape(n, count, 4), indices)
        priors = decode_boxes(cfg, refinement_offsets, priors, variances)
    boxes = decode_boxes(cfg, offsets[..., :4], priors, variances)
    if cfg.clip:
        boxes = boxes.clip(0, 1)
    settings = Suppression(cfg.nms.nms_threshold, cfg.nms.eta, cfg.keep_top_k)
    kept, counts = suppress_boxes(settings, scores, boxes, labels)

    columns = [labels[..., None].astype(scores.dtype), scores[..., None], boxes]
    if cfg.use_polygon:
        columns.append(decode_quadrilaterals(offsets[..., 4:], priors, variances))
    return take_rows(xp.concatenate(columns, axis=-1), kept), counts


def get_refinement_bottoms(x: tuple[Any, ...]) -> tuple[Any, ...]:
    """RefineDet's two further bottoms. In SSD, a fourth bottom is an image to draw on."""
    return () if len(x) == 4 and x[3].ndim == 4 else x[3:]


def _format_mismatch_hint(quantity: str, actual_size: int, count: int, size: int) -> str:
    if quantity == "scores":
        return (
            f". Those fit num_classes {actual_size // count}"
            if count and not actual_size % count
            else ""
        )
    return (actual_size > count * size) * (
        '. FaceBoxes and TextBoxes have more priors: choose the engine "faceboxes" or "textboxes" '
        "for PriorBox, with engines= or --engine"
    )


def count_priors(cfg: DetectionOutputParameter, x: tuple[Any, ...]) -> int:
    """Return the prior count P, and validate the shapes of the bottoms against it."""
    offsets, scores, priors = (bottom.shape for bottom in x[:3])
    if len(priors) < 3 or priors[1] != 2 or math.prod(priors[2:]) % 4:
        raise ValueError("the third bottom must hold priors and variances, as (1, 2, 4P)")
    if not offsets or offsets[:1] != scores[:1]:
        raise ValueError("the first two bottoms must have the same batch size")
    count = math.prod(priors[2:]) // 4
    offsets_per_prior = cfg.coordinate_count * (1 if cfg.share_location else cfg.num_classes)
    for shape, size, quantity in (
        (offsets, offsets_per_prior, "offsets"),
        (scores, cfg.num_classes, "scores"),
    ):
        if (actual_size := math.prod(shape[1:])) != count * size:
            raise ValueError(
                f"{count} priors and num_classes {cfg.num_classes} need {count * size} {quantity} "
                f"for each image, not {actual_size}"
                f"{_format_mismatch_hint(quantity, actual_size, count, size)}"
            )
    for bottom, size in zip(get_refinement_bottoms(x), (2, 4), strict=False):
        if bottom.shape[:1] != offsets[:1] or math.prod(bottom.shape[1:]) != count * size:
            raise ValueError("RefineDet's bottoms need 2 scores and 4 offsets for each prior")
    return count


@layer(
    "DetectionOutput",
    config=DetectionOutputParameter,
    bottoms=(3, 5),
    accepts_numpy=True,
    differentiable=False,
    padding=find_detection_padding,
    ignores_ties=True,
)
def detection_output(cfg: DetectionOutputParameter, params: Blobs, x: Arrays) -> jax.Array:
    """(1, 1, K, 7) rows of image, class, score, xmin, ymin, xmax and ymax. K varies with the data.

    The bottoms are offsets (N, 4P), scores (N, P * classes) and PriorBox's (1, 2, 4P). RefineDet
    adds its first stage's scores (N, 2P) and offsets (N, 4P). With TextBoxes++'s ``use_polygon`` a
    prior has 12 offsets, and a row ends with the x and y of a quadrilateral's four corners.
    """
    rows, counts = detect_objects(cfg, x)
    xp = get_namespace(rows)
    classes = xp.where(np.arange(rows.shape[1]) < counts[:, None], rows[..., 0], np.inf)
    return tabulate_detections(take_rows(rows, xp.argsort(classes, axis=1, stable=True)), counts)


@detection_output.def_setup
def setup(
    cfg: DetectionOutputParameter, x: tuple[jax.Array, ...], *, warn: Callable[[str], None]
) -> None:
    if cfg.num_classes < 1:
        raise ValueError("num_classes must be given, and positive")
    if not cfg.nms.nms_threshold >= 0:
        raise ValueError(f"nms_threshold must not be negative, but is {cfg.nms.nms_threshold}")
    if not 0 < cfg.nms.eta <= 1:
        raise ValueError(f"eta must be above 0 and at most 1, not {cfg.nms.eta}")
    if cfg.use_polygon is False:
        raise ValueError(
            "use_polygon: false selects TextBoxes++'s rotated boxes, which are not supported"
        )
    if cfg.use_polygon and (cfg.code_type != "CENTER_SIZE" or cfg.variance_encoded_in_target):
        raise ValueError("use_polygon needs code_type CENTER_SIZE, with the variances not encoded")
    if cfg.visualize or (cfg.save_output_param and cfg.save_output_param.output_directory):
        warn(
            "the detections are in the top only: jcaffe neither writes save_output_param's files "
            "nor opens visualize's window"
        )


@detection_output.def_shapes
def infer_shapes(cfg: DetectionOutputParameter, x: tuple[jax.Array, ...]) -> list[tuple[int, ...]]:
    count_priors(cfg, x)
    return [(1, 1, 1, 3 + cfg.coordinate_count)]
