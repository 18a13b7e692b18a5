"""OpenCV's reader of Caffe files, which OpenCV 5 no longer has."""

import pytest


def read_net(prototxt, weights=""):
    """Load a net in OpenCV 4, in full precision. Skip the test with any other OpenCV version."""
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("no OpenCV 4")
    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(weights))
    net.enableWinograd(False)
    return net
