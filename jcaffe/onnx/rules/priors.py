"""PriorBox: a constant, unless the image's size is dynamic."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jcaffe.layers.forks import prior_box
from jcaffe.layers.forks.prior_box import Box, PriorBoxParameter, get_size_pair
from jcaffe.onnx.graph import Graph, Values, Weights, get_built_structs, is_static
from jcaffe.onnx.lookup import rule
from jcaffe.onnx.rules.suppression import build_cell_grid


def export_prior_box(
    generate_boxes: Callable[[PriorBoxParameter], list[Box]],
    g: Graph,
    cfg: PriorBoxParameter,
    params: Weights,
    x: Values,
) -> Any:
    rows, columns = x[0].shape[2:]
    height, width = get_size_pair(cfg, "img_size", "img_h", "img_w") or x[1].shape[2:]
    if is_static((rows, columns, height, width)):
        return prior_box.tile_boxes(cfg, get_built_structs(x), generate_boxes(cfg))
    steps = get_size_pair(cfg, "step", "step_h", "step_w") or (height / rows, width / columns)
    centres = (build_cell_grid(g, rows, columns) + cfg.offset) * g.as_value(
        [steps[1], steps[0]] * 2
    )
    corners: Any = np.array(generate_boxes(cfg))
    if cfg.denser_prior_boxes:
        lower = g.as_value(corners) + np.array([0.0, 1.0, 0.0, 1.0]) * (1 - cfg.offset) * steps[0]
        corners = g.op("Concat", corners, lower, axis=1).reshape(-1, 4)
    boxes = ((centres + corners) / g.as_value([width, height] * 2)).reshape(1, 1, -1, 4)
    if cfg.clip:
        boxes = g.op("Clip", boxes, 0.0, 1.0)
    variances = g.op("Expand", np.array(cfg.variance or [0.1]), g.op("Shape", boxes))
    return g.op("Concat", boxes, variances, axis=1).reshape(1, 2, -1)


rule(prior_box.prior_box)(functools.partial(export_prior_box, prior_box.create_truncated_boxes))
rule(prior_box.opencv_prior_box, prior_box.text_prior_box)(
    functools.partial(export_prior_box, prior_box.create_fractional_boxes)
)
rule(prior_box.dense_prior_box)(functools.partial(export_prior_box, prior_box.create_dense_boxes))
rule(prior_box.clustered_prior_box)(
    functools.partial(export_prior_box, prior_box.create_explicit_boxes)
)
