"""Decoding, resizing and encoding with OpenCV, to match Caffe's pixels: uint8 BGR, (H, W, C)."""

import functools
import os
from typing import Any

import numpy as np

from jcaffe.data import image_files
from jcaffe.errors import DataError, emit_warning, import_optional_module


@functools.cache
def _import_opencv() -> Any:
    return import_optional_module("cv2", "images")


def read_file(path: str) -> bytes:
    """Read the bytes of an image file. Raises `DataError` on failure."""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:  # Fewer system calls than `open`: each releases the GIL, which threads contend for.
            size = os.fstat(descriptor).st_size
            content = os.read(descriptor, size + 1)
            while (not size or len(content) != size) and (remainder := os.read(descriptor, 2**20)):
                content += remainder
            return content
        finally:
            os.close(descriptor)
    except (OSError, ValueError) as error:
        raise DataError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def decode_image(content: bytes, color: bool | None = None, name: str = "the image") -> np.ndarray:
    """Decode an image file to (H, W, C). ``color=None`` keeps the file's channels."""
    cv2 = _import_opencv()
    flag = {None: cv2.IMREAD_UNCHANGED, True: cv2.IMREAD_COLOR, False: cv2.IMREAD_GRAYSCALE}[color]
    if not len(content):
        raise DataError(f"{name} cannot be decoded: it is empty")
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flag)
        if image is None and (repaired := image_files.repair_image(bytes(content))):
            image = cv2.imdecode(np.frombuffer(repaired, np.uint8), flag)
            if image is not None and image_files.identify_format(repaired) == "JPEG":
                emit_warning(f"{name} is a truncated JPEG; any missing rows are gray, as in Caffe")
    except cv2.error as error:  # For example, past OPENCV_IO_MAX_IMAGE_PIXELS.
        raise DataError(f"{name} cannot be decoded: OpenCV reports: {error.err}") from error
    if image is None:
        raise DataError(f"{name} cannot be decoded: {image_files.explain_failure(bytes(content))}")
    if image.dtype != np.uint8:
        raise DataError(
            f"{name} has the dtype {image.dtype}, not uint8; set force_color or force_gray"
        )
    return image if image.ndim == 3 else image[:, :, None]


def resize_image(image: np.ndarray, size: tuple[int, int] | None) -> np.ndarray:
    """Resize bilinearly to ``size``, (height, width). None leaves the image unchanged."""
    if size is None or size == image.shape[:2]:
        return image
    return np.atleast_3d(_import_opencv().resize(image, size[::-1]))


def encode_image(image: np.ndarray, extension: str) -> bytes:
    """Encode ``image`` in the file format ``extension``, such as "png"."""
    check_encodable(extension)
    is_encoded, content = _import_opencv().imencode(f".{extension}", image)
    if not is_encoded:
        raise DataError(f"an image of shape {image.shape} cannot be stored as {extension}")
    return content.tobytes()


def check_encodable(extension: str) -> None:
    """Raise `DataError` unless OpenCV can write the file format ``extension``."""
    if not (
        extension.isalnum()
        and extension.isascii()
        and _import_opencv().haveImageWriter(f"image.{extension}")
    ):
        raise DataError(f'"{extension}" is not a writable image format; use png or jpg')


def validate_target_size(height: int, width: int, prefix: str) -> tuple[int, int] | None:
    """Validate ``<prefix>height`` and ``<prefix>width``. Returns them, or None if both are 0."""
    if height == width == 0:
        return None
    if min(height, width) < 1 or height * width > 2**30:  # OpenCV's own limit when decoding.
        raise DataError(
            f"{prefix}height and {prefix}width must both be set, to positive values with a product "
            f"of at most 2**30, not {height} and {width}"
        )
    return height, width


def transpose_to_planar(image: np.ndarray) -> np.ndarray:
    """Transpose an (H, W, C) image to (C, H, W)."""
    return image.transpose(2, 0, 1)
