"""An invalid shape, count or field raises a build error that names the layer and the field."""

import pytest

from jcaffe.errors import Error
from tests.support.layer_passes import build_layer_net

X, ROWS = (2, 4, 3, 5), (2, 3)
STEPS = [(4, 2, 3), (4, 2)]
RECURRENT_BLOCK = "recurrent_param { num_output: 3 }"
EXPOSED_BLOCK = "recurrent_param { num_output: 3 expose_hidden: true }"
HUGE_ITERATIONS = "multi_stage_meanfield_param { num_iterations: 4000000000 }"
HUGE_BINS = "pooled_h: 1 pooled_w: 4000000000"

# The type, its settings, the bottoms' shapes, the number of tops, and part of the message.
INVALID_CASES = [
    ("Accuracy", "accuracy_param { top_k: 4 }", [ROWS, (2,)], 1, "top_k must be from 1 to the 3"),
    ("Accuracy", "accuracy_param { top_k: 0 }", [ROWS, (2,)], 1, "top_k must be from 1"),
    ("Accuracy", "", [X, (2,)], 1, "need 30 labels, not 2"),
    ("ArgMax", "argmax_param { top_k: 5 axis: 1 }", [X], 1, "top_k must be from 1 to the 4"),
    ("ArgMax", "argmax_param { axis: 4 }", [X], 1, "axis 4 is out of range"),
    ("ArgMax", "", [()], 1, "needs a batch axis"),
    ("BatchNorm", "batch_norm_param { eps: nan }", [X], 1, "eps must be a number"),
    ("BatchNorm", "", [(2, 0, 3)], 1, "at least one channel"),
    ("BatchReindex", "", [X, (2, 1)], 1, "just one axis"),
    ("BatchReindex", "", [(), (2,)], 1, "needs a batch axis"),
    ("Clip", "clip_param { min: 0 }", [X], 1, "max"),
    ("Clip", "", [X], 1, "clip_param"),
    ("Concat", "", [X, (2, 4, 3, 6)], 1, "may differ only on axis 1"),
    ("Concat", "", [ROWS, (2,)], 1, "may differ only on axis 1"),
    ("Concat", "concat_param { axis: 1 concat_dim: 1 }", [X, X], 1, "either axis or concat_dim"),
    ("Concat", "concat_param { concat_dim: 4 }", [X, X], 1, "concat_dim 4 is out of range"),
    ("ContrastiveLoss", "", [ROWS, ROWS, (3,)], 1, "2 pairs need as many values in bottom 2"),
    ("ContrastiveLoss", "", [ROWS, ROWS], 1, "takes 3 bottoms, not 2"),
    ("Convolution", "convolution_param { num_output: 1 }", [(2, 0, 3)], 1, "at least one channel"),
    ("Crop", "crop_param { offset: 1 }", [X, X], 1, "axis 2, a crop of 3 at offset 1 does not"),
    ("Crop", "crop_param { offset: [0, 0, 0] }", [X, X], 1, "offset is given 3 times, for 2"),
    ("Crop", "", [X, ROWS], 1, "fewer axes"),
    ("DecodeBBox", "bbox_reg_param { bbox_std: [1, 1, nan, 1] }", [(2, 8), (2, 5)], 1, "bbox_std"),
    ("Dropout", "dropout_param { dropout_ratio: 1 }", [X], 1, "dropout_ratio must be at least 0"),
    ("Dropout", "dropout_param { dropout_ratio: -0.1 }", [X], 1, "dropout_ratio must be"),
    ("Dropout", "dropout_param { dropout_ratio: nan }", [X], 1, "dropout_ratio must be"),
    ("Eltwise", "", [X, (2, 4, 1, 1)], 1, "need one shape"),
    ("Eltwise", "eltwise_param { operation: MAX }", [X], 1, "at least 2 bottoms"),
    ("Eltwise", "", [X], 1, "at least 2 bottoms"),
    ("Eltwise", "eltwise_param { coeff: 1 }", [X, X], 1, "coeff is given 1 times, for 2"),
    ("Eltwise", "eltwise_param { operation: PROD coeff: [1, 1] }", [X, X], 1, "coeff requires"),
    ("Embed", "embed_param { num_output: 2 }", [ROWS], 1, "input_dim must be given"),
    ("Embed", "embed_param { input_dim: 2 }", [ROWS], 1, "num_output must be given"),
    ("EuclideanLoss", "", [ROWS, (2, 4)], 1, "as many values each, not 6 and 8"),
    ("EuclideanLoss", "", [ROWS, (3, 2)], 1, "one batch size, not 2 and 3"),
    ("Exp", "exp_param { base: 0 }", [X], 1, "base must be positive"),
    ("Flatten", "flatten_param { axis: 3 end_axis: 1 }", [X], 1, "end_axis 1 lies before axis 3"),
    ("Flatten", "flatten_param { end_axis: 4 }", [X], 1, "end_axis 4 is out of range"),
    ("HingeLoss", "", [ROWS, ROWS], 1, "need 2 labels, not 6"),
    ("InfogainLoss", "", [ROWS, (2,)], 1, "specify source, or a third bottom"),
    ("InfogainLoss", 'infogain_loss_param { source: "gone" }', [ROWS, (2,)], 1, "gone"),
    ("InfogainLoss", "", [ROWS, (2,), (2, 2)], 1, "9 values, but bottom 2 has 4"),
    ("InfogainLoss", "loss_param { normalize: true }", [ROWS, (2,), (3, 3)], 1, "normalize is not"),
    ("InnerProduct", "", [X], 1, "num_output must be given"),
    ("InnerProduct", "inner_product_param { num_output: 1 axis: -5 }", [X], 1, "axis -5 is out"),
    ("Log", "log_param { base: 1 }", [X], 1, "base must not be 1"),
    ("Log", "log_param { base: -2 }", [X], 1, "base must be positive"),
    ("LSTM", "", STEPS, 1, "num_output must be given"),
    ("LSTM", RECURRENT_BLOCK, [(4, 2, 3), (2, 4)], 1, "cont in bottom 1 must be"),
    ("LSTM", RECURRENT_BLOCK, [*STEPS, (4, 3)], 1, "static input in bottom 2"),
    (
        "LSTM",
        RECURRENT_BLOCK,
        [*STEPS, (1, 2, 3), (1, 2, 3)],
        1,
        "without expose_hidden, it takes 2 or 3",
    ),
    ("LSTM", RECURRENT_BLOCK, STEPS, 3, "without expose_hidden, it has 1 top"),
    ("LSTM", EXPOSED_BLOCK, [*STEPS, (1, 2, 3), (2, 3)], 3, "hidden state in bottom 3"),
    ("LSTMUnit", "", [(1, 2, 3), (1, 2, 9), (1, 2)], 2, "4H"),
    ("MultinomialLogisticLoss", "", [ROWS, (3,)], 1, "one batch size"),
    ("MultiStageMeanfield", HUGE_ITERATIONS, [X] * 3, 1, "num_iterations must be at most"),
    ("MVN", "", [(*X, 2)], 1, "at most 4 axes"),
    ("Parameter", "parameter_param { shape { dim: -1 } }", [], 1, "no dim below 0"),
    ("PReLU", "", [(3,)], 1, "a batch and a channel axis"),
    ("Reduction", "reduction_param { axis: 4 }", [X], 1, "axis 4 is out of range"),
    ("Reshape", "reshape_param { shape { dim: [-1, -1] } }", [X], 1, "one dim of -1"),
    ("Reshape", "reshape_param { shape { dim: [-2, -60] } }", [X], 1, "no other below 0"),
    ("Reshape", "reshape_param { shape { dim: [7, -1] } }", [X], 1, "cannot hold the 120 values"),
    ("Reshape", "reshape_param { shape { dim: [0, 0, 0] } }", [ROWS], 1, "has a 0 where"),
    ("Reshape", "reshape_param { axis: 5 }", [X], 1, "axis 5 is out of range"),
    ("Reshape", "reshape_param { axis: 1 num_axes: 4 }", [X], 1, "num_axes must be from -1 to 3"),
    ("Reshape", "", [X], 1, "cannot hold"),
    ("RNN", EXPOSED_BLOCK, STEPS, 2, "with expose_hidden, it takes 3 or 4"),
    ("RNN", EXPOSED_BLOCK, [*STEPS, (1, 2, 3)], 1, "with expose_hidden, it has 2 tops"),
    (
        "ROIAlignment",
        f"roi_alignment_param {{ {HUGE_BINS} }}",
        [X, (2, 5)],
        1,
        "pooled_w must be at",
    ),
    (
        "ROIPooling",
        f"roi_pooling_param {{ {HUGE_BINS} }}",
        [X, (2, 5)],
        1,
        "pooled_w must be at most",
    ),
    ("SigmoidCrossEntropyLoss", "", [ROWS, (2,)], 1, "as many values each"),
    ("Slice", "", [X], 3, "does not divide into 3 tops: specify slice_point"),
    ("Slice", "slice_param { slice_point: 1 }", [X], 3, "slice_point is given 1 times"),
    ("Slice", "slice_param { slice_point: [2, 2] }", [X], 3, "slice_point must increase"),
    ("Slice", "slice_param { slice_point: 0 }", [X], 2, "slice_point must increase"),
    ("Slice", "slice_param { slice_point: 5 }", [X], 2, "to at most 4"),
    ("Slice", "slice_param { axis: 1 slice_dim: 1 }", [X], 2, "either axis or slice_dim"),
    ("Softmax", "", [(3,)], 1, "axis 1 is out of range"),
    ("SoftmaxWithLoss", "", [ROWS, ROWS], 1, "need 2 labels, not 6"),
    ("SoftmaxWithLoss", "softmax_param { axis: 2 }", [(4, 2, 3), (2, 4)], 1, "one batch size"),
    ("Tile", "", [X], 1, "tiles must be given"),
    ("Tile", "tile_param { tiles: 2000000000 }", [X], 1, "2000000000|8000000000|8,000,000,000"),
]


@pytest.mark.parametrize(("kind", "settings", "shapes", "tops", "message"), INVALID_CASES)
def test_invalid_config_error_names_layer_and_field(kind, settings, shapes, tops, message):
    with pytest.raises(Error, match=rf'layer "it" \({kind}\): .*({message})'):
        build_layer_net(f'type: "{kind}" {settings}', *shapes, tops=tops)
