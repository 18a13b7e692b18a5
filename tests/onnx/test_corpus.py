"""Export of third-party trained nets, run on a photo."""

import numpy as np
import pytest

from tests.onnx.models import assert_onnx_matches_net
from tests.support.compare import assert_close
from tests.support.corpus import TRAINED_MODELS

CLASSIFIERS = ("lenet", "mtcnn_det2", "v1_cifar10_quick")
OPENCV_MODELS = (*CLASSIFIERS, "v1_cifar10_full")


@pytest.mark.parametrize(
    "trained_model", TRAINED_MODELS, ids=lambda trained_model: trained_model.name
)
def test_exported_trained_model_matches_net(trained_model, shared, tmp_path):
    net, params, state = trained_model.load_net(shared)
    inputs = trained_model.create_inputs(shared, net)
    # A final layer can mask an error: Softmax saturates, and there are few detections.
    output_nodes = [node for node in net.plan.nodes if set(node.tops) & set(net.outputs)]
    blobs = [
        blob for node in output_nodes for blob in (*node.tops, *node.bottoms) if blob not in inputs
    ]
    actual = assert_onnx_matches_net(tmp_path, net, params, state, inputs, outputs=blobs)
    if "detection_out" in actual:
        assert actual["detection_out"].shape[2] > 10

    cv2 = pytest.importorskip("cv2")
    if trained_model.name in OPENCV_MODELS:
        model = cv2.dnn.readNetFromONNX(str(tmp_path / "net.onnx"))
        model.setInput(np.concatenate([inputs["data"]] * 2))
        for blob, value in zip(net.outputs, model.forward(net.outputs), strict=True):
            assert_close(value, np.concatenate([actual[blob]] * 2), 1e-4, f"{blob} in OpenCV")
