"""Access to OpenCV's original functions and exception type."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jcaffe.errors import Error, import_optional_module

P = ParamSpec("P")
T = TypeVar("T")

# The members of `cv2.dnn` that `jcaffe.shim.install` has replaced.
ORIGINALS: dict[str, Any] = {}


def get_native_attribute(name: str) -> Any:
    """Return OpenCV's original ``cv2.dnn.<name>``."""
    dnn = import_optional_module("cv2", "images").dnn
    return ORIGINALS.get(name) or getattr(dnn, name)


def raises_cv2_error(function: Callable[P, T]) -> Callable[P, T]:
    """Make the jcaffe errors of ``function`` instances of ``cv2.error``, which scripts catch."""

    @functools.wraps(function)
    def call_and_convert_errors(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Error as error:
            cv2 = sys.modules.get("cv2")
            if cv2 is None or isinstance(error, cv2.error):
                raise
            combined = _combine_error_types(type(error), cv2.error)(*error.args)  # type: ignore[arg-type]
            combined.msg = combined.err = str(error)
            combined.code = cv2.Error.StsError
            raise combined from error.__cause__

    return call_and_convert_errors


@functools.cache
def _combine_error_types(jcaffe_type: type, opencv_type: type) -> type:
    return type(
        jcaffe_type.__name__, (jcaffe_type, opencv_type), {"__module__": jcaffe_type.__module__}
    )
