"""SSD's layers, against loops and against OpenCV."""

import numpy as np
import pytest

from jcaffe.errors import JcaffeWarning, NetError
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

X, IMAGE = sample_normal(2, 4, 3, 5), sample_normal(2, 3, 30, 40)
PRIOR_BOX = (
    'type: "PriorBox" prior_box_param { min_size: [8.5, 12] max_size: [18.5, 27] '
    "aspect_ratio: [4, 0.25, 1] flip: true variance: [0.1, 0.2, 0.3, 0.4] %s }"
)


def test_permute_appends_omitted_axes():
    y = OneLayer('type: "Permute" permute_param { order: [2, 0] }', X).run_jcaffe()
    np.testing.assert_array_equal(y, X.transpose(2, 0, 1, 3))


@pytest.mark.parametrize(("across", "shared"), [(True, True), (False, False)])
def test_normalize(across, shared):
    fields = f"across_spatial: {across} channel_shared: {shared} eps: 0.5"
    layer, expected = OneLayer(f'type: "Normalize" norm_param {{ {fields} }}', X), np.empty_like(X)
    for n, c, h, w in np.ndindex(X.shape):
        norm = np.sqrt(np.square(X[n] if across else X[n, :, h, w]).sum() + 0.5)
        expected[n, c, h, w] = X[n, c, h, w] / norm * layer.blobs["scale"][() if shared else c]
    assert_close(layer.run_jcaffe(), expected, 1e-6)


def test_normalization_returns_unit_rows_and_preserves_zeros():
    y = OneLayer('type: "L2Normalization"', np.float32([[3, -4], [0, 0]])).run_jcaffe()
    assert_close(y, np.array([[0.6, -0.8], [0, 0]]), 1e-6)


