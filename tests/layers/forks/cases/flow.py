"""The layers of FlowNet and its successors."""

from tests.support.layer_case import Case

X, FLOW = (2, 3, 4, 5), (2, 2, 4, 5)
SEARCH = "kernel_size: 1 max_displacement: 2 pad: 2 stride_2: 2"
DIFFERENCES = "kernel_size: 1 max_displacement: 1 pad: 2 stride_1: 2 correlation_type: SUBTRACT"

CASES = [
    Case('type: "Resample" resample_param { height: 5 width: 7 }', X),
    Case('type: "Downsample" downsample_param { top_height: 2 top_width: 3 }', X),
    Case(f'type: "Correlation" correlation_param {{ {SEARCH} }}', X, X),
    Case(f'type: "Correlation1D" correlation_param {{ {DIFFERENCES} }}', X, X),
    Case('type: "FlowWarp"', X, FLOW),
    Case('type: "Warp"', X, FLOW, engine="pwcnet"),
    Case('type: "Warp"', X, FLOW, engine="liteflownet"),
    Case('type: "Accum" accum_param { size_divisible_by: 3 }', X, FLOW),
    Case('type: "Grid"', X),
    Case('type: "ChannelNorm"', X),
    Case('type: "NegReLU" relu_param { negative_slope: 0.25 }', X),
    Case('type: "NegSquare"', X),
    Case('type: "ExpMax" expmax_param { base: 2 scale: 0.5 shift: 1 }', X),
    Case(
        'type: "DataAugmentation" '
        "augmentation_param { crop_height: 4 crop_width: 2 recompute_mean: 5 }",
        X,
    ),
]
