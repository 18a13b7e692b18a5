"""``cv2.dnn_Model`` and its subclasses, which preprocess an image and decode the outputs."""

from typing import Any, Self

import numpy as np

from jcaffe.dnn.native import get_native_attribute, raises_cv2_error
from jcaffe.dnn.net import Net
from jcaffe.dnn.readers import find_caffe_files, readNetFromCaffe
from jcaffe.errors import NetError


class Model:
    """A net with image preprocessing. For a non-Caffe model, OpenCV's class is instantiated.

    Args:
        model: A `Net`, or the path of the weights or of the prototxt.
        config: The path of the other file, if ``model`` is a path.
        network: A `Net`, as an alternative to ``model``.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        arguments = (*args, *kwargs.values())
        is_caffe_model = any(isinstance(value, Net) for value in arguments) or find_caffe_files(
            *args, **kwargs
        )
        if is_caffe_model or cls.__module__ != __name__:
            return super().__new__(cls)
        return get_native_attribute(cls.__name__)(*args, **kwargs)

    @raises_cv2_error
    def __init__(self, model: Any = "", config: Any = "", *, network: Net | None = None) -> None:
        net = network or model
        if not isinstance(net, Net):
            files = find_caffe_files(model, config)
            if files is None:
                raise NetError(f"{type(self).__name__} needs a Caffe model, not {model!r}")
            net = readNetFromCaffe(*files)
        self._net: Net = net
        self._graph = net.getLayer(0).graph
        self._output_names: Any = net.getUnconnectedOutLayersNames()
        declared_shape = next(iter(self._graph.inputs.values()), ())
        self.setInputParams(size=declared_shape[:1:-1] if len(declared_shape) == 4 else (0, 0))
        self._use_softmax = self._nms_across_classes = False

    def setInputParams(
        self,
        scale: float = 1.0,
        size: Any = (0, 0),
        mean: Any = 0,
        swapRB: bool = False,
        crop: bool = False,
    ) -> None:
        """Set all preprocessing parameters, as for ``blobFromImage``.

        Args:
            scale: Factor applied after the mean is subtracted: a scalar, or one per channel.
            size: The (width, height) to resize images to.
            mean: The values to subtract, one per channel.
            swapRB: Whether to swap the first and third channels.
            crop: Whether to preserve the aspect ratio and crop the center.
        """
        self._settings = {"size": size, "mean": mean, "swapRB": swapRB, "crop": crop}
        self.setInputScale(scale)

    def _update_settings(self, **settings: Any) -> Self:
        self._settings.update(settings)
        return self

    def setInputSize(self, size: Any = None, height: int = 0, *, width: int = 0) -> Self:
        """Set the size to resize images to.

        Args:
            size: (width, height), or the width if ``height`` is given.
            height: The height in pixels.
            width: The width in pixels, as an alternative to ``size``.

        Returns:
            This model.
        """
        return self._update_settings(size=(width or size, height) if height else size)

    def setInputMean(self, mean: Any) -> Self:
        """Set the mean to subtract.

        Args:
            mean: One value per channel.

        Returns:
            This model.
        """
        return self._update_settings(mean=mean)

    def setInputScale(self, scale: Any) -> Self:
        """Set the scale factor.

        Args:
            scale: Factor applied after the mean is subtracted: a scalar, or one per channel.

        Returns:
            This model.
        """
        self._scale = np.ravel(scale).astype(np.float32)
        return self

    def setInputCrop(self, crop: bool) -> Self:
        """Set whether images are cropped.

        Args:
            crop: Whether to preserve the aspect ratio and crop the center.

        Returns:
            This model.
        """
        return self._update_settings(crop=crop)

    def setInputSwapRB(self, swapRB: bool) -> Self:
        """Set whether the red and blue channels are swapped.

        Args:
            swapRB: Whether to swap the first and third channels.

        Returns:
            This model.
        """
        return self._update_settings(swapRB=swapRB)

    def setOutputNames(self, outNames: Any) -> Self:
        """Select the outputs that `predict` returns.

        Args:
            outNames: Names of layers or blobs.

        Returns:
            This model.
        """
        self._output_names = outNames
        return self

    def setPreferableBackend(self, backendId: int) -> Self:
        """Do nothing. The net runs on JAX's default device.

        Args:
            backendId: Ignored.

        Returns:
            This model.
        """
        return self

    def setPreferableTarget(self, targetId: int) -> Self:
        """Do nothing. The net runs on JAX's default device, in float32.

        Args:
            targetId: Ignored.

        Returns:
            This model.
        """
        return self

    def enableWinograd(self, useWinograd: bool) -> Self:
        """Do nothing. jcaffe selects each convolution's algorithm.

        Args:
            useWinograd: Ignored.

        Returns:
            This model.
        """
        return self

    @raises_cv2_error
    def predict(self, frame: np.ndarray) -> tuple[np.ndarray, ...]:
        """Preprocess one image and run the net.

        Args:
            frame: An image of shape (H, W, C).

        Returns:
            One array per output.

        Raises:
            NetError: If the input size is not set.
        """
        width, height = self._settings["size"]
        if not (width and height):
            raise NetError(f"{self._graph.source}: the input size is not set; call setInputSize")
        blob = get_native_attribute("blobFromImage")(frame, **self._settings)
        self._net.setInput(blob * self._scale[: blob.shape[1], None, None])
        if "im_info" in self._graph.inputs:  # Faster R-CNN, with the scale that OpenCV assumes.
            self._net.setInput(np.array([[height, width, 1.6]]), "im_info")
        return tuple(self._net.forward(list(self._output_names)))

    @raises_cv2_error
    def _predict_single_output(self, frame: np.ndarray) -> np.ndarray:
        if len(self._output_names) != 1:
            raise NetError(
                f"{self._graph.source}: {type(self).__name__} reads one output, but the net has "
                f"{', '.join(self._output_names)}. Choose one with setOutputNames"
            )
        return self.predict(frame)[0]


class ClassificationModel(Model):
    """A `Model` for a net that outputs one score per class.

    Args:
        model: A `Net`, or the path of the weights or of the prototxt.
        config: The path of the other file, if ``model`` is a path.
        network: A `Net`, as an alternative to ``model``.
    """

    def setEnableSoftmaxPostProcessing(self, enable: bool) -> Self:
        """Set whether `classify` applies softmax to the scores.

        Args:
            enable: True to apply softmax.

        Returns:
            This model.
        """
        self._use_softmax = enable
        return self

    def getEnableSoftmaxPostProcessing(self) -> bool:
        """Get the softmax setting.

        Returns:
            Whether `classify` applies softmax to the scores.
        """
        return self._use_softmax

    def classify(self, frame: np.ndarray) -> tuple[int, float]:
        """Classify one image.

        Args:
            frame: An image of shape (H, W, C).

        Returns:
            The index of the class with the highest score, and that score.
        """
        scores = self._predict_single_output(frame).ravel()
        best = int(scores.argmax())
        score = 1 / np.exp(scores - scores[best]).sum() if self._use_softmax else scores[best]
        return best, float(score)


class DetectionModel(Model):
    """A `Model` for a net whose last layer is DetectionOutput.

    Args:
        model: A `Net`, or the path of the weights or of the prototxt.
        config: The path of the other file, if ``model`` is a path.
        network: A `Net`, as an alternative to ``model``.
    """

    def setNmsAcrossClasses(self, value: bool) -> Self:
        """Store a flag that has no effect: DetectionOutput applies its own suppression.

        Args:
            value: The value for `getNmsAcrossClasses` to return.

        Returns:
            This model.
        """
        self._nms_across_classes = value
        return self

    def getNmsAcrossClasses(self) -> bool:
        """Get the flag that `setNmsAcrossClasses` stores.

        Returns:
            The flag, which defaults to False.
        """
        return self._nms_across_classes

    @raises_cv2_error
    def detect(
        self, frame: np.ndarray, confThreshold: float = 0.5, nmsThreshold: float = 0.0
    ) -> tuple[Any, Any, Any]:
        """Detect objects in one image.

        Args:
            frame: An image of shape (H, W, C).
            confThreshold: The minimum score of a detection.
            nmsThreshold: Ignored, as in OpenCV. DetectionOutput applies its own suppression.

        Returns:
            Class ids of shape (N,), scores of shape (N,), and boxes of shape (N, 4) as (left, top,
            width, height) in pixels. Three empty tuples if N is 0.

        Raises:
            NetError: If the last layer is not DetectionOutput.
        """
        last = self._graph.layers[-1]
        if last.type != "DetectionOutput":
            raise NetError(
                f"{self._graph.source}: DetectionModel needs a net that ends in DetectionOutput, "
                f'but "{last.name}" is a {last.type}'
            )
        rows = np.concatenate([output.reshape(-1, 7) for output in self.predict(frame)])
        rows = rows[rows[:, 2] >= np.float32(confThreshold)]
        if not len(rows):
            return (), (), ()
        in_pixels = "im_info" in self._graph.inputs
        size = np.array(self._settings["size"] if in_pixels else frame.shape[1::-1], np.float32)
        corners = rows[:, 3:].reshape(-1, 2, 2)
        # A box that would span at most two pixels has normalized coordinates.
        is_normalized = (np.diff(np.trunc(corners), axis=1) < 2).any(axis=2, keepdims=True)
        corners = np.trunc(np.where(is_normalized, corners * size, corners))
        origin = corners[:, 0].clip(0, size - 1)
        extent = (corners[:, 1] - corners[:, 0] + 1).clip(1, size - origin)
        return rows[:, 1].astype(np.int32), rows[:, 2], np.hstack([origin, extent]).astype(np.int32)


class SegmentationModel(Model):
    """A `Model` for a net that outputs one score per class and pixel.

    Args:
        model: A `Net`, or the path of the weights or of the prototxt.
        config: The path of the other file, if ``model`` is a path.
        network: A `Net`, as an alternative to ``model``.
    """

    def segment(self, frame: np.ndarray) -> np.ndarray:
        """Classify each pixel of one image.

        Args:
            frame: An image of shape (H, W, C).

        Returns:
            The class ids as uint8, with the (height, width) of the net's output.
        """
        return self.predict(frame)[0][0].argmax(axis=0).astype(np.uint8)


class KeypointsModel(Model):
    """A `Model` for a net that outputs keypoints, or their heat maps and a background map.

    Args:
        model: A `Net`, or the path of the weights or of the prototxt.
        config: The path of the other file, if ``model`` is a path.
        network: A `Net`, as an alternative to ``model``.
    """

    def estimate(self, frame: np.ndarray, thresh: float = 0.5) -> np.ndarray:
        """Locate the keypoints in one image.

        Args:
            frame: An image of shape (H, W, C).
            thresh: The value that a heat map's maximum must exceed.

        Returns:
            The (x, y) coordinates, of shape (keypoint count, 2). A keypoint whose heat map does not
            exceed ``thresh`` is (-1, -1).
        """
        output = self._predict_single_output(frame)
        if output.ndim != 4:
            return output[0, :, :2]
        maps = output[0, :-1].reshape(output.shape[1] - 1, -1)
        peaks = np.stack(np.unravel_index(maps.argmax(axis=1), output.shape[2:]), axis=1)
        scale = np.divide(frame.shape[:2], output.shape[2:], dtype=np.float32)
        points = (peaks.astype(np.float32) * scale)[:, ::-1]
        return np.where(maps.max(axis=1, keepdims=True) > thresh, points, np.float32(-1))
