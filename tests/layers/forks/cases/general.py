"""The layers that belong to no family with a table of its own."""

import numpy as np

from tests.support.layer_case import Case

X, CLIP = (2, 4, 3, 5), (2, 3, 4, 2, 5)
WINDOW = "kernel_shape { dim: [2, 1, 2] }"
ANCHORS = "num_classes: 2 num_box: 2 biases: [1, 2, 3, 2, 4, 5, 6, 4]"
PRIORS = np.array([[[0, 0, 0.5, 0.5, 0.2, 0.3, 0.9, 0.8], [0.1] * 8]], np.float32)

CASES = [
    Case('type: "Permute" permute_param { order: [2, 3, 1] }', X),
    Case('type: "Transpose" transpose_param { dim: [3, 2, 0, 1] }', X),
    Case('type: "Reverse" reverse_param { axis: 1 }', X),
    Case('type: "Flip"', X),
    Case('type: "SpatialTransformer" st_param { output_H: 4 theta_1_2: 0.1 }', X, (2, 5)),
    Case('type: "Lstm" lstm_param { num_output: 2 }', (3, 4, 5)),
    Case('type: "Unpooling" unpooling_param { unpool_size: 6 }', X, (2, 6, 3, 5)),
    Case('type: "BReLU" brelu_param { minval: -0.5 maxval: 1 }', X),
    Case(
        'type: "Convolution3D" '
        "convolution3d_param { num_output: 2 kernel_depth: 2 kernel_size: 1 }",
        CLIP,
    ),
    Case('type: "Pooling3D" pooling3d_param { pool: AVE kernel_depth: 2 kernel_size: 1 }', CLIP),
    Case(f'type: "NdConvolution" convolution_param {{ num_output: 2 {WINDOW} }}', CLIP),
    Case(f'type: "NdPooling" pooling_param {{ {WINDOW} }}', CLIP),
    Case('type: "PriorBox" prior_box_param { min_size: 3 }', X, X, engine="textboxes"),
    Case('type: "Mish"', X),
    Case('type: "PixelShuffle" pixel_shuffle_param { upscale_factor: 2 }', X),
    Case('type: "SpatialDropout"', X),
    Case('type: "SpatialDropout" spatial_dropout_param { dropout_ratio: 0.3 }', X, train=True),
    Case('type: "GRN" grn_param { bias: 0.5 }', X),
    Case(
        'type: "ContinuationIndicator" continuation_indicator_param { time_step: 3 batch_size: 2 }'
    ),
    Case('type: "Normalization"', (2, 5)),
    Case('type: "Normalize"', X),
    Case('type: "Normalize"', (2, 5), engine="normface"),
    Case('type: "Normalize" norm_param { across_spatial: false channel_shared: false }', X),
    Case('type: "PriorBox" prior_box_param { min_size: 3 aspect_ratio: 2 }', X, (2, 3, 9, 8)),
    Case(
        'type: "DetectionOutput" detection_output_param { num_classes: 3 }', (2, 8), (2, 6), PRIORS
    ),
    Case(
        'type: "DetectionOutput" detection_output_param { num_classes: 3 keep_top_k: 5 }',
        *[(2, 8), (2, 6), PRIORS],
        tops=2,
    ),
    Case(
        'type: "ROIPooling" roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }',
        (2, 4, 7, 9),
        (6, 5),
    ),
    Case(
        'type: "PSROIPooling" '
        "psroi_pooling_param { output_dim: 3 group_size: 2 spatial_scale: 0.5 }",
        (2, 12, 5, 7),
        (6, 5),
    ),
    Case('type: "SmoothL1Loss" smooth_l1_loss_param { sigma: 1.2 }', X, X, X, X),
    Case('type: "DepthwiseConvolution" convolution_param { num_output: 8 kernel_size: 2 }', X),
    Case('type: "ConvolutionDepthwise" convolution_param { kernel_size: 3 pad: 1 stride: 2 }', X),
    Case('type: "ShuffleChannel" shuffle_channel_param { group: 2 }', (2, 6, 3, 5)),
    Case('type: "ReLU6" relu6_param { negative_slope: 0.1 }', X),
    Case('type: "Axpy"', (2, 4, 1, 1), X, X),
    Case('type: "Interp" interp_param { pad_beg: -1 }', (2, 3, 4, 7), (1, 2, 8, 5)),
    Case('type: "Upsample" upsample_param { scale: 2 }', X),
    Case('type: "Upsample" upsample_param { pad_out_w: true }', X, X),
    Case('type: "BN" bn_param { bn_mode: LEARN }', X, engine="segnet"),
    Case('type: "BN" bn_param { bn_mode: INFERENCE }', X, engine="segnet"),
    Case('type: "BN" bn_param { momentum: 0.8 }', X, train=True),
    Case('type: "BN" bn_param { frozen: true }', X, train=True),
    Case('type: "Reorg" reorg_param { stride: 2 }', (2, 8, 4, 6)),
    Case('type: "CropCenter" crop_center_param { crop_size: [0, 1, 0, 2] }', X),
    Case(f'type: "YoloDetectionOutput" yolo_detection_output_param {{ {ANCHORS} }}', (2, 14, 3, 5)),
    Case(
        f'type: "Yolov3DetectionOutput" yolov3_detection_output_param {{ {ANCHORS} '
        "mask_group_num: 1 mask: [3, 1] anchors_scale: 8 }",
        (2, 14, 3, 5),
    ),
]
