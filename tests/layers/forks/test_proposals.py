"""The layers that make regions of interest, against loops and against OpenCV."""

import numpy as np
import pytest

from jcaffe.errors import NetError
from tests.onnx.models import assert_onnx_matches_layer
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

ANCHORS = "ratio: [0.5, 1.5] scale: [1, 2, 3.5] base_size: 8 feat_stride: 4"
SCORES, OFFSETS = np.abs(sample_normal(2, 12, 5, 7)), sample_normal(2, 24, 5, 7, seed=1) / 4


def format_proposal(fields=""):
    return f'type: "Proposal" proposal_param {{ {ANCHORS} {fields} }}'


def compute_area(box, extra):
    return max(box[2] - box[0] + extra, 0) * max(box[3] - box[1] + extra, 0)


def suppress_greedily(rows, limit, extra):
    """Return the rows (image, box, score) that overlap no earlier kept row by over ``limit``."""
    kept = []
    for row in rows:
        for other in kept:
            a, b = row[1:5], other[1:5]
            intersection = compute_area([*np.maximum(a, b)[:2], *np.minimum(a, b)[2:]], extra)
            if (
                intersection / (compute_area(a, extra) + compute_area(b, extra) - intersection)
                > limit
            ):
                break
        else:
            kept.append(row)
    return kept


def compute_reference_proposals(n, info, pre_nms_count, post_nms_count):
    rows = []
    # 8 / sqrt(0.5) rounds to 11, and half of that up to 6. 1.5 times 7 rounds up to 11.
    sides = [(w * scale, h * scale) for w, h in ((11, 6), (7, 11)) for scale in (1, 2, 3.5)]
    for i, j, a in np.ndindex(5, 7, 6):
        (w, h), (dx, dy, dw, dh) = sides[a], OFFSETS[n, 4 * a : 4 * a + 4, i, j]
        x, y, w, h = 4 + 4 * j + dx * w, 4 + 4 * i + dy * h, w * np.exp(dw), h * np.exp(dh)
        left, right = np.clip([x - w / 2, x + w / 2], 0, info[1] - 1)
        top, bottom = np.clip([y - h / 2, y + h / 2], 0, info[0] - 1)
        large = bottom - top + 1 >= 6 * info[2] and right - left + 1 >= 6 * info[2:4][-1]
        rows.append([n, left, top, right, bottom, SCORES[n, 6 + a, i, j] * large])
    return suppress_greedily(sorted(rows, key=lambda row: -row[5])[:pre_nms_count], 0.5, 1)[
        :post_nms_count
    ]


@pytest.mark.parametrize(
    ("info", "pre_nms_count", "post_nms_count"),
    [
        ([[20, 28, 1.5], [17, 25, 2]], 40, 300),
        ([[20, 28, 1, 2.5, 9, 9], [17, 25, 2, 0.5, 9, 9]], 6000, 12),
        ([[20, 28, 3], [17, 25, 9]], 6000, 300),  # Small boxes come last, with a score of 0.
    ],
)
def test_proposal(info, pre_nms_count, post_nms_count, tmp_path):
    text = format_proposal(
        f"min_size: 6 nms_thresh: 0.5 pre_nms_topn: {pre_nms_count} post_nms_topn: {post_nms_count}"
    )
    layer = OneLayer(text, SCORES, OFFSETS, np.float32(info), tops=2)
    rows = np.array(
        [
            row
            for n in (0, 1)
            for row in compute_reference_proposals(n, info[n], pre_nms_count, post_nms_count)
        ]
    )
    assert_close(layer.run()[0], [rows[:, :5], rows[:, 5]], 1e-6)
    assert_onnx_matches_layer(tmp_path, layer)


def test_proposal_matches_opencv_which_has_no_min_size_and_adds_rows_of_zeros(tmp_path):
    layer = OneLayer(
        format_proposal("min_size: 0"), SCORES[:1], OFFSETS[:1], np.float32([[20, 28, 1]])
    )
    actual = layer.run_jcaffe()
    assert 20 < len(actual) < 210
    assert_close(actual, layer.run_opencv(tmp_path)[: len(actual)], 1e-6)


FIELDS = "field_w: [9, 20] field_h: [12, 16] downsample_rate: [4, 8]"
MEAN, STD = np.array([0.1, 0, -0.2, 0.3]), np.array([0.5, 0.6, 0.7, 0.8])
REGRESSION_BLOCK = f"bbox_reg_param {{ bbox_mean: {MEAN.tolist()} bbox_std: {STD.tolist()} }}"
SCALES = [sample_normal(2, 7, 6, 8), sample_normal(2, 7, 3, 4, seed=1)]


def format_box_output(fields=""):
    return f'type: "BoxOutput" box_output_param {{ {FIELDS} {fields} }} {REGRESSION_BLOCK}'


