"""``readNetFromCaffe`` and ``readNet``."""

import importlib
import os
from typing import Any

import numpy as np

from jcaffe._utils.garbage_collection import pause_collection
from jcaffe.dnn.native import get_native_attribute, raises_cv2_error
from jcaffe.dnn.net import Net
from jcaffe.errors import FormatError


@raises_cv2_error
def readNetFromCaffe(
    prototxt: Any = None,
    caffeModel: Any = None,
    *,
    bufferProto: Any = None,
    bufferModel: Any = None,
    optimise: bool = True,
) -> Net:
    """Read a Caffe model.

    Missing weights raise an error only at the first forward pass, so that a script can assign them
    before it.

    Args:
        prototxt: The net's prototxt: a path, or its content as bytes or a uint8 array.
        caffeModel: The weights: a path, or the content as bytes or a uint8 array.
        bufferProto: An alternative to ``prototxt``.
        bufferModel: An alternative to ``caffeModel``.
        optimise: If False, disable graph passes and specialized kernels, as in `jcaffe.Net`.

    Returns:
        The `Net`.

    Raises:
        FormatError: If the prototxt is missing, or a file cannot be parsed.
    """
    definition = _normalize_source(prototxt) or _normalize_source(bufferProto)
    if definition is None:
        raise FormatError("a Caffe net needs a prototxt, but that argument is missing or empty")
    with pause_collection():
        graph = importlib.import_module("jcaffe.dnn.graph")  # This imports JAX.
    return Net(
        graph.Graph(
            definition, _normalize_source(caffeModel) or _normalize_source(bufferModel), optimise
        )
    )


def readNet(*args: Any, optimise: bool = True, **kwargs: Any) -> Any:
    """Read a model of any format, as ``cv2.dnn.readNet`` does.

    Args:
        *args: ``(model, config)``, two paths in either order, or ``("caffe", bufferModel,
            bufferConfig)``.
        optimise: As for `readNetFromCaffe`. Ignored for other formats.
        **kwargs: The keyword arguments of ``cv2.dnn.readNet``.

    Returns:
        A `Net` for a Caffe model. For any other format, OpenCV's own net.
    """
    files = find_caffe_files(*args, **kwargs)
    if files:
        return readNetFromCaffe(*files, optimise=optimise)
    return get_native_attribute("readNet")(*args, **kwargs)


def find_caffe_files(
    model: Any = "",
    config: Any = "",
    framework: Any = "",
    engine: Any = None,
    *,
    bufferModel: Any = None,
    bufferConfig: Any = None,
    **ignored: Any,
) -> tuple[Any, Any] | None:
    """Return the prototxt and the weights if these `readNet` arguments describe a Caffe model."""
    if bufferModel is not None:
        return (bufferConfig, bufferModel) if _is_caffe(model or framework) else None
    if not _is_path(config):  # The framework's name, then the two buffers.
        definition = framework if bufferConfig is None else bufferConfig
        return (definition, config) if _is_caffe(model) else None
    if not _is_path(model):
        return None
    suffixes = [os.fspath(path).lower().rpartition(".")[2] for path in (model, config)]
    if not (_is_caffe(framework) or {"caffemodel", "prototxt"}.intersection(suffixes)):
        return None
    is_swapped = suffixes[0] == "prototxt" or suffixes[1] == "caffemodel"
    return (model, config) if is_swapped else (config, model)


def _is_caffe(framework: Any) -> bool:
    return isinstance(framework, str) and framework.lower() == "caffe"


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _normalize_source(value: Any) -> str | bytes | None:
    """Return a path as a string, a buffer as bytes, and None for a missing or empty value."""
    if value is None or _is_path(value):
        return os.fspath(value or "") or None
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value) or None
    return np.asarray(value, np.uint8).tobytes() or None
