"""Caffe's transform of an image: crop, subtract the mean, scale, mirror."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jcaffe.data.order import make_rng
from jcaffe.errors import DataError

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Transform:
    """The settings of a ``transform_param``, with the mean loaded. Call it on an image.

    Attributes:
        crop_size: The height and width of a square crop, or 0 for no crop.
        train: Whether the crop offset is random, instead of centred.
        mean: A scalar, per-channel values (C,), or an image (C, H, W) of the uncropped size.
        scale: The multiplier that is applied after subtracting the mean.
        mirror: Whether to flip horizontally with probability 0.5, regardless of ``train``.

    >>> image = np.arange(16, dtype=np.uint8).reshape(1, 4, 4)
    >>> Transform(crop_size=2, mean=5, scale=0.5)(image).tolist()
    [[[0.0, 0.5], [2.0, 2.5]]]
    """

    crop_size: int = 0
    train: bool = False
    mean: ArrayLike | None = None
    scale: float = 1.0
    mirror: bool = False
    offset: np.ndarray = dataclasses.field(init=False, repr=False)  # The mean, with three axes.

    def __post_init__(self) -> None:
        mean = np.asarray(0 if self.mean is None else self.mean, np.float32)
        if mean.ndim > 4 or mean.size != np.prod(mean.shape[-3:]) or self.crop_size < 0:
            raise DataError(
                "mean must be a scalar, per-channel values or one image, and crop_size must be "
                f"non-negative; got the mean shape {mean.shape} and crop_size {self.crop_size}"
            )
        shape = (-1, 1, 1) if mean.ndim < 2 else (-1, *mean.shape[-2:])
        object.__setattr__(self, "offset", mean.reshape(shape))

    @functools.cached_property
    def _comparison_key(self) -> tuple[Any, ...]:
        mean = None if self.mean is None else (self.offset.shape, self.offset.tobytes())
        return self.crop_size, self.train, mean, self.scale, self.mirror

    # Equal settings compare equal, so that a reopened stream reuses the compiled training step.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Transform) and self._comparison_key == other._comparison_key

    def __hash__(self) -> int:
        return hash(self._comparison_key)

    @property
    def has_mean_image(self) -> bool:
        """Whether the mean is an image."""
        return self.offset.shape[1:] != (1, 1)

    @property
    def is_random(self) -> bool:
        """Whether the crop offset or the flip differs between images."""
        return bool(self.mirror or (self.train and self.crop_size))

    def get_output_shape(self, shape: Shape) -> Shape:
        """Compute the shape of a transformed image.

        Args:
            shape: The input shape, (C, H, W).

        Returns:
            (C, crop_size, crop_size), or ``shape`` if ``crop_size`` is 0.

        Raises:
            DataError: If ``mean`` or ``crop_size`` is incompatible with ``shape``.
        """
        channels, height, width = shape
        if self.has_mean_image and self.offset.shape != shape:
            raise DataError(
                f"the image shape is {shape} before cropping, but the mean's is {self.offset.shape}"
            )
        if len(self.offset) not in (1, channels):
            raise DataError(f"mean_value has {len(self.offset)} values, for {channels} channels")
        if self.crop_size > min(height, width):
            raise DataError(f"crop_size {self.crop_size} exceeds the image, {height} x {width}")
        return channels, self.crop_size or height, self.crop_size or width

    def draw_uniforms(self, seed: int, position: int, count: int) -> np.ndarray:
        """Draw the random numbers for a batch's crops and flips.

        Args:
            seed: The stream's seed.
            position: The position of the batch's first record in the stream.
            count: The number of images.

        Returns:
            (count, 3) values in [0, 1), which are all 0 unless the transform is random.
        """
        if not self.is_random:
            return np.zeros((count, 3))
        return make_rng(seed, "transform", position).random((count, 3))

    def locate_windows(self, uniforms: np.ndarray, size: Shape) -> np.ndarray:
        """Convert random numbers to crop offsets and flips.

        Args:
            uniforms: (..., 3) values in [0, 1), from `draw_uniforms`.
            size: The (height, width) of the uncropped images.

        Returns:
            An int32 (..., 3) array of ``[row, column, is_flipped]``.
        """
        windows = np.zeros(uniforms.shape, np.int32)
        if self.crop_size:
            margins = np.subtract(size, self.crop_size)
            windows[..., :2] = uniforms[..., :2] * (margins + 1) if self.train else margins // 2
        if self.mirror:
            windows[..., 2] = uniforms[..., 2] < 0.5
        return windows

    def extract_window(self, image: np.ndarray, window: Sequence[int]) -> np.ndarray:
        """Crop and flip an image without copying it.

        Args:
            image: An array of shape (..., H, W).
            window: ``[row, column, is_flipped]``, from `locate_windows`.

        Returns:
            A view of shape (..., crop_size, crop_size), or (..., H, W) if ``crop_size`` is 0.
        """
        row, column, is_flipped = window
        if size := self.crop_size:
            image = image[..., row : row + size, column : column + size]
        return image[..., ::-1] if is_flipped else image

    def normalise_window(self, values: Any, extract: Callable[[np.ndarray], Any]) -> Any:
        """Compute ``(values - mean) * scale``, in place for a NumPy array.

        Args:
            values: A cropped float32 NumPy or JAX array, (..., C, H, W).
            extract: A function that applies the crop and flip of ``values`` to a mean image.

        Returns:
            The normalised float32 array, with the shape of ``values``.
        """
        if self.mean is not None:
            values -= extract(self.offset) if self.has_mean_image else self.offset
        if self.scale != 1:
            values *= np.float32(self.scale)
        return values

    def write_window(self, image: np.ndarray, window: Sequence[int], out: np.ndarray) -> None:
        """Write the transformed window of an image into an existing array.

        Args:
            image: An array of shape (..., C, H, W).
            window: ``[row, column, is_flipped]``, from `locate_windows`.
            out: The float32 destination, with the cropped shape.
        """
        out[...] = self.extract_window(image, window)
        self.normalise_window(out, lambda mean: self.extract_window(mean, window))

    def __call__(self, image: np.ndarray, uniforms: Sequence[float] | None = None) -> np.ndarray:
        """Transform an image, or a stack of images with the same crop and flip.

        Args:
            image: An array of shape (..., C, H, W).
            uniforms: Three values in [0, 1), which select the crop's row, its column and the flip.
                By default, they are drawn from an unseeded generator.

        Returns:
            A float32 array of shape (..., C, crop_size, crop_size), or the shape of ``image`` if
            ``crop_size`` is 0.
        """
        out = np.empty(image.shape[:-3] + self.get_output_shape(image.shape[-3:]), np.float32)
        samples = np.random.default_rng().random(3) if uniforms is None else np.asarray(uniforms)
        self.write_window(image, self.locate_windows(samples, image.shape[-2:]).tolist(), out)
        return out


@dataclasses.dataclass(frozen=True, eq=False)
class RawImages:
    """A batch before its transform. ``shape``, ``ndim`` and ``size`` describe the result.

    Attributes:
        pixels: (N, C, H, W), or (N, H, W, C) with ``channels_last``. uint8, except for Datum
            records that store floats.
        windows: (N, 3), from `Transform.locate_windows`.
    """

    pixels: Any
    windows: Any
    transform: Transform
    channels_last: bool = False

    @property
    def planar_pixels(self) -> Any:
        """``pixels`` as (N, C, H, W)."""
        return self.pixels.transpose(0, 3, 1, 2) if self.channels_last else self.pixels

    @property
    def shape(self) -> Shape:
        count, *item_shape = self.pixels.shape
        channels = item_shape.pop(-1 if self.channels_last else 0)
        return count, *self.transform.get_output_shape((channels, *item_shape))

    @property
    def ndim(self) -> int:
        return self.pixels.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self.pixels)
