"""The replacements for ``cv2.dnn_Model`` and its subclasses."""

import numpy as np
import pytest

from jcaffe import dnn
from tests.dnn.saved import BRANCHES, SSD, save_model
from tests.frontend.random_nets import format_convolution, format_input, format_layer
from tests.support.compare import assert_close

FRAME = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
MAPS = format_input(1, 3, 9, 11) + format_convolution("maps", "x", "kernel_size: 3", outputs=6)


def run_classification(model):
    model.setOutputNames(["scores"]).setInputScale((0.01, 0.02, 0.03)).setInputSwapRB(True)
    model.setInputMean((90, 99, 120)).setInputSize(8, 8).setInputCrop(True)
    without_softmax = model.classify(FRAME)
    model.setEnableSoftmaxPostProcessing(True)
    return without_softmax, model.classify(FRAME), model.predict(FRAME)


def run_detection(model):
    model.setInputParams(1 / 64, (32, 24), (120, 125, 130), True)
    detections = model.detect(FRAME, confThreshold=0.45)
    assert len(detections[0]) > 3
    return detections, [array.dtype.num for array in detections], model.detect(FRAME, 1.5)


@pytest.mark.parametrize(
    ("class_name", "text", "run_model"),
    [
        ("ClassificationModel", BRANCHES, run_classification),
        ("DetectionModel", SSD, run_detection),
        ("SegmentationModel", MAPS, lambda model: model.segment(FRAME)),
        ("KeypointsModel", MAPS, lambda model: model.estimate(FRAME, 500)),
    ],
    ids=["classify", "detect", "segment", "estimate"],
)
def test_model_outputs_match_opencv(opencv4, tmp_path, class_name, text, run_model):
    prototxt, weights = save_model(tmp_path, text)
    expected = run_model(getattr(opencv4, class_name)(weights, prototxt))
    assert_close(run_model(getattr(dnn, class_name)(weights, prototxt)), expected)


def test_model_accepts_net_and_uses_declared_input_size(cv2):
    net = dnn.readNetFromCaffe(
        bufferProto=(format_input(1, 3, 1, 1) + format_layer("y", "ReLU", "x")).encode()
    )
    frame = np.broadcast_to(np.uint8([1, 9, 5]), (4, 4, 3)).copy()
    assert dnn.ClassificationModel(net).classify(frame) == (1, 9)
    with pytest.raises(cv2.error, match='ends in DetectionOutput, but "y" is a ReLU'):
        dnn.DetectionModel(net).detect(frame)


def test_non_caffe_net_uses_opencv_model_class(cv2, monkeypatch):
    monkeypatch.setattr(cv2.dnn, "Model", lambda *args: args)
    net = cv2.dnn.Net()
    assert dnn.Model(net) == (net,)
    assert dnn.Model("net.onnx") == ("net.onnx",)
