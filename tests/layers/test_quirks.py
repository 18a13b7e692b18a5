"""Edge cases in which jcaffe deliberately matches Caffe."""

import math

import numpy as np
import pytest

from tests.support.compare import assert_close
from tests.support.layer_passes import build_layer_net, run_layer_passes

NAN = math.nan

# Where autodiff could choose otherwise, the forward is written so that it agrees.
parametrize_backward = pytest.mark.parametrize("backward", ["hand", "auto"])


def assert_values_close(actual, expected):
    assert_close(np.asarray(actual), np.asarray(expected), 1e-5)


@parametrize_backward
@pytest.mark.parametrize(
    ("text", "slope"),
    [
        ('type: "ReLU"', 0),
        ('type: "ReLU" relu_param { negative_slope: 0.1 }', 0.1),
        ('type: "PReLU"', 0.25),
        ('type: "ELU" elu_param { alpha: 0.6 }', 0.6),
    ],
)
def test_rectifier_at_zero_has_slope_of_its_negative_side(text, slope, backward):
    assert_values_close(run_layer_passes(text, [[0, 2]], backward=backward).dx, [[slope, 1]])


@parametrize_backward
@pytest.mark.parametrize(
    "text", ['type: "AbsVal"', 'type: "Reduction" reduction_param { operation: ASUM }']
)
def test_abs_gradient_is_zero_at_zero(text, backward):
    assert_values_close(run_layer_passes(text, [-2, 0, 3], backward=backward).dx, [-1, 0, 1])


@parametrize_backward
def test_clip_at_bound_has_slope_one(backward):
    clip = 'type: "Clip" clip_param { min: -1 max: 2 }'
    assert_values_close(run_layer_passes(clip, [-3, -1, 2, 4], backward=backward).dx, [0, 1, 1, 0])


@parametrize_backward
def test_eltwise_max_breaks_ties_toward_bottom_1(backward):
    bottoms = [1, 1, 0, 1], [1, 0, 1, 1], [1, 1, 1, 2]
    dxs = run_layer_passes(
        'type: "Eltwise" eltwise_param { operation: MAX }', *bottoms, backward=backward
    ).dxs
    assert_values_close(dxs, [[0, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1]])


@pytest.mark.parametrize(
    "text",
    [
        'type: "Pooling" pooling_param { kernel_size: 2 }',
        'type: "SPP" spp_param { pyramid_height: 1 }',
    ],
)
def test_max_pooling_selects_first_maximum(text):
    assert_values_close(run_layer_passes(text, [[[[0, 5], [5, 5]]]]).dx, [[[[0, 1], [0, 0]]]])


def test_max_pooling_ignores_nan_and_returns_plane_indices():
    x = [[[[NAN, 1], [3, 2]], [[4, 9], [NAN, 0]]]]
    y, mask = run_layer_passes('type: "Pooling" pooling_param { kernel_size: 2 }', x, tops=2).ys
    assert_values_close([y.ravel(), mask.ravel()], [[3, 9], [2, 1]])


def test_average_pooling_counts_padding_but_not_overhang():
    text = 'type: "Pooling" pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }'
    y = run_layer_passes(text, np.ones((1, 1, 4, 4))).y[0, 0]
    assert_values_close([*y[0], y[-1, -1]], [4 / 9, 2 / 3, 1 / 3, 1 / 4])


def test_padding_on_one_axis_drops_last_window_of_both():
    text = 'type: "Pooling" pooling_param { kernel_h: 2 kernel_w: 1 stride: 2 pad_h: 1 pad_w: 0 }'
    assert build_layer_net(text, (1, 1, 3, 4)).shapes["y0"] == (1, 1, 2, 2)


def test_spp_does_not_flatten_single_level():
    net = build_layer_net('type: "SPP" spp_param { pyramid_height: 1 }', (2, 3, 4, 5))
    assert net.shapes["y0"] == (2, 3, 1, 1)


def test_pad_w_defaults_to_zero_with_pad_h():
    text = 'type: "Convolution" convolution_param { num_output: 1 kernel_size: 1 pad_h: 2 }'
    assert build_layer_net(text, (1, 1, 3, 3)).shapes["y0"] == (1, 1, 7, 3)


