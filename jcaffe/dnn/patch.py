"""Installs jcaffe's readers in the module ``cv2``, for `jcaffe.shim.install`."""

from collections.abc import Callable
from typing import Any

from jcaffe import dnn
from jcaffe.dnn.native import ORIGINALS

MODEL_CLASS_NAMES = (
    "Model",
    "ClassificationModel",
    "DetectionModel",
    "KeypointsModel",
    "SegmentationModel",
)


def patch_opencv(cv2: Any) -> None:
    """Route Caffe models to jcaffe. OpenCV still reads every other format."""
    if not hasattr(cv2, "dnn") or cv2.dnn.readNet is dnn.readNet:
        return
    cv2.dnn.readNetFromCaffe = dnn.readNetFromCaffe
    for name in ("readNet", *MODEL_CLASS_NAMES):
        ORIGINALS[name] = getattr(cv2.dnn, name, None) or getattr(cv2, f"dnn_{name}")
        setattr(cv2.dnn, name, getattr(dnn, name))
    for name in MODEL_CLASS_NAMES:
        setattr(cv2, f"dnn_{name}", getattr(dnn, name))
    cv2.dnn_registerLayer = _chain_functions(cv2.dnn_registerLayer, dnn.registerLayer)
    cv2.dnn_unregisterLayer = _chain_functions(cv2.dnn_unregisterLayer, dnn.unregisterLayer)


def _chain_functions(
    opencv_function: Callable[..., None], jcaffe_function: Callable[..., None]
) -> Callable[..., None]:
    def call_both(*args: Any, **kwargs: Any) -> None:
        opencv_function(*args, **kwargs)
        jcaffe_function(*args, *kwargs.values())  # OpenCV's second keyword is "class".

    return call_both