def compute_reference_boxes(n, scales, pre_nms_count, post_nms_count):
    rows = []
    for maps, field, rate in zip(scales, ((9, 12), (20, 16)), (4, 8), strict=True):
        for i, j in np.ndindex(maps.shape[2:]):
            background, *classes = maps[n, :3, i, j]
            offsets = maps[n, 3:, i, j] * STD + MEAN
            sides = np.exp(offsets[2:]).clip(1 / 2, 2) * field
            centre = (np.array([j, i]) + 0.5) * rate + offsets[:2].clip(-0.5, 0.5) * field
            low = np.maximum(centre - sides / 2, 0)
            high = np.minimum(low + sides, (32, 24))
            if max(classes) >= background and min(high - low) >= 6:
                rows.append([n, *low, *high, max(classes) - background])
    return suppress_greedily(
        sorted(rows, key=lambda row: row[5])[::-1][: pre_nms_count or None], 0.5, 0
    )[: post_nms_count or None]


@pytest.mark.parametrize(("pre_nms_count", "post_nms_count"), [(0, 0), (9, 0), (30, 5)])
def test_box_output(pre_nms_count, post_nms_count, tmp_path):
    scales = [
        np.concatenate([maps[:, :3].round(), maps[:, 3:]], axis=1) for maps in SCALES
    ]  # Ties.
    text = format_box_output(
        f"min_size: 6 max_nms_num: {pre_nms_count} max_post_nms_num: {post_nms_count}"
    )
    layer = OneLayer(text, *scales, tops=2)
    rows = np.array(
        [
            row
            for n in (0, 1)
            for row in compute_reference_boxes(n, scales, pre_nms_count, post_nms_count)
        ]
    )
    assert_close(layer.run()[0], [rows[:, :5, None, None], rows[..., None, None]], 1e-6)
    assert_onnx_matches_layer(tmp_path, layer)


def test_box_output_returns_placeholder_without_candidates(tmp_path):
    layer = OneLayer(format_box_output("fg_thr: 99"), *SCALES, tops=2)
    assert [top.ravel().tolist() for top in layer.run()[0]] == [[0, 1, 1, 10, 10], [0] * 6]
    assert_onnx_matches_layer(tmp_path, layer)


def test_decode_bbox(tmp_path):
    offsets, rois = sample_normal(2, 8), np.float32([[1, 2, 3, 11, 7], [0, -4, 0, 5.5, 30]])
    deltas, sides = offsets[:, 4:] * STD + MEAN, rois[:, 3:] - rois[:, 1:3] + 1
    centres = (rois[:, 1:3] + rois[:, 3:]) / 2 + deltas[:, :2] * sides
    halves = (sides * np.exp(deltas[:, 2:]) - 1) / 2
    layer = OneLayer(f'type: "DecodeBBox" {REGRESSION_BLOCK}', offsets, rois[..., None, None])
    expected = np.hstack([rois[:, :1], centres - halves, centres + halves])
    assert_close(assert_onnx_matches_layer(tmp_path, layer), expected[..., None, None], 1e-6)
    with pytest.raises(NetError, match="only for the TEST phase"):
        OneLayer('type: "DecodeBBox"', offsets, rois, phase="train")


GRIDS = [maps.shape for maps in SCALES]
MAPS = [SCORES.shape, OFFSETS.shape]


@pytest.mark.parametrize(
    ("text", "shapes", "message"),
    [
        ('type: "Proposal"', [*MAPS, (2, 3)], "ratio and scale must"),
        (format_proposal("ratio: 1"), [*MAPS, (2, 3)], "9 anchors"),
        (format_proposal("post_nms_topn: 0"), [*MAPS, (2, 3)], "post_nms_topn"),
        (format_proposal("nms_thresh: -1"), [*MAPS, (2, 3)], "nms_thresh"),
        (format_proposal(), [*MAPS, (1, 6)], "each image's height"),
        (format_proposal(), [(1, 12, 5, 7), (1, 24, 5, 7), (2, 3)], "each image's height"),
        (format_box_output(), GRIDS[:1], "each bottom needs"),
        (format_box_output('nms_type: "IOMU"'), GRIDS, "nms_type"),
        (format_box_output("field_xyr: 0"), GRIDS, "field_xyr"),
        (format_box_output(), [GRIDS[0], (2, 8, 3, 4)], "channels"),
        ('type: "DecodeBBox"', [(3, 12), (3, 5)], "8 offsets"),
        (
            'type: "DecodeBBox" bbox_reg_param { bbox_mean: 0 bbox_std: 1 }',
            [(3, 8), (3, 5)],
            "four",
        ),
    ],
)
def test_error_names_invalid_field(text, shapes, message):
    with pytest.raises(NetError, match=rf'layer "it" .*{message}'):
        OneLayer(text, *map(np.zeros, shapes))