def test_untrained_batch_norm_multiplies_by_316():
    assert_values_close(
        run_layer_passes('type: "BatchNorm"', [[1, -2]]).y, [[316.22777, -632.45553]]
    )


def test_batch_norm_stores_unbiased_variance_but_divides_by_biased():
    passes = run_layer_passes('type: "BatchNorm"', [[1], [3]], phase="train")
    assert_values_close(passes.y, [[-1], [1]])
    assert_values_close(
        [passes.state[name] for name in ("mean", "variance", "factor")], [[2], [2], [1]]
    )


def test_mvn_returns_4d_zeros_for_matrix():
    assert_values_close(run_layer_passes('type: "MVN"', [[1, 2, 4]]).y, np.zeros((1, 3, 1, 1)))


def test_mvn_adds_eps_outside_root():
    assert_values_close(
        run_layer_passes('type: "MVN" mvn_param { eps: 1 }', [[[0, 4]]]).y.ravel(), [-2 / 3, 2 / 3]
    )


def test_power_zero_is_one_and_scale_zero_ignores_input():
    x = [0, -2, math.inf]
    assert_values_close(run_layer_passes('type: "Power" power_param { power: 0 }', x).y, [1, 1, 1])
    assert_values_close(
        run_layer_passes('type: "Power" power_param { power: 2 scale: 0 shift: 3 }', x).y, [9, 9, 9]
    )


def test_threshold_is_strict():
    assert_values_close(
        run_layer_passes('type: "Threshold" threshold_param { threshold: 1 }', [0, 1, 2]).y,
        [0, 0, 1],
    )


def test_shared_prelu_slope_has_no_axes():
    passes = run_layer_passes('type: "PReLU" prelu_param { channel_shared: true }', [[-1, -2]])
    assert_values_close(passes.dparams["slope"], -3)


def test_embed_has_bias_by_default_and_truncates_its_indices():
    text = 'type: "Embed" embed_param { num_output: 1 input_dim: 2 }'
    y = run_layer_passes(text, [1.9, -0.5], blobs={"weight": [[10], [20]], "bias": [1]}).y
    assert_values_close(y, [[21], [11]])


def test_tile_repeats_whole_axis():
    assert_values_close(
        run_layer_passes('type: "Tile" tile_param { tiles: 2 }', [[1, 2]]).y, [[1, 2, 1, 2]]
    )


def test_crop_without_offset_is_not_centred():
    assert_values_close(
        run_layer_passes('type: "Crop" crop_param { axis: 1 }', [[1, 2, 3]], [[0]]).y, [[1]]
    )


def test_negative_reshape_axis_counts_from_after_last():
    text = 'type: "Reshape" reshape_param { shape { dim: 1 } axis: -1 }'
    assert build_layer_net(text, (2, 3)).shapes["y0"] == (2, 3, 1)


@pytest.mark.parametrize(("top_k", "indices"), [(1, [3]), (4, [3, 0, 2, 1])])
def test_argmax_puts_higher_index_first_on_tie(top_k, indices):
    y = run_layer_passes(f'type: "ArgMax" argmax_param {{ top_k: {top_k} }}', [[5, 0.0, -0.0, 5]]).y
    assert_values_close(y, [[indices]])


def test_argmax_with_axis_and_out_max_val_returns_values():
    assert_values_close(
        run_layer_passes('type: "ArgMax" argmax_param { axis: 1 out_max_val: true }', [[3, 7]]).y,
        [[7]],
    )


def test_argmax_without_axis_pads_its_top_to_bottoms_rank():
    net = build_layer_net(
        'type: "ArgMax" argmax_param { top_k: 3 out_max_val: true }', (5, 2, 2, 2)
    )
    assert net.shapes["y0"] == (5, 2, 3, 1)


def test_accuracy_counts_tie_as_incorrect():
    assert_values_close(
        run_layer_passes('type: "Accuracy"', [[1, 1], [1, 1], [0, 1], [1, 0]], [0, 1, 1, 1]).y, 0.25
    )


def test_accuracy_of_no_positions_is_zero():
    ys = run_layer_passes(
        'type: "Accuracy" accuracy_param { ignore_label: 1 }', [[0, 1]], [1], tops=2
    ).ys
    assert ys[0] == 0 and not ys[1].any()


