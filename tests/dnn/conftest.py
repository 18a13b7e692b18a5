import pytest


@pytest.fixture
def cv2():
    return pytest.importorskip("cv2")


@pytest.fixture
def opencv4(cv2):
    """OpenCV's ``cv2.dnn``. Skips the test if it cannot read Caffe models."""
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("OpenCV 5 reads no Caffe models")
    return cv2.dnn