@pytest.mark.parametrize(
    ("fields", "engine", "image", "step", "offset"),
    [
        ("", None, (30, 40), (10, 8), 0.5),
        (
            "clip: true img_h: 50 img_w: 60 step_h: 7 step_w: 9 offset: 0.25",
            None,
            (50, 60),
            (7, 9),
            0.25,
        ),
        ("img_size: 30 step: 6", "whole_pixels", (30, 30), (6, 6), 0.5),
        ("clip: true", "opencv", (30, 40), (10, 8), 0.5),
    ],
)
def test_prior_box(fields, engine, image, step, offset):
    expected = []
    for row, column in np.ndindex(3, 5):
        x, y = (column + offset) * step[1], (row + offset) * step[0]
        for low, high in ((8.5, 18.5) if engine == "opencv" else (8, 18), (12, 27)):
            middle = np.sqrt(low * high)
            for w, h in ((low, low), (middle, middle), (low * 2, low / 2), (low / 2, low * 2)):
                expected.append([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
    expected = np.array(expected) / (image[::-1] * 2)
    top = OneLayer(PRIOR_BOX % fields, X, IMAGE, engines={"it": engine}).run_jcaffe()
    assert_close(top[0, 0], (expected.clip(0, 1) if "clip" in fields else expected).ravel(), 1e-6)
    assert_close(top[0, 1], np.tile([0.1, 0.2, 0.3, 0.4], len(expected)), 1e-6)


def test_faceboxes_priors_are_dense_and_a_pixel_smaller():
    text = 'type: "PriorBox" prior_box_param { min_size: [32, 64, 128] img_size: 1 step: 32 }'
    priors = (
        OneLayer(text, X, IMAGE, engines={"it": "faceboxes"}).run_jcaffe()[0, 0].reshape(15, 21, 4)
    )
    centres, sizes = (priors[0, :, :2] + priors[0, :, 2:]) / 2, priors[0, :, 2:] - priors[0, :, :2]
    small = [[x, y] for y in (0, 8, 16, 24) for x in (0, 8, 16, 24)]
    assert centres.tolist() == [*small, [0, 0], [16, 0], [0, 16], [16, 16], [16, 16]]
    assert sizes.tolist() == [[31, 31]] * 16 + [[63, 63]] * 4 + [[127, 127]]


@pytest.mark.parametrize(
    ("field", "engine", "plain"),
    [("denser_prior_boxes: true", None, None), ("clip: false", "textboxes", "opencv")],
)
def test_textboxes_repeats_each_prior_on_its_cells_lower_edge(field, engine, plain):
    single = (
        OneLayer(PRIOR_BOX % "clip: false", X, IMAGE, engines={"it": plain})
        .run_jcaffe()
        .reshape(2, -1, 4)
    )
    double = (
        OneLayer(PRIOR_BOX % field, X, IMAGE, engines={"it": engine}).run_jcaffe().reshape(2, -1, 4)
    )
    assert_close(double[:, ::2], single, 1e-6)
    assert_close(double[0, 1::2], single[0] + [0, 5 / 30, 0, 5 / 30], 1e-6)


def compute_overlap(a, b):
    w, h = (min(a[i + 2], b[i + 2]) - max(a[i], b[i]) for i in (0, 1))
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return w * h / (areas - w * h) if w > 0 and h > 0 else 0


def suppress_greedily(candidates, threshold, eta=1):
    kept = []
    for i, box in enumerate(candidates):
        if all(compute_overlap(box, candidates[k]) <= threshold for k in kept):
            kept.append(i)
            threshold *= eta if threshold > 0.5 else 1
    return kept


def generate_random_boxes(rng, count):
    corners = rng.uniform(0, 0.7, (count, 2))
    return np.hstack([corners, corners + rng.uniform(0.1, 0.4, (count, 2))])


def create_detector(fields, locations=1):
    rng = np.random.default_rng(0)
    priors = np.stack([generate_random_boxes(rng, 40), np.tile([0.1, 0.15, 0.2, 0.25], (40, 1))])
    bottoms = (
        sample_normal(2, 160 * locations) / 2,
        rng.random((2, 120)),
        priors.reshape(1, 2, -1),
    )
    text = f'type: "DetectionOutput" detection_output_param {{ num_classes: 3 {fields} }}'
    return OneLayer(text, *(bottom.astype(np.float32) for bottom in bottoms))


def decode_box(code, offset, prior):
    size = np.tile(prior[2:] - prior[:2], 2)
    if code != "CENTER_SIZE":
        return prior + offset * (size if code == "CORNER_SIZE" else 1)
    x, y = (prior[:2] + prior[2:]) / 2 + offset[:2] * size[:2]
    w, h = np.exp(offset[2:]) * size[:2]
    return np.array([x - w / 2, y - h / 2, x + w / 2, y + h / 2])


@pytest.mark.parametrize(
    ("code", "shared", "encoded", "keep", "background"),
    [
        ("CENTER_SIZE", True, False, 9, 0),
        ("CENTER_SIZE", False, True, -1, 1),
        ("CORNER", True, False, 100, -1),
        ("CORNER_SIZE", False, False, 5, 0),
    ],
)
def test_detection_output(code, shared, encoded, keep, background):
    layer = create_detector(
        f"code_type: {code} share_location: {shared} variance_encoded_in_target: {encoded} "
        f"keep_top_k: {keep} background_label_id: {background} confidence_threshold: 0.4 "
        "nms_param { nms_threshold: 0.6 top_k: 22 eta: 0.9 }",
        1 if shared else 3,
    )
    offsets, scores, priors = layer.inputs.values()
    offsets, scores = offsets.reshape(2, 40, -1, 4), scores.reshape(2, 40, 3)
    priors, variances = priors.reshape(2, 40, 4)
    expected = []
    for image in range(2):
        rows = []
        for label in set(range(3)) - {background}:
            class_offsets = offsets[image, :, 0 if shared else label] * (
                1 if encoded else variances
            )
            score = scores[image, :, label]
            best = [p for p in np.argsort(-score) if score[p] > 0.4][:22]
            candidates = [decode_box(code, class_offsets[p], priors[p]) for p in best]
            rows += [
                [image, label, score[best[i]], *candidates[i]]
                for i in suppress_greedily(candidates, 0.6, 0.9)
            ]
        rows = sorted(rows, key=lambda row: -row[2])[: keep if keep >= 0 else None]
        expected += sorted(rows, key=lambda row: row[1])
    assert_close(layer.run_jcaffe(), np.array([[expected]]), 1e-6)


def test_refinedet_matches_ssd_on_refined_priors():
    fields = "num_classes: 3 code_type: CENTER_SIZE confidence_threshold: 0.1 objectness_score: 0.2"
    text = f'type: "DetectionOutput" detection_output_param {{ {fields} }}'
    offsets, scores, priors = create_detector("").inputs.values()
    objectness, deltas = sample_normal(2, 80, seed=1), sample_normal(2, 160, seed=2)
    rows = OneLayer(text, offsets, scores, priors, objectness, deltas).run_jcaffe()[0, 0]

    boxes, variances = priors.reshape(2, 40, 4)
    pairs = zip(deltas[1].reshape(40, 4) * variances, boxes, strict=True)
    refined = np.stack([[decode_box("CENTER_SIZE", *pair) for pair in pairs], variances])
    kept = scores[1:] * (objectness[1, 1::2] >= 0.2).repeat(3)
    expected = OneLayer(text, offsets[1:], kept, refined.reshape(1, 2, -1), IMAGE[1:]).run_jcaffe()[
        0, 0
    ]
    assert_close(rows[rows[:, 0] == 1, 1:], expected[:, 1:], 1e-6)


def test_textboxes_plus_plus_adds_a_quadrilateral_to_each_box():
    text = 'type: "DetectionOutput" detection_output_param { num_classes: 3 code_type: 2 %s }'
    _, scores, priors = create_detector("").inputs.values()
    offsets = sample_normal(2, 40, 12)
    plain = OneLayer(text % "", offsets[..., :4], scores, priors).run_jcaffe()[0, 0]
    rows = OneLayer(text % "use_polygon: true", offsets, scores, priors).run_jcaffe()[0, 0]
    np.testing.assert_array_equal(rows[:, :7], plain)
    for row in rows:
        image = int(row[0])
        p = np.flatnonzero(scores[image] == row[2])[0] // 3
        left, top, right, bottom = priors.reshape(2, 40, 4)[0, p]
        deltas = offsets[image, p, 4:].reshape(4, 2) * [0.1 * (right - left), 0.15 * (bottom - top)]
        corners = [[left, top], [right, top], [right, bottom], [left, bottom]]
        assert_close(row[7:], (corners + deltas).ravel(), 1e-6)

    empty = OneLayer(text % "use_polygon: true confidence_threshold: 2", offsets, scores, priors)
    assert empty.run_jcaffe().shape == (1, 1, 2, 15)


def test_with_no_detections_each_image_gets_a_row_of_minus_one():
    assert create_detector("confidence_threshold: 2").run_jcaffe().tolist() == [
        [[[0] + [-1] * 6, [1] + [-1] * 6]]
    ]


def test_save_output_param_warns_and_writes_nothing(tmp_path):
    with pytest.warns(JcaffeWarning, match="save_output_param"):
        create_detector(
            f'save_output_param {{ output_directory: "{tmp_path}/results" }}'
        ).run_jcaffe()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("code", "clip"), [("CORNER", 0), ("CENTER_SIZE", 1)])
def test_detection_output_matches_opencv(code, clip, tmp_path):
    layer = create_detector(
        f"code_type: {code} clip: {clip} keep_top_k: 12 share_location: true "
        "background_label_id: 0 nms_param { nms_threshold: 0.3 }"
    )
    rows = layer.run_jcaffe()[0, 0]  # OpenCV orders an image's rows by score alone.
    assert_close(
        rows[np.lexsort([-rows[:, 2], rows[:, 0]])], layer.run_opencv(tmp_path)[0, 0], 1e-6
    )


def test_prior_box_matches_opencv(tmp_path):
    text = PRIOR_BOX.replace("[4, 0.25, 1]", "[2, 3]") % "clip: true step: 7"
    layer = OneLayer(text, X, IMAGE, engines={"it": "opencv"})
    assert_close(layer.run_jcaffe(), layer.run_opencv(tmp_path), 1e-6)


EXPLICIT_SIZES_BLOCK = (
    "prior_box_param { width: [9.4, 25] height: [15, 6.5] step: 8 variance: 0.2 clip: true }"
)


def test_explicit_prior_sizes_match_opencv(tmp_path):
    expected = OneLayer(f'type: "PriorBox" {EXPLICIT_SIZES_BLOCK}', X, IMAGE).run_opencv(tmp_path)
    assert_close(
        OneLayer(f'type: "PriorBoxClustered" {EXPLICIT_SIZES_BLOCK}', X, IMAGE).run_jcaffe(),
        expected,
        1e-6,
    )


def test_explicit_prior_sizes_keep_their_order():
    clustered = OneLayer(f'type: "PriorBoxClustered" {EXPLICIT_SIZES_BLOCK}', X, IMAGE).run_jcaffe()
    assert_close(
        OneLayer(f'type: "PriorBox" {EXPLICIT_SIZES_BLOCK}', X, IMAGE).run_jcaffe(), clustered, 0
    )
    height, width = IMAGE.shape[2:]
    second_cell = clustered[0, 0, 8:16].reshape(2, 4) * ([width, height] * 2)
    assert_close(second_cell, np.array([[7.3, 0, 16.7, 11.5], [0, 0.75, 24.5, 7.25]]), 1e-6)


@pytest.mark.parametrize(
    ("type", "fields", "message"),
    [
        ("PriorBoxClustered", "min_size: 3", "once for every box"),
        ("PriorBoxClustered", "width: [1, 2] height: 1", "once for every box"),
        ("PriorBoxClustered", "width: 1 height: 0", "positive"),
        ("PriorBox", "width: 1 height: 1 min_size: 3", "exclude min_size"),
    ],
)
def test_invalid_prior_sizes_are_rejected(type, fields, message):
    with pytest.raises(NetError, match=message):
        OneLayer(f'type: "{type}" prior_box_param {{ {fields} }}', X, IMAGE)
