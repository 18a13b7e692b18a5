"""The layers that generate, decode or sample a detector's boxes."""

import numpy as np

from tests.support.layer_case import Case

X, REGIONS = (2, 4, 3, 5), [(2, 3, 7, 9), (4, 5)]
BINS = "pooled_h: 2 pooled_w: 3 spatial_scale: 0.5"
PADDED = f"roi_pooling_param {{ {BINS} pad_ratio: 0.25 %s }}"

CASES = [
    Case(
        'type: "Proposal" proposal_param { ratio: [0.5, 2] scale: 1.5 post_nms_topn: 9 }',
        X,
        (2, 8, 3, 5),
        np.array([[48, 80, 0.5, 1], [40, 70, 1, 0.5]], np.float32),
        tops=2,
    ),
    Case(
        'type: "PriorBoxClustered" prior_box_param { width: [3, 1.5] height: [2, 4] }',
        X,
        (2, 3, 9, 8),
    ),
    Case(f'type: "ROIAlign" roi_align_param {{ {BINS} sampling_ratio: 2 }}', *REGIONS),
    Case(f'type: "ROIAlign" {PADDED}' % "", *REGIONS, engine="mscnn"),
    Case(f'type: "ROIAlign" {PADDED}' % "bi_type: 0", *REGIONS, engine="frcnn"),
    Case(f'type: "ROIAlignment" roi_alignment_param {{ {BINS} }}', *REGIONS),
    Case(
        'type: "DeformableConvolution" deformable_convolution_param '
        "{ num_output: 4 group: 2 deformable_group: 3 kernel_h: 1 kernel_w: 3 pad_w: 1 }",
        (2, 6, 3, 5),
        (2, 18, 3, 5),
    ),
    Case(
        'type: "BoxOutput" box_output_param '
        "{ field_h: 12 field_w: 9 downsample_rate: 8 min_size: 5 }",
        (2, 7, 3, 5),
        tops=2,
    ),
    Case('type: "DecodeBBox"', (3, 8), (3, 5)),
]
