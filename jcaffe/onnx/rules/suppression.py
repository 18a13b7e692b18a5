"""Helpers for detection layers: NonMaxSuppression and Caffe's table of detections.

Candidates are stored in dense arrays, sorted by descending score, with a mask of the retained ones.
The rows are therefore in Caffe's order, regardless of the order in which a runtime's
NonMaxSuppression returns them.
"""

import numpy as np

from jcaffe.onnx.graph import Graph, Size, Value


def compute_box_sizes(g: Graph, boxes: Value) -> Value:
    """Return the width and height of (..., 4) boxes."""
    return g.slice(boxes, -1, 2) - g.slice(boxes, -1, 0, 2)


def apply_box_offsets(g: Graph, boxes: Value, offsets: Value) -> Value:
    """Shift (..., 4) boxes by ``offsets[:2] * size`` and scale them by ``exp(offsets[2:])``."""
    low, high = g.ops("Split", 2, boxes, axis=-1, num_outputs=2)
    shift, log_scale = g.ops("Split", 2, offsets, axis=-1, num_outputs=2)
    sizes = high - low
    centres, half_sizes = (low + high) / 2 + shift * sizes, g.op("Exp", log_scale) * sizes / 2
    return g.op("Concat", centres - half_sizes, centres + half_sizes, axis=-1)


def build_cell_grid(g: Graph, rows: Size, columns: Size) -> Value:
    """Return (column, row, column, row) for each grid cell, with shape (H, W, 1, 4)."""
    is_x = np.array([1.0, 0.0, 1.0, 0.0])
    xs, ys = g.arange(columns).reshape(-1, 1, 1), g.arange(rows).reshape(-1, 1, 1, 1)
    return xs * is_x + ys * (1 - is_x)


def limit_size(g: Graph, limit: int, size: Size) -> Size:
    """Return ``min(limit, size)``, or ``size`` if ``limit`` is negative."""
    if limit < 0:
        return size
    return min(limit, size) if isinstance(size, int) else g.op("Min", size, limit)


def select_top_rows(g: Graph, scores: Value, rows: Value, count: Size) -> tuple[Value, Value]:
    """Return the ``count`` highest of each group's (G, P) scores, and their (G, P, ...) rows."""
    top_scores, order = g.ops("TopK", 2, scores, [count], axis=1)
    return top_scores, g.op("GatherND", rows, g.op("Unsqueeze", order, [2]), batch_dims=1)


def compute_nms_mask(
    g: Graph,
    scores: Value,
    boxes: Value,
    max_boxes: Size,
    iou_threshold: float,
    score_threshold: float | None,
) -> Value:
    """Return a (G, K) mask that is 1 for each of the (G, K, 4) boxes that NMS keeps."""
    # ONNX would swap an inverted box's corners. In Caffe it overlaps nothing, like an empty box.
    low, high = g.ops("Split", 2, boxes, axis=2, num_outputs=2)
    selected = g.op(
        "NonMaxSuppression",
        g.op("Concat", low, g.op("Max", low, high), axis=2),
        g.op("Unsqueeze", scores, [1]),
        [max_boxes],
        [min(iou_threshold, 1.0)],
        None if score_threshold is None else [score_threshold],
    )
    indices = g.op("Gather", selected, [0, 2], axis=1)
    ones = g.op("Expand", 1.0, g.slice(g.op("Shape", indices), 0, 0, 1))
    return g.op("ScatterND", g.op("Expand", 0.0, g.op("Shape", scores)), indices, ones)


def gather_detections(g: Graph, mask: Value, rows: Value) -> Value:
    """Select (N, M, width) rows by an (N, M) mask, and prepend each row's image index."""
    indices = g.op("NonZero", mask).transpose(1, 0)
    images = g.slice(indices, 1, 0, 1).astype(np.float32)
    return g.op("Concat", images, g.op("GatherND", rows, indices), axis=1)


def fill_if_empty(g: Graph, rows: Value, placeholders: Value | np.ndarray, count: Size) -> Value:
    """Return ``rows`` or, if it is empty, the first ``count`` rows of ``placeholders``."""
    placeholder_count = (g.op("Size", rows) < 1).astype(np.int64) * count
    return g.op("Concat", rows, g.slice(g.as_value(placeholders), 0, 0, placeholder_count), axis=0)


def build_detection_table(g: Graph, mask: Value, rows: Value, n: Size, width: int = 6) -> Value:
    """Build the top from an (N, M) mask and (N, M, width) rows of class, score and box."""
    placeholders = g.op("Pad", g.arange(n).reshape(-1, 1), [0, 0, 0, width], -1.0)
    return fill_if_empty(g, gather_detections(g, mask, rows), placeholders, n).reshape(
        1, 1, -1, 1 + width
    )
