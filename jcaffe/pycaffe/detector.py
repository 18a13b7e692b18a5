"""``caffe.Detector``: a net that scores windows of images, as R-CNN does."""

import importlib
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jcaffe.errors import DataError, NetError
from jcaffe.formats.files import FilePath
from jcaffe.pycaffe import io
from jcaffe.pycaffe.classifier import TransformingNet

Detections = list[dict[str, Any]]


class Detector(TransformingNet):
    """A net that resizes windows of images to its input size and scores them.

    Args:
        model_file: Path of the deploy prototxt, whose first input has shape (N, K, H, W).
        pretrained_file: Path of the weights file.
        mean: See `io.Transformer.set_mean`.
        input_scale: See `io.Transformer.set_input_scale`.
        raw_scale: See `io.Transformer.set_raw_scale`.
        channel_swap: See `io.Transformer.set_channel_swap`.
        context_pad: See `configure_crop`.
    """

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
        context_pad: int | None = None,
    ) -> None:
        transforms = {"mean": mean, "input_scale": input_scale, "raw_scale": raw_scale}
        super().__init__(model_file, pretrained_file, **transforms, channel_swap=channel_swap)
        self.configure_crop(context_pad)

    def configure_crop(self, context_pad: int | None) -> None:
        """Set the context around each window. Context outside the image is filled with the mean.

        Args:
            context_pad: Width in pixels of the border of the net's input that holds context. None
                or 0 disables the context.

        Raises:
            NetError: If ``context_pad`` is negative, or at least half of the input size.
        """
        name, transformer = self.inputs[0], self.transformer
        channels, *size = self.blobs[name].data.shape[1:]
        if context_pad and not 0 < 2 * context_pad < min(size):
            raise NetError(
                f"context_pad={context_pad} must be positive and less than "
                f"half of the input size {size}"
            )
        self.crop_dims, self.context_pad = np.array([*size, channels]), context_pad
        self.crop_mean = transformer.deprocess(name, np.zeros((channels, *size), np.float32))

    def detect_windows(self, images_windows: Iterable[tuple[Any, Sequence[Any]]]) -> Detections:
        """Score windows of image files.

        Args:
            images_windows: ``(filename, windows)`` pairs. A window is (top, left, bottom, right) in
                pixels.

        Returns:
            One dict per window, with the keys "filename", "window" and "prediction".
        """
        detections, crops = [], []
        for filename, windows in images_windows:
            image = io.load_image(filename)
            for window in windows:
                detections.append({"window": window, "filename": filename})
                crops.append(self.crop(image, window))
        scored = zip(detections, self._score_images(crops) if crops else (), strict=True)
        return [detection | {"prediction": scores} for detection, scores in scored]

    def detect_selective_search(self, image_fnames: Iterable[FilePath]) -> Detections:
        """Score the windows from the MATLAB wrapper ``selective_search_ijcv_with_python``.

        Args:
            image_fnames: Paths of the images.

        Returns:
            One dict per window, as from `detect_windows`.
        """
        search = importlib.import_module("selective_search_ijcv_with_python")
        paths = [os.path.abspath(name) for name in image_fnames]
        windows = search.get_windows(paths, cmd="selective_search_rcnn")
        return self.detect_windows(zip(paths, windows, strict=True))

    def crop(self, im: np.ndarray, window: Sequence[float]) -> np.ndarray:
        """Crop a window from an image.

        Args:
            im: An image of shape (H, W, K).
            window: (top, left, bottom, right) in pixels.

        Returns:
            The crop, of shape (h, w, K). With ``context_pad``, it includes the context and is
            resized to the net's input size.

        Raises:
            DataError: If the window contains no pixel of the image.
        """
        start, end = np.reshape(window, (2, 2)).astype(float)
        if not self.context_pad:
            return _slice_window(im, start, end, window)
        size = self.crop_dims[:2]
        half_size = (end - start + 1) / 2
        padded_half_size = half_size * (size / (size - 2 * self.context_pad))
        start, end = (
            np.round(start + half_size - padded_half_size),
            np.round(start + half_size + padded_half_size),
        )
        scale = size / (end - start + 1)
        # Caffe's Detector relies on Python 2's `round`, which rounds 0.5 up.
        top, left = corner = np.floor(np.maximum(-start, 0) * scale + 0.5).astype(int)
        start, end = start.clip(0, im.shape[:2]), end.clip(0, im.shape[:2])
        visible_size = np.minimum(
            np.floor((end - start + 1) * scale + 0.5).astype(int), size - corner
        )
        warped = io.resize_image(_slice_window(im, start, end, window), visible_size)
        crop = np.broadcast_to(self.crop_mean, tuple(self.crop_dims)).copy()
        crop[top : top + visible_size[0], left : left + visible_size[1]] = warped
        return crop


def _slice_window(image: np.ndarray, start: np.ndarray, end: np.ndarray, window: Any) -> np.ndarray:
    region = image[int(start[0]) : int(end[0]), int(start[1]) : int(end[1])]
    if not region.size:
        raise DataError(f"the window {window} is empty in an image of size {image.shape[:2]}")
    return region
