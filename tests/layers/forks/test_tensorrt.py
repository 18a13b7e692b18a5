"""TensorRT's DetectionOutput, against SSD's with its rows sorted by a loop."""

import jax
import numpy as np
import pytest

from jcaffe import Net, dnn
from jcaffe.errors import NetError
from tests.layers.forks.test_ssd import create_detector
from tests.onnx.models import assert_onnx_matches_layer
from tests.support.compare import assert_close
from tests.support.one_layer import OneLayer, sample_normal

TEXT = 'type: "DetectionOutput" detection_output_param {{ num_classes: 3 {} }}'


@pytest.mark.parametrize(("keep_top_k", "threshold"), [(6, 0.1), (99, 0.8), (4, 2)])
def test_each_image_has_a_table_and_a_count(keep_top_k, threshold, tmp_path):
    fields = f"keep_top_k: {keep_top_k} confidence_threshold: {threshold}"
    plain = create_detector(fields)
    table, counts = np.zeros((2, 1, keep_top_k, 7)), np.zeros((2, 1, 1, 1))
    for image in range(2):
        image_rows = [row for row in plain.run_jcaffe()[0, 0] if row[0] == image and row[1] != -1]
        table[image, 0, :, :2], counts[image] = (image, -1), len(image_rows)
        for i, row in enumerate(sorted(image_rows, key=lambda row: -row[2])):
            table[image, 0, i] = *row[:3], *(min(max(edge, 0), 1) for edge in row[3:])
    assert counts.any() == (threshold < 1)
    layer = OneLayer(TEXT.format(fields), *plain.inputs.values(), tops=2)
    assert_close(layer.run()[0], [table, counts], 1e-6)
    assert_onnx_matches_layer(tmp_path, layer)


def test_dnn_returns_both_tops_at_any_image_size(tmp_path):
    text = f"""
        input: "x" input_shape {{ dim: [1, 7, 4, 4] }}
        layer {{ type: "Pooling" bottom: "x" top: "map" pooling_param {{ kernel_size: 2 }} }}
        layer {{ type: "Slice" bottom: "map" top: ["a", "b"] slice_param {{ slice_point: 4 }} }}
        layer {{ type: "Flatten" bottom: "a" top: "offsets" }}
        layer {{ type: "Flatten" bottom: "b" top: "scores" }}
        layer {{ type: "PriorBox" bottom: ["map", "x"] top: "priors"
                 prior_box_param {{ min_size: 2 }} }}
        layer {{ name: "out" bottom: ["offsets", "scores", "priors"] top: ["rows", "count"]
                 {TEXT.format("keep_top_k: 9")} }}"""
    (tmp_path / "net.prototxt").write_text(text)
    dnn_net = dnn.readNetFromCaffe(str(tmp_path / "net.prototxt"))
    net = Net.from_string(text, engines={"PriorBox": "opencv"})  # As `dnn` chooses.
    for side in (4, 7, 9):
        dnn_net.setInput(x := sample_normal(2, 7, side, side + 1))
        expected, _ = net.apply(*net.init(jax.random.key(0)), {"x": x})
        assert_close(dnn_net.forward(), expected["rows"], 1e-6)
        assert_close(dnn_net.forward("count"), expected["count"], 0)


def test_unsupported_tensorrt_layers_are_rejected():
    with pytest.raises(NetError, match="keep_top_k must be positive"):
        OneLayer(TEXT.format(""), *create_detector("").inputs.values(), tops=2)
    with pytest.raises(NetError, match="TensorRT, where it denotes a plugin"):
        OneLayer('type: "IPlugin"', sample_normal(2, 3))
