"""Exported detection layers return the same rows, in the same order."""

import numpy as np
import pytest

from jcaffe import Net
from jcaffe.onnx import ExportError, export
from tests.onnx.models import assert_onnx_matches_layer, read_operator_types
from tests.support.draft import NetBuilder, format_fields
from tests.support.one_layer import OneLayer, sample_normal


def generate_ssd_case(seed):
    """Return a layer with random settings, and a function from a batch size to random bottoms."""
    builder, classes, count = NetBuilder(f"ssd-{seed}"), 2 + seed % 3, 40
    nms = {
        "nms_threshold": builder.choice([0, 0.2, 0.45, 2]),
        "top_k": builder.choice([None, 9, 99]),
    }
    settings = {
        "num_classes": classes,
        "share_location": builder.sample_bool(),
        "background_label_id": builder.choice([0, 1, -1]),
        "nms_param": nms,
        "code_type": builder.choice(["CORNER", "CENTER_SIZE", "CORNER_SIZE"]),
        "variance_encoded_in_target": builder.sample_bool(),
        "keep_top_k": builder.choice([None, 7, 999]),
        "confidence_threshold": builder.choice([None, 0.5]),
        "clip": builder.sample_bool(),
        "objectness_score": 0.3,
    }
    width = 12 if seed % 8 == 7 else 4
    if width == 12:
        settings |= {"use_polygon": True, "code_type": "CENTER_SIZE"}
        settings["variance_encoded_in_target"] = False
    low = builder.rng.rand(count, 2) * 0.6
    priors = [np.hstack([low, low + 0.3]).ravel(), np.tile([0.1, 0.1, 0.2, 0.2], count)]
    offset_count, bottom_count = (
        width * (1 if settings["share_location"] else classes),
        builder.choice([3, 3, 4, 5]),
    )

    def generate_bottoms(n):
        scores = np.round(builder.rng.rand(n, count * classes), 1)  # Ties, also with the threshold.
        first_stage = builder.rng.rand(n, 2 * count), builder.sample_normal((n, 4 * count)) / 4
        return list(
            map(
                np.float32,
                [builder.sample_normal((n, count * offset_count)), scores, [priors], *first_stage],
            )
        )[:bottom_count]

    return (
        f'type: "DetectionOutput" {format_fields({"detection_output_param": settings})}',
        generate_bottoms,
    )


@pytest.mark.parametrize("seed", range(24))
def test_detection_output_matches_layer(seed, tmp_path):
    text, generate_bottoms = generate_ssd_case(seed)
    rows = assert_onnx_matches_layer(
        tmp_path, OneLayer(text, *generate_bottoms(2)), generate_bottoms(1), generate_bottoms(3)
    )
    assert rows.shape[2] > 2
    assert "NonMaxSuppression" in read_operator_types(tmp_path / "net.onnx")


ANCHORS = "num_classes: 3 num_box: 2 biases: [1, 2, 3, 2, 9, 7, 8, 12]"
YOLO2 = f'type: "YoloDetectionOutput" yolo_detection_output_param {{ {ANCHORS} %s }}'
YOLO3 = (
    f'type: "Yolov3DetectionOutput" yolov3_detection_output_param {{ {ANCHORS} '
    "mask: [2, 3, 0, 1] anchors_scale: [4, 2] %s }"
)


@pytest.mark.parametrize("settings", ["", "confidence_threshold: 0.3 nms_threshold: 0.1"])
@pytest.mark.parametrize(("text", "scales"), [(YOLO2, 1), (YOLO3, 2)], ids=["v2", "v3"])
def test_yolo_output_matches_layer(text, scales, settings, tmp_path):
    def generate_grids(n, h, w):
        return [sample_normal(n, 16, h << i, w << i, seed=i) for i in range(scales)]

    layer = OneLayer(text % settings, *generate_grids(2, 3, 4))
    rows = assert_onnx_matches_layer(tmp_path, layer, generate_grids(3, 5, 2), dynamic_size=True)
    assert 2 < rows.shape[2] < 2 * 24 * (1 if scales == 1 else 5)


def test_placeholder_rows_appear_only_if_batch_has_no_detections(tmp_path):
    without_objects, with_objects = (
        np.full((2, 16, 3, 4), -9, np.float32),
        sample_normal(1, 16, 3, 4),
    )
    layer = OneLayer(YOLO2 % "", without_objects)
    rows = assert_onnx_matches_layer(
        tmp_path, layer, [np.concatenate([without_objects, with_objects])]
    )
    assert rows.tolist() == [[[[0, *[-1] * 6], [1, *[-1] * 6]]]]


def test_adaptive_nms_error_suggests_outputs(tmp_path):
    net = Net.from_string("""
        input: "x" input_shape { dim: [1, 8, 1, 1] }
        layer { type: "Flatten" bottom: "x" top: "loc" }
        layer { type: "Softmax" bottom: "x" top: "conf" }
        layer { type: "PriorBox" bottom: ["x", "x"] top: "priors"
                prior_box_param { min_size: [1, 2] } }
        layer { name: "detect" type: "DetectionOutput" bottom: ["loc", "conf", "priors"] top: "y"
                detection_output_param { num_classes: 4
                                         nms_param { nms_threshold: 0.7 eta: 0.9 } } }""")
    with pytest.raises(ExportError, match=r'"detect" .* eta .* --outputs loc,conf,priors$'):
        export(net, {}, {}, tmp_path / "net.onnx")
    assert list(tmp_path.iterdir()) == []
    report = export(net, {}, {}, tmp_path / "net.onnx", outputs=["loc", "conf", "priors"])
    assert list(report.outputs) == ["loc", "conf", "priors"]