@pytest.mark.parametrize(
    ("score", "backward"), [(-200, "hand"), (-200, "auto"), (-math.inf, "hand")]
)
def test_softmax_loss_clamps_loss_but_not_gradient(score, backward):
    passes = run_layer_passes('type: "SoftmaxWithLoss"', [[0, score]], [1], backward=backward)
    assert_values_close(passes.y, 87.3365)
    assert_values_close(passes.dx, [[1, -1]])


@parametrize_backward
def test_infogain_loss_clamps_loss_but_not_gradient(backward):
    passes = run_layer_passes(
        'type: "InfogainLoss"', [[0, -200]], [1], np.eye(2), backward=backward
    )
    assert_values_close(passes.y, 46.0517)
    assert_values_close(passes.dx, [[1, -1]])


@parametrize_backward
def test_multinomial_loss_clamps_loss_and_gradient(backward):
    passes = run_layer_passes('type: "MultinomialLogisticLoss"', [[1, 0]], [1], backward=backward)
    assert_values_close(passes.y, 46.0517)
    assert_values_close(passes.dx, [[0, -1e20]])


def test_loss_with_every_label_ignored_is_zero():
    passes = run_layer_passes(
        'type: "SoftmaxWithLoss" loss_param { ignore_label: 255 }', [[1, 2]], [255]
    )
    assert passes.y == 0 and not passes.dx.any()


def test_normalization_overrides_legacy_normalize():
    def compute_loss(settings):
        text = f'type: "SoftmaxWithLoss" loss_param {{ {settings} }}'
        return run_layer_passes(text, np.zeros((2, 2, 3)), np.zeros((2, 3))).y / math.log(2)

    assert_values_close(
        [compute_loss("normalize: false"), compute_loss("normalize: false normalization: VALID")],
        [3, 1],
    )


def test_sigmoid_loss_divides_by_batch_size_by_default():
    assert_values_close(
        run_layer_passes('type: "SigmoidCrossEntropyLoss"', np.zeros((2, 3)), np.ones((2, 3))).y,
        3 * math.log(2),
    )


@parametrize_backward
def test_sigmoid_loss_truncates_soft_target_before_ignoring_it(backward):
    text = 'type: "SigmoidCrossEntropyLoss" loss_param { ignore_label: 0 }'
    assert_values_close(
        run_layer_passes(text, [[0, 0]], [[0.7, 1]], backward=backward).dx, [[0, -0.5]]
    )


def test_euclidean_loss_needs_only_equal_counts():
    assert_values_close(
        run_layer_passes('type: "EuclideanLoss"', [[[1, 2], [3, 4]]], [[1, 2, 3, 0]]).y, 8
    )


@parametrize_backward
def test_hinge_loss_gradient_is_zero_at_margin(backward):
    assert_values_close(
        run_layer_passes('type: "HingeLoss"', [[1, -1, 0]], [0], backward=backward).dx, [[0, 0, 1]]
    )


@parametrize_backward
@pytest.mark.parametrize("legacy", ["false", "true"])
def test_contrastive_loss_gradient_is_zero_at_margin_and_zero_distance(legacy, backward):
    text = f'type: "ContrastiveLoss" contrastive_loss_param {{ legacy_version: {legacy} }}'
    passes = run_layer_passes(text, [[1, 0], [0, 0]], np.zeros((2, 2)), [0, 0.5], backward=backward)
    assert_values_close(passes.y, 0.25)
    assert_values_close(passes.dx, np.zeros((2, 2)))


def test_top_of_rnn_is_not_its_hidden_state():
    text = 'type: "RNN" recurrent_param { num_output: 1 weight_filler { value: 1 } }'
    passes = run_layer_passes(text, [[[0.5]]], [[0]])
    assert_values_close(passes.state["h"], [[math.tanh(0.5)]])
    assert_values_close(passes.y, [[[math.tanh(math.tanh(0.5))]]])


def test_lstm_gate_order_is_input_forget_output_candidate():
    c, h = run_layer_passes('type: "LSTMUnit"', [[[3]]], [[[50, -50, 0, 0.5]]], [[1]], tops=2).ys
    assert_values_close([c.item(), h.item()], [math.tanh(0.5), math.tanh(math.tanh(0.5)) / 2])
