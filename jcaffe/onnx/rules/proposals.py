"""The layers that generate regions of interest."""

import numpy as np

from jcaffe.layers.forks import mscnn, proposal
from jcaffe.layers.forks.boxes import INCLUSIVE_CORNER_OFFSET
from jcaffe.onnx.graph import Graph, Value, Values, Weights
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.regions import split_padded_regions
from jcaffe.onnx.rules.suppression import (
    apply_box_offsets,
    build_cell_grid,
    compute_box_sizes,
    compute_nms_mask,
    fill_if_empty,
    gather_detections,
    limit_size,
    select_top_rows,
)


@rule(proposal.proposal, sharp=True, varies=0)
def export_proposal(
    g: Graph, cfg: proposal.ProposalParameter, params: Weights, x: Values, *, num_tops: int
) -> Values:
    (n, _, h, w), anchors = x[0].shape, proposal.generate_anchors(cfg)
    grid = (build_cell_grid(g, h, w) * cfg.feat_stride + anchors).reshape(-1, 4)
    scores = g.slice(x[0], 1, len(anchors)).transpose(0, 2, 3, 1).reshape(n, -1)
    boxes = apply_box_offsets(g, grid, x[1].transpose(0, 2, 3, 1).reshape(n, -1, 4))

    columns = proposal.get_info_columns(x[2].built.size // x[0].built.shape[0])
    info = g.op("Gather", x[2].reshape(n, 1, -1), columns, axis=2)
    size, scale = g.ops("Split", 2, info, axis=2, num_outputs=2)
    boxes = g.op("Max", g.op("Min", boxes, g.op("Concat", size, size, axis=2) - 1), 0.0)
    is_large_enough = (compute_box_sizes(g, boxes) + 1 >= cfg.min_size * scale).astype(scores.dtype)
    scores = scores * g.reduce("Min", is_large_enough, [2], keepdims=False)

    count = limit_size(g, cfg.pre_nms_topn, h * w * len(anchors))
    scores, boxes = select_top_rows(g, scores, boxes, count)
    mask = compute_nms_mask(
        g, scores, boxes + INCLUSIVE_CORNER_OFFSET, cfg.post_nms_topn, cfg.nms_thresh, None
    )
    rows = gather_detections(g, mask, g.op("Concat", boxes, g.op("Unsqueeze", scores, [2]), axis=2))
    return (g.slice(rows, 1, 0, 5), g.op("Gather", rows, 5, axis=1))[:num_tops]


def decode_candidates(g: Graph, cfg: mscnn.BoxOutputConfig, i: int, maps: Value) -> Value:
    """Return (N, H * W, 5) rows of box and score. A rejected box has the score -inf."""
    (box_cfg, regression), (n, c, h, w) = cfg, maps.shape
    rate, cell_rows = box_cfg.downsample_rate[i], maps.transpose(0, 2, 3, 1).reshape(n, h * w, c)
    background, classes, offsets = g.ops("Split", 3, cell_rows, [1, c - 5, 4], axis=2)
    offsets = g.op(
        "Min",
        g.op("Max", regression.denormalize_offsets(offsets), -box_cfg.offset_limits),
        box_cfg.offset_limits,
    )
    boxes = apply_box_offsets(
        g, (build_cell_grid(g, h, w) * rate + box_cfg.get_base_box(i)).reshape(-1, 4), offsets
    )
    low = g.op("Max", g.slice(boxes, 2, 0, 2), 0.0)
    sizes = g.op("Min", compute_box_sizes(g, boxes), g.as_value([w, h]) * rate - low)
    scores = g.reduce("Max", classes, [2]) - background
    is_valid = (scores >= box_cfg.fg_thr) & (g.reduce("Min", sizes, [2]) >= box_cfg.min_size)
    return g.op("Concat", low, low + sizes, g.op("Where", is_valid, scores, -np.inf), axis=2)


@rule(mscnn.box_output, sharp=True, varies=0)
def export_box_output(
    g: Graph, cfg: mscnn.BoxOutputConfig, params: Weights, x: Values, *, num_tops: int
) -> Values:
    box_cfg, count = cfg[0], sum(bottom.shape[2] * bottom.shape[3] for bottom in x)
    rows = g.op("Concat", *(decode_candidates(g, cfg, i, maps) for i, maps in enumerate(x)), axis=1)
    rows, count = g.flip(rows, 1), limit_size(g, box_cfg.max_nms_num or -1, count)
    scores, rows = select_top_rows(g, g.op("Gather", rows, 4, axis=2), rows, count)
    max_boxes, min_score = (
        limit_size(g, box_cfg.max_post_nms_num or -1, count),
        float(np.finfo(np.float32).min),
    )
    mask = compute_nms_mask(
        g, scores, g.slice(rows, 2, 0, 4), max_boxes, box_cfg.iou_thr, min_score
    )
    detections = gather_detections(g, mask, rows)
    tops = zip(
        (g.slice(detections, 1, 0, 5), detections), mscnn.PLACEHOLDER_ROWS[:num_tops], strict=False
    )
    return tuple(
        fill_if_empty(g, top, placeholder, 1).reshape(-1, placeholder.size, 1, 1)
        for top, placeholder in tops
    )


@rule(mscnn.decode_bbox)
def export_decode_bbox(g: Graph, cfg: mscnn.BBoxRegParameter, params: Weights, x: Values) -> Value:
    (image, corners), offsets = split_padded_regions(g, x[1], 0), g.slice(x[0].reshape(-1, 8), 1, 4)
    boxes = (
        apply_box_offsets(g, corners + INCLUSIVE_CORNER_OFFSET, cfg.denormalize_offsets(offsets))
        - INCLUSIVE_CORNER_OFFSET
    )
    return g.op("Concat", image, boxes, axis=1).reshape(-1, 5, 1, 1)
