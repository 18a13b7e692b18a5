"""The detection layers in a trace, against a loop and against their own eager results."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jcaffe import Net
from jcaffe.layers.forks.array_ops import find_top_scores
from jcaffe.layers.forks.suppression import Suppression, suppress_boxes
from tests.frontend.programs import count_live_programs
from tests.layers.forks.test_ssd import create_detector, generate_random_boxes, suppress_greedily
from tests.support.compare import assert_close
from tests.support.layer_passes import build_layer_net, name_inputs
from tests.support.one_layer import sample_normal


def check_suppression(suppress, settings, count, size):
    rng = np.random.default_rng(count)
    boxes, classes = generate_random_boxes(rng, size).astype(np.float32), rng.integers(0, 3, size)
    scores = np.where(np.arange(size) < count, -np.arange(size), -np.inf).astype(np.float32)
    members = [np.flatnonzero(classes[:count] == label) for label in range(3)]
    expected = sorted(
        indices[i]
        for indices in members
        for i in suppress_greedily(boxes[indices].tolist(), settings.threshold, settings.eta)
    )
    (kept,), (kept_count,) = jax.device_get(suppress(scores[None], boxes[None], classes[None]))
    limit = None if settings.max_count < 0 else settings.max_count
    assert kept[:kept_count].tolist() == expected[:limit]


@given(st.integers(0, 300), st.floats(0.05, 0.9), st.sampled_from([1, 0.9]), st.integers(-1, 150))
def test_suppression_in_numpy_is_greedy_suppression_by_class(count, threshold, eta, max_count):
    settings = Suppression(threshold, eta, max_count)
    check_suppression(functools.partial(suppress_boxes, settings), settings, count, count + 1)


def test_compiled_suppression_is_greedy_suppression_by_class():
    settings = Suppression(0.8, eta=0.995, max_count=280)
    suppress = jax.jit(functools.partial(suppress_boxes, settings))
    for count in (0, 1, 128, 129, 300, 400):
        check_suppression(suppress, settings, count, 400)


@pytest.mark.parametrize("convert", [np.asarray, jax.device_put])
def test_equal_scores_keep_their_order_and_nan_is_last(convert):
    scores = convert(np.float32([-0.0, 2, 0, np.nan, 2, 0, -1]))
    assert find_top_scores(scores, 4)[1].tolist() == [1, 4, 0, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("count", [1, 37, 500])
def test_top_scores_match_a_stable_sort(dtype, count):
    scores = np.random.default_rng(count).standard_normal(200).round(1).astype(dtype)
    scores[:4] = np.inf, -np.inf, 1e-40, -1e-40
    expected = sorted(np.flatnonzero(scores > -1.5), key=lambda index: -scores[index])[:count]
    assert find_top_scores(scores, count, -1.5)[1].tolist() == expected


def create_ssd_case(fields, tops=1):
    text = f'type: "DetectionOutput" detection_output_param {{ num_classes: 3 {fields} }}'
    offsets, scores, priors = create_detector("").inputs.values()
    return text, tops, [(offsets, scores, priors), (offsets, scores * 0, priors)]


def create_yolo_case():
    text = """type: "Yolov3DetectionOutput" yolov3_detection_output_param {
        num_classes: 3 num_box: 2 confidence_threshold: 0.3 biases: [4, 3, 3, 5, 9, 14, 20, 11]
        mask: [3, 2, 0, 1] anchors_scale: [8, 4] }"""
    bottoms = sample_normal(2, 16, 2, 3), sample_normal(2, 16, 4, 6, seed=1)
    return text, 1, [bottoms, tuple(x - 9 for x in bottoms)]


def create_proposal_case():
    text = """type: "Proposal" proposal_param {
        ratio: [0.5, 2] scale: 3 pre_nms_topn: 20 post_nms_topn: 18 nms_thresh: 0.3 }"""
    info = np.float32([[48, 80, 1], [40, 70, 2]])
    return (
        text,
        2,
        [(sample_normal(2, 4, 3, 5, seed=i), sample_normal(2, 8, 3, 5) / 3, info) for i in (1, 2)],
    )


def create_box_output_case():
    text = """type: "BoxOutput" box_output_param {
        field_h: 12 field_w: 9 downsample_rate: 4 min_size: 5 fg_thr: 0.5 }"""
    return text, 2, [(sample_normal(2, 7, 3, 5),), (np.zeros((2, 7, 3, 5)),)]


SSD_FIELDS = "confidence_threshold: 0.7 keep_top_k: 30 nms_param { top_k: 10 }"
CASES = {
    "DetectionOutput": (functools.partial(create_ssd_case, SSD_FIELDS), (1, 1, 40, 7), 2),
    "TensorRT": (functools.partial(create_ssd_case, SSD_FIELDS, 2), (2, 1, 30, 7), 0),
    "Yolov3DetectionOutput": (create_yolo_case, (1, 1, 120, 7), 2),
    "Proposal": (create_proposal_case, (36, 5), 0),
    "BoxOutput": (create_box_output_case, (30, 5, 1, 1), 0),
}


@pytest.mark.parametrize("name", CASES)
def test_traced_output_is_eager_rows_padded_with_minus_one(name):
    create_case, padded_shape, axis = CASES[name]
    text, top_count, samples = create_case()
    net = build_layer_net(text, *(x.shape for x in samples[0]), tops=top_count)
    inputs = [name_inputs(*bottoms) for bottoms in samples]
    stacked = jax.tree.map(lambda *xs: np.stack(xs), *inputs)
    run = jax.jit(jax.vmap(lambda inputs: net.apply({}, {}, inputs)[0]))
    traced = jax.device_get(run(stacked))
    assert traced["y0"].shape == (2, *padded_shape)
    for index, sample in enumerate(inputs):
        for top, rows in net.apply({}, {}, sample)[0].items():
            valid, padding = np.split(traced[top][index], [rows.shape[axis]], axis)
            assert_close(valid, rows, 1e-5)
            assert (padding == -1).all() and (padding.size or name == "TensorRT")
    module = run.trace(stacked).lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "callback" not in module


def test_eager_calls_compile_nothing_for_a_new_image_size():
    text, _, [(_, _, info), _] = create_proposal_case()
    net = build_layer_net(text, (2, 4, 3, 5), (2, 8, 3, 5), (2, 3))
    net.apply({}, {}, name_inputs(sample_normal(2, 4, 3, 5), sample_normal(2, 8, 3, 5), info))
    before = count_live_programs()
    rows = net.apply(
        {}, {}, name_inputs(sample_normal(2, 4, 4, 7), sample_normal(2, 8, 4, 7), info)
    )[0]["y0"]
    assert len(rows) > 2 and count_live_programs() == before


def test_a_two_stage_detector_scans_over_images():
    text, _, samples = create_proposal_case()
    net = Net.from_string(f"""
        input: ["x0", "x1", "x2"] input_shape {{ dim: [2, 4, 3, 5] }}
        input_shape {{ dim: [2, 8, 3, 5] }} input_shape {{ dim: [2, 3] }}
        layer {{ bottom: ["x0", "x1", "x2"] top: "rois" {text} }}
        layer {{ type: "ROIPooling" bottom: ["x1", "rois"] top: "pool"
                 roi_pooling_param {{ pooled_h: 2 pooled_w: 2 spatial_scale: 0.0625 }} }}
        layer {{ name: "fc" type: "InnerProduct" bottom: "pool" top: "fc" loss_weight: 1
                 inner_product_param {{ num_output: 3 weight_filler {{ type: "xavier" }}
                                        bias_filler {{ value: 1 }} }} }}""")
    params, _ = net.init(jax.random.key(0))

    def compute_gradients(inputs):
        return jax.value_and_grad(net.loss, has_aux=True)(params, {}, inputs)

    inputs = [name_inputs(*bottoms) for bottoms in samples]
    traced = jax.lax.map(compute_gradients, jax.tree.map(lambda *xs: np.stack(xs), *inputs))
    (loss, (outputs, _)), grads = jax.tree.map(lambda x: np.asarray(x)[1], traced)
    (expected_loss, (expected, _)), expected_grads = compute_gradients(inputs[1])
    valid, padding = np.split(outputs["fc"], [len(expected["fc"])])
    assert_close((loss, valid, grads), (expected_loss, expected["fc"], expected_grads), 1e-5)
    assert padding.size and (padding == -1).all()
