"""``caffe.Classifier``: a net that classifies images."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jcaffe.errors import NetError
from jcaffe.formats.files import FilePath
from jcaffe.pycaffe import io
from jcaffe.pycaffe.net import TEST, Net


class TransformingNet(Net):
    """A trained net with an `io.Transformer` for its first input, a batch of images."""

    def __init__(self, model_file: FilePath, pretrained_file: FilePath, **transforms: Any) -> None:
        Net.__init__(self, model_file, TEST, weights=pretrained_file)
        if not self.inputs or len(self.blobs[self.inputs[0]].shape) != 4:
            raise NetError(
                f"{model_file}: {type(self).__name__} needs an Input of shape (N, C, H, W), "
                "as in a deploy net"
            )
        name = self.inputs[0]
        self.transformer = io.Transformer({name: self.blobs[name].data.shape})
        for transform, setting in {"transpose": (2, 0, 1), **transforms}.items():
            if setting is not None:
                getattr(self.transformer, f"set_{transform}")(name, setting)

    def _score_images(self, images: Iterable[np.ndarray]) -> np.ndarray:
        """Return the net's first output for each (H, W, K) image."""
        name = self.inputs[0]
        batch = np.array([self.transformer.preprocess(name, image) for image in images])
        return self.forward_all(None, **{name: batch})[self.outputs[0]]


class Classifier(TransformingNet):
    """A net that resizes images and classifies crops of them.

    Args:
        model_file: Path of the deploy prototxt, whose first input has shape (N, K, H, W).
        pretrained_file: Path of the weights file.
        image_dims: The (height, width) to resize images to before cropping. Defaults to the size of
            the net's input.
        mean: See `io.Transformer.set_mean`.
        input_scale: See `io.Transformer.set_input_scale`.
        raw_scale: See `io.Transformer.set_raw_scale`.
        channel_swap: See `io.Transformer.set_channel_swap`.
    """

    def __init__(
        self,
        model_file: FilePath,
        pretrained_file: FilePath,
        image_dims: Sequence[int] | None = None,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        scales = {"input_scale": input_scale, "raw_scale": raw_scale}
        super().__init__(
            model_file, pretrained_file, mean=mean, channel_swap=channel_swap, **scales
        )
        self.crop_dims: Any = np.array(self.blobs[self.inputs[0]].data.shape[2:])
        self.image_dims: Any = (
            image_dims if image_dims is not None and len(image_dims) else self.crop_dims
        )

    def predict(self, inputs: Sequence[np.ndarray], oversample: bool = True) -> np.ndarray:
        """Compute class scores for images.

        Args:
            inputs: N images, each of shape (H, W, K).
            oversample: If True, average over the ten crops of `io.oversample`. If False, use the
                center crop only.

        Returns:
            The scores, of shape (N, class count).
        """
        images = [io.resize_image(image, self.image_dims) for image in inputs]
        if oversample:
            scores = self._score_images(io.oversample(images, self.crop_dims))
            return scores.reshape(len(images), 10, -1).mean(axis=1)
        max_y, max_x = io.compute_max_crop_offset(np.empty(tuple(self.image_dims)), self.crop_dims)
        height, width = self.crop_dims
        return self._score_images(
            image[max_y // 2 :, max_x // 2 :][:height, :width] for image in images
        )
