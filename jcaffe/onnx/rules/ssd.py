"""DetectionOutput, through NonMaxSuppression."""

import numpy as np

from jcaffe.layers.forks import detection_output, tensorrt
from jcaffe.layers.forks.detection_output import DetectionOutputParameter
from jcaffe.onnx.graph import Graph, Size, Value, Values, Weights, multiply_sizes
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.suppression import (
    apply_box_offsets,
    build_detection_table,
    compute_box_sizes,
    compute_nms_mask,
    limit_size,
    select_top_rows,
)


def decode_boxes(
    g: Graph, cfg: DetectionOutputParameter, offsets: Value, priors: Value, variances: Value
) -> Value:
    """Decode (..., 4) offsets relative to ``priors`` into boxes."""
    if not cfg.variance_encoded_in_target:
        offsets = offsets * variances
    if cfg.code_type == "CORNER":
        return priors + offsets
    if cfg.code_type == "CORNER_SIZE":
        sizes = compute_box_sizes(g, priors)
        return priors + offsets * g.op("Concat", sizes, sizes, axis=-1)
    return apply_box_offsets(g, priors, offsets)


def decode_quadrilaterals(g: Graph, offsets: Value, priors: Value, variances: Value) -> Value:
    """Decode (N, C, P, 8) offsets relative to the corners of ``priors`` into four corners."""
    units = g.slice(variances, 3, 0, 2) * (g.slice(priors, 3, 2) - g.slice(priors, 3, 0, 2))
    corners = g.op("Gather", priors, [0, 1, 2, 1, 2, 3, 0, 3], axis=3)
    return corners + offsets * g.op("Tile", units, [1, 1, 1, 4])


def decode_candidates(g: Graph, cfg: DetectionOutputParameter, x: Values, count: Size) -> Values:
    """Return scores (N, classes, P) and boxes (N, 1 or classes, P, coordinates)."""
    n, location_count = x[0].shape[0], 1 if cfg.share_location else cfg.num_classes
    offsets = x[0].reshape(n, count, location_count, cfg.coordinate_count).transpose(0, 2, 1, 3)
    scores = x[1].reshape(n, count, cfg.num_classes)
    prior_data = g.slice(x[2], 0, 0, 1).reshape(1, 2, count, 4)
    priors, variances = g.ops("Split", 2, prior_data, axis=1, num_outputs=2)
    first_stage = detection_output.get_refinement_bottoms(x)
    if first_stage:
        is_background = g.slice(first_stage[0].reshape(n, count, 2), 2, 1) < cfg.objectness_score
        scores = g.op("Where", is_background, np.eye(1, cfg.num_classes), scores)
    if len(first_stage) == 2:
        priors = decode_boxes(g, cfg, first_stage[1].reshape(n, 1, count, 4), priors, variances)
    boxes = decode_boxes(g, cfg, g.slice(offsets, 3, 0, 4), priors, variances)
    if cfg.clip:
        boxes = g.op("Clip", boxes, 0.0, 1.0)
    if cfg.use_polygon:
        corners = decode_quadrilaterals(g, g.slice(offsets, 3, 4), priors, variances)
        boxes = g.op("Concat", boxes, corners, axis=3)
    return scores.transpose(0, 2, 1), boxes


def select_detections(g: Graph, cfg: DetectionOutputParameter, x: Values) -> Values:
    """Return an (N, M) mask of the detections, and (N, M, width) rows of class, score and box."""
    nms = cfg.nms
    labels = [label for label in range(cfg.num_classes) if label != cfg.background_label_id]
    if nms.eta < 1 and nms.nms_threshold > 0.5:
        raise ValueError("eta lowers nms_threshold adaptively, unlike NonMaxSuppression")
    if not (labels and nms.top_k and cfg.keep_top_k):
        raise ValueError("with these num_classes, top_k and keep_top_k, it can detect nothing")
    n, count = x[0].shape[0], multiply_sizes(x[2].shape[2:]) // 4
    k, m = limit_size(g, nms.top_k, count), cfg.coordinate_count
    scores, boxes = decode_candidates(g, cfg, x, count)

    scores = g.op("Gather", scores, labels, axis=1)
    if cfg.share_location:
        scores, order = g.ops("TopK", 2, scores, [k], axis=2)
        boxes = g.op("GatherND", boxes.reshape(n, count, m), order.reshape(n, -1, 1), batch_dims=1)
        scores, boxes = scores.reshape(-1, k), boxes.reshape(-1, k, m)
    else:
        boxes = g.op("Gather", boxes, labels, axis=1).reshape(-1, count, m)
        scores, boxes = select_top_rows(g, scores.reshape(-1, count), boxes, k)
    max_detections = limit_size(g, cfg.keep_top_k, k)
    rectangles = g.slice(boxes, 2, 0, 4)
    mask = compute_nms_mask(
        g, scores, rectangles, max_detections, nms.nms_threshold, cfg.confidence_threshold
    )

    candidate_count = len(labels) * k
    mask, scores = mask.reshape(n, candidate_count), scores.reshape(n, candidate_count)
    if cfg.keep_top_k > 0:
        masked_scores = g.op("Where", mask > 0, scores, -np.inf)
        _, top_indices = g.ops(
            "TopK", 2, masked_scores, [limit_size(g, cfg.keep_top_k, candidate_count)], axis=1
        )
        top_mask = g.op("GatherElements", mask, top_indices, axis=1)
        mask = g.op(
            "ScatterElements", g.full([n, candidate_count], 0), top_indices, top_mask, axis=1
        )
    classes = g.op("Expand", np.array(labels, np.float32)[:, None], [n, len(labels), k])
    columns = (
        classes.reshape(n, candidate_count, 1),
        scores.reshape(n, candidate_count, 1),
        boxes.reshape(n, candidate_count, m),
    )
    return mask, g.op("Concat", *columns, axis=2)


@rule(detection_output.detection_output, sharp=True, varies=2)
def export_detection_output(
    g: Graph, cfg: DetectionOutputParameter, params: Weights, x: Values
) -> Value:
    mask, rows = select_detections(g, cfg, x)
    return build_detection_table(g, mask, rows, x[0].shape[0], 2 + cfg.coordinate_count)


@rule(tensorrt.tensorrt_detection_output, sharp=True)
def export_counted_detections(
    g: Graph, cfg: DetectionOutputParameter, params: Weights, x: Values
) -> Values:
    n, max_detections = x[0].shape[0], cfg.keep_top_k
    mask, rows = select_detections(g, cfg, x)
    # There may be fewer than keep_top_k candidates.
    mask, rows = (
        g.op("Pad", mask, [0, 0, 0, max_detections]),
        g.op("Pad", rows, [0, 0, 0, 0, max_detections, 0]),
    )
    scores = g.op("Where", mask > 0, g.op("Gather", rows, 1, axis=2), -np.inf)
    scores, rows = select_top_rows(g, scores, rows, max_detections)
    boxes = g.op("Clip", g.slice(rows, 2, 2), 0.0, 1.0)
    rows = g.op("Concat", g.slice(rows, 2, 0, 2), boxes, axis=2)
    rows = g.op("Where", scores.reshape(n, max_detections, 1) > -np.inf, rows, -np.eye(1, 6))
    images = g.op("Expand", g.arange(n).reshape(-1, 1, 1), [n, max_detections, 1])
    detections = g.op("Concat", images, rows, axis=2).reshape(n, 1, max_detections, 7)
    return detections, g.reduce("Sum", mask, [1]).reshape(n, 1, 1, 1)
