"""YOLO's layers, against loops."""

import numpy as np
import pytest

from tests.layers.forks.test_ssd import suppress_greedily
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

BIASES = np.array([[4, 3], [3, 5], [9, 14], [20, 11]])
FIELDS = f"num_classes: 3 num_box: 2 confidence_threshold: 0.3 biases: {BIASES.ravel().tolist()}"


@pytest.mark.parametrize("reverse", [False, True])
def test_reorg_has_darknets_order(reverse):
    x = sample_normal(2, 8, 4, 6)
    flat, expected = x.ravel(), np.empty(x.size)
    for i, (n, c, h, w) in enumerate(np.ndindex(x.shape)):
        offset, channel = divmod(c, 2)
        index = (n, channel, 2 * h + offset // 2, 2 * w + offset % 2)
        j = np.ravel_multi_index(index, (2, 2, 8, 12))
        expected[j if reverse else i] = flat[i if reverse else j]
    y = OneLayer(f'type: "Reorg" reorg_param {{ stride: 2 reverse: {reverse} }}', x).run_jcaffe()
    assert_close(y, expected.reshape((2, 2, 8, 12) if reverse else (2, 32, 2, 3)), 0)


def compute_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def select_best_softmax(scores):
    return [(scores.argmax(), np.exp(scores).max() / np.exp(scores).sum())]


def enumerate_sigmoids(scores):
    return enumerate(compute_sigmoid(scores))


def compute_reference_detections(bottoms, anchors, score_classes):
    expected = []
    for image in range(2):
        rows = []
        for bottom, sizes in zip(bottoms, anchors, strict=True):
            cells = np.array(bottom.shape[:1:-1])
            for row, column, anchor in np.ndindex(*bottom.shape[2:], 2):
                values = bottom[image, 8 * anchor : 8 * anchor + 8, row, column]
                centre = (np.array([column, row]) + compute_sigmoid(values[:2])) / cells
                size = np.exp(values[2:4]) * sizes[anchor] / cells
                for label, probability in score_classes(values[5:]):
                    if (score := probability * compute_sigmoid(values[4])) > 0.3:
                        rows.append(
                            [image, label + 1, score, *centre - size / 2, *centre + size / 2]
                        )
        rows.sort(key=lambda row: -row[2])
        kept = suppress_greedily([row[3:] for row in rows], 0.45)
        assert 1 < len(kept) < len(rows)
        expected += [rows[i] for i in kept]
    return np.array([[expected]])


def test_yolov2_detections():
    x = sample_normal(2, 16, 4, 5)
    layer = OneLayer(f'type: "YoloDetectionOutput" yolo_detection_output_param {{ {FIELDS} }}', x)
    assert_close(
        layer.run_jcaffe(), compute_reference_detections([x], [BIASES], select_best_softmax), 1e-6
    )


def test_yolov3_detections():
    x = sample_normal(2, 16, 2, 3), sample_normal(2, 16, 4, 6, seed=1)
    fields = f"{FIELDS} mask: [3, 2, 0, 1] anchors_scale: [8, 4]"
    text = f'type: "Yolov3DetectionOutput" yolov3_detection_output_param {{ {fields} }}'
    anchors = BIASES[[3, 2]] / 8, BIASES[:2] / 4
    assert_close(
        OneLayer(text, *x).run_jcaffe(),
        compute_reference_detections(x, anchors, enumerate_sigmoids),
        1e-6,
    )
