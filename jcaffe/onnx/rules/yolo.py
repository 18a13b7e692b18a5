"""YoloDetectionOutput and Yolov3DetectionOutput, through NonMaxSuppression."""

import numpy as np

from jcaffe.layers.forks import yolo
from jcaffe.onnx.graph import Graph, Value, Values, Weights
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.suppression import build_detection_table, compute_nms_mask, select_top_rows


def get_previous_float32(value: float) -> float:
    return float(np.nextafter(np.float32(value), np.float32(-np.inf)))


def compute_precise_sigmoid(g: Graph, x: Value) -> Value:
    """Compute the sigmoid with Exp: runtimes' Sigmoid is too imprecise to rank small scores."""
    return 1 / (1 + g.op("Exp", -x))


def decode_grid(g: Graph, cfg: yolo.YoloConfig, x: Value, anchors: np.ndarray) -> Value:
    """Decode one bottom into (N, H * W * B, 6) rows of class, score and box."""
    n, _, h, w = x.shape
    grid = x.transpose(0, 2, 3, 1).reshape(n, h, w, cfg.num_box, 5 + cfg.num_classes)
    shift, size, objectness, classes = g.ops("Split", 4, grid, [2, 2, 1, cfg.num_classes], axis=4)
    class_score = g.reduce("Max", classes, [4])
    if isinstance(cfg, yolo.YoloDetectionOutputParameter):
        class_score = 1 / g.reduce("Sum", g.op("Exp", classes - class_score), [4])
    else:
        class_score = compute_precise_sigmoid(g, class_score)
    columns, rows = g.arange(w).reshape(-1, 1, 1), g.arange(h).reshape(-1, 1, 1, 1)
    grid_size = g.as_value([w, h])
    centres = (
        columns * [1.0, 0.0] + rows * [0.0, 1.0] + compute_precise_sigmoid(g, shift)
    ) / grid_size
    half_sizes = g.op("Exp", size) * anchors / grid_size / 2
    label, score = (
        g.op("ArgMax", classes, axis=4) + 1.0,
        compute_precise_sigmoid(g, objectness) * class_score,
    )
    parts = g.promote_dtypes(label, score, centres - half_sizes, centres + half_sizes)
    return g.op("Concat", *parts, axis=4).reshape(n, h * w * cfg.num_box, 6)


@rule(yolo.yolo_detection_output, yolo.yolov3_detection_output, sharp=True, varies=2, ranked=True)
def export_yolo_detection_output(
    g: Graph, cfg: yolo.YoloConfig, params: Weights, x: Values
) -> Value:
    if cfg.nms_threshold == 0:
        raise ValueError("with nms_threshold 0, it can detect nothing")
    grids = (decode_grid(g, cfg, bottom, yolo.get_anchors(cfg, i)) for i, bottom in enumerate(x))
    rows = g.op("Concat", *grids, axis=1)
    count = sum(bottom.shape[2] * bottom.shape[3] for bottom in x) * cfg.num_box
    scores, rows = select_top_rows(g, g.op("Gather", rows, 1, axis=2), rows, count)
    score_threshold = cfg.confidence_threshold
    if isinstance(cfg, yolo.YoloDetectionOutputParameter):  # Its threshold is inclusive.
        score_threshold = get_previous_float32(score_threshold)
    mask = compute_nms_mask(
        g,
        scores,
        g.slice(rows, 2, 2),
        count,
        get_previous_float32(cfg.nms_threshold),
        score_threshold,
    )
    return build_detection_table(g, mask, rows, x[0].shape[0])
