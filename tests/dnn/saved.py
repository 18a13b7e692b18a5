"""Small models with random weights, as files."""

import numpy as np

from jcaffe import Net
from tests.frontend.random_nets import (
    format_convolution,
    format_inner_product,
    format_input,
    format_layer,
    generate_random_weights,
)

BRANCHES = (
    format_input(1, 3, 8, 8)
    + format_convolution("conv", "x", "kernel_size: 3").replace('top: "conv"', 'top: "features"')
    + format_layer("relu", "ReLU", ["features"], top="features")
    + format_layer("halves", "Slice", ["features"], 'top: "second" slice_param { slice_point: 2 }')
    + format_layer("twin", "Sigmoid", ["halves"], top="side")
    + format_layer(
        "twin", "Pooling", ["features"], "pooling_param { pool: AVE global_pooling: true }", "pool"
    )
    + format_inner_product("scores", "pool", 5)
    + format_layer("prob", "Softmax", ["scores"])
)

SSD = (
    format_input(1, 3, 24, 32)
    + format_convolution("grid", "x", "kernel_size: 8 stride: 8")
    + format_layer("norm", "Normalize", ["grid"], "norm_param { across_spatial: false }")
    + "".join(
        format_convolution(name, "norm", "kernel_size: 3 pad: 1", outputs)
        + format_layer(f"{name}_last", "Permute", [name], "permute_param { order: [0, 2, 3, 1] }")
        + format_layer(f"{name}_flat", "Flatten", [f"{name}_last"])
        for name, outputs in (("loc", 12), ("conf", 9))
    )
    + format_layer("rows", "Reshape", ["conf_flat"], "reshape_param { shape { dim: [0, -1, 3] } }")
    + format_layer("soft", "Softmax", ["rows"], "softmax_param { axis: 2 }")
    + format_layer("scores", "Flatten", ["soft"])
    + format_layer(
        "priors",
        "PriorBox",
        ["norm", "x"],
        "prior_box_param { min_size: 9 aspect_ratio: 2 flip: true clip: false "
        "variance: [0.1, 0.1, 0.2, 0.2] }",
    )
    + format_layer(
        "detections",
        "DetectionOutput",
        ["loc_flat", "scores", "priors"],
        "detection_output_param { num_classes: 3 share_location: true background_label_id: 0 "
        "nms_param { nms_threshold: 0.45 top_k: 30 } code_type: CENTER_SIZE keep_top_k: 40 "
        "confidence_threshold: 0.4 }",
    )
)


def save_model(directory, text, seed=0):
    """Save a net with random weights, and return the paths of the prototxt and the weights."""
    prototxt, weights = directory / "net.prototxt", directory / "net.caffemodel"
    prototxt.write_text(text)
    net = Net.from_string(text)
    net.save(weights, *generate_random_weights(net, np.random.default_rng(seed)))
    return str(prototxt), str(weights)
