"""OpenCV's ``cv2.dnn`` for Caffe models, computed by jcaffe.

Any name that is not defined here, such as ``blobFromImage`` or a constant, comes from OpenCV. JAX
is imported when the first model is read.
"""

from typing import Any

from jcaffe.dnn.models import (
    ClassificationModel,
    DetectionModel,
    KeypointsModel,
    Model,
    SegmentationModel,
)
from jcaffe.dnn.native import get_native_attribute
from jcaffe.dnn.net import Net
from jcaffe.dnn.readers import readNet, readNetFromCaffe
from jcaffe.dnn.registered import registerLayer, unregisterLayer

__all__ = [
    "ClassificationModel",
    "DetectionModel",
    "KeypointsModel",
    "Model",
    "Net",
    "SegmentationModel",
    "readNet",
    "readNetFromCaffe",
    "registerLayer",
    "unregisterLayer",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_") or name in ("compiled", "custom", "graph", "patch"):
        raise AttributeError(f"module 'jcaffe.dnn' has no attribute {name!r}")
    return get_native_attribute(name)
