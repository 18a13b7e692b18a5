"""The layers of dense prediction nets."""

from tests.support.layer_case import Case

CASES = [
    Case('type: "AutoCrop"', (2, 3, 6, 7), (2, 1, 4, 5)),
    Case('type: "Crop"', (2, 3, 6, 7), (2, 1, 4, 5), engine="hed"),
    Case('type: "Tiling" tiling_param { tile_dim: 2 }', (2, 8, 3, 5)),
    Case('type: "ImResize" imresize_param { factor: 1.5 scale_gap: 0.3 }', (2, 3, 4, 9)),
    Case('type: "Nms" nms_param { num_parts: 2 max_peaks: 3 }', (2, 3, 7, 9)),
    Case(
        'type: "MultiStageMeanfield" multi_stage_meanfield_param { '
        "num_iterations: 2 theta_alpha: 4 theta_beta: 2 theta_gamma: 1.5 }",
        *[(2, 4, 3, 5)] * 2,
        (2, 3, 3, 5),
    ),
]
