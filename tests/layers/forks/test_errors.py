"""A fork's layer rejects an invalid field when the net is built, and the error names it."""

import numpy as np
import pytest

from jcaffe.errors import NetError
from tests.support.one_layer import OneLayer

X, ROIS = (2, 4, 3, 6), (3, 5)
SSD = [(2, 8), (2, 6), (1, 2, 8)]
BINS = "pooled_h: 2 pooled_w: 2"
YOLO = "num_classes: 1 num_box: 1 biases: [1, 1]"

INVALID_CONFIGS = [
    ("Permute", "permute_param { order: [1, 1] }", [X], "order"),
    ("Permute", "permute_param { order: 4 }", [X], "order"),
    ("Normalize", "", [(3,)], "2 axes"),
    ("Normalization", "", [X], "forks differ"),
    ("PriorBox", "", [X, X], "min_size"),
    ("PriorBox", "prior_box_param { min_size: 3 max_size: 2 }", [X, X], "max_size"),
    ("PriorBox", "prior_box_param { min_size: 3 aspect_ratio: 0 }", [X, X], "aspect_ratio"),
    ("PriorBox", "prior_box_param { min_size: 3 variance: [1, 2] }", [X, X], "variance"),
    ("PriorBox", "prior_box_param { min_size: 3 step: 1 step_h: 2 }", [X, X], "step_w"),
    ("DetectionOutput", "", SSD, "num_classes"),
    (
        "DetectionOutput",
        "detection_output_param { num_classes: 4 }",
        SSD,
        "8 scores.* fit num_classes 3;",
    ),
    (
        "DetectionOutput",
        "detection_output_param { num_classes: 3 nms_param { eta: 2 } }",
        SSD,
        "eta",
    ),
    ("DetectionOutput", "detection_output_param { num_classes: 3 use_polygon: 0 }", SSD, "rotated"),
    ("DetectionOutput", "detection_output_param { num_classes: 3 use_polygon: 1 }", SSD, "CENTER"),
    ("Pooling3D", "pooling3d_param { kernel_size: 1 kernel_depth: 1 }", [X], "5 axes"),
    (
        "Pooling3D",
        "pooling3d_param { pool: AVE kernel_size: 2 kernel_depth: 1 stride: 2 pad: 1 }",
        [(*X, 3)],
        "last window",
    ),
    ("NdPooling", "pooling_param { pool: AVE kernel_size: 2 stride: 2 }", [X], "last window"),
    ("NdPooling", "pooling_param { kernel_shape { dim: [2, -1] } }", [X], "positive"),
    (
        "Convolution",
        "convolution_param { num_output: 1 kernel_size: 1 hole: 2 dilation: 2 }",
        [X],
        "hole",
    ),
    ("ROIPooling", f"roi_pooling_param {{ {BINS} spatial_scale: -1 }}", [X, ROIS], "spatial_scale"),
    ("ROIPooling", f"roi_pooling_param {{ {BINS} pad_ratio: inf }}", [X, ROIS], "pad_ratio"),
    (
        "PSROIPooling",
        "psroi_pooling_param { output_dim: 1 group_size: 2 spatial_scale: inf }",
        [X, ROIS],
        "spatial_scale",
    ),
    ("ROIPooling", "roi_pooling_param { pooled_h: 2 }", [X, ROIS], "pooled_w"),
    ("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 2 }", [X, (3, 4)], "5 values"),
    (
        "PSROIPooling",
        "psroi_pooling_param { output_dim: 1 group_size: 2 }",
        [X, ROIS],
        "spatial_scale",
    ),
    (
        "PSROIPooling",
        "psroi_pooling_param { output_dim: 2 group_size: 2 spatial_scale: 1 }",
        [X, ROIS],
        "4 channels",
    ),
    ("SmoothL1Loss", "smooth_l1_loss_param { sigma: 0 }", [X, X], "sigma"),
    ("SmoothL1Loss", "loss_param { normalization: FULL }", [X, X], "R-FCN"),
    ("SmoothL1Loss", "", [X, X, ROIS], "weights"),
    ("ShuffleChannel", "shuffle_channel_param { group: 3 }", [X], "group 3"),
    ("Axpy", "", [X, X, X], "one factor"),
    ("Interp", "", [X], "zoom_factor"),
    ("Interp", "interp_param { zoom_factor: 2 pad_beg: 1 }", [X], "pad_beg"),
    ("Interp", "interp_param { height: 2000000000 width: 2000000000 }", [X], "2000000000"),
    ("Upsample", "upsample_param { upsample_h: 6 upsample_w: 6 }", [X], "SegNet's mask"),
    ("Upsample", "upsample_param { scale: 3 pad_out_h: true }", [X, X], "pad_out_h"),
    ("BN", "bn_param { bn_mode: LEARN frozen: true }", [X], "mixes two forks"),
    ("Unpooling", "unpooling_param { unpool_h: 6 }", [X, X], "unpool_w"),
    ("Unpooling", "unpooling_param { unpool_size: 6 }", [(1, 3, 2, 2), (1, 2, 2, 2)], "mask"),
    ("SpatialTransformer", "st_param { theta_1_1: 1 }", [(1, 2, 3, 4), (1, 6)], "5 entries"),
    ("SpatialTransformer", "st_param { output_W: 0 }", [(1, 2, 3, 4), (1, 6)], "output_W"),
    ("SpatialTransformer", 'st_param { sampler_type: "a" }', [(1, 2, 3, 4), (1, 6)], "bilinear"),
    ("Upsample", "", [(1, 2, 2, 2), (1, 3, 2, 2)], "mask"),
    ("Lstm", "lstm_param { num_output: 2 }", [X], "3 axes"),
    ("Transpose", "transpose_param { dim: [1, 0] }", [X], "dim"),
    ("Reorg", "reorg_param { stride: 2 }", [X], "height 3"),
    ("CropCenter", "crop_center_param { crop_size: [0, 2, 0, 0] }", [X], "axis 1"),
    ("YoloDetectionOutput", f"yolo_detection_output_param {{ {YOLO} }}", [X], "6 channels"),
    (
        "Yolov3DetectionOutput",
        f"yolov3_detection_output_param {{ {YOLO} mask_group_num: 1 anchors_scale: 8 mask: 1 }}",
        [(1, 6, 2, 2)],
        "biases",
    ),
]


@pytest.mark.filterwarnings("ignore::jcaffe.errors.JcaffeWarning")
@pytest.mark.parametrize(("type", "block", "shapes", "message"), INVALID_CONFIGS)
def test_error_names_invalid_field(type, block, shapes, message):
    with pytest.raises(NetError, match=rf'layer "it" \({type}\): .*{message}'):
        OneLayer(f'type: "{type}" {block}', *map(np.zeros, shapes))
