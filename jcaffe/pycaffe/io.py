"""``caffe.io``: image loading, preprocessing with `Transformer`, and protobuf conversions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jcaffe import formats
from jcaffe.errors import (
    DataError,
    FormatError,
    NetError,
    add_error_location,
    format_suggestions,
    import_optional_module,
)
from jcaffe.pycaffe.proto import caffe_pb2
from jcaffe.schema.blobs import StoredBlob, decode_blob, encode_blob

# Pillow modes that do not store RGB or gray values, and the mode to convert each to.
_MODE_CONVERSIONS = {"CMYK": "RGB", "YCbCr": "RGB", "LA": "RGBA", "PA": "RGBA"}


def blobproto_to_array(blob: Any, return_diff: bool = False) -> np.ndarray:
    """Convert a BlobProto to an array.

    Args:
        blob: A ``BlobProto`` message.
        return_diff: If True, convert the diff instead of the data.

    Returns:
        A float64 array with the blob's shape. It has four axes if the blob uses ``num``,
        ``channels``, ``height`` and ``width``.
    """
    if return_diff:
        diff_blob = caffe_pb2.BlobProto()
        diff_blob.CopyFrom(blob)
        diff_blob.data[:], diff_blob.double_data[:] = blob.diff, blob.double_diff
        blob = diff_blob
    return decode_blob(blob.SerializeToString()).data.astype(float)


def array_to_blobproto(arr: np.ndarray, diff: np.ndarray | None = None) -> Any:
    """Convert an array to a BlobProto.

    Args:
        arr: The data, of any shape.
        diff: An optional diff with the shape of ``arr``.

    Returns:
        A ``BlobProto`` message with float32 values.
    """
    stored = StoredBlob(np.asarray(arr, np.float32), diff=diff)
    return caffe_pb2.BlobProto.FromString(encode_blob(stored))


def arraylist_to_blobprotovector_str(arraylist: Iterable[np.ndarray]) -> bytes:
    """Serialize arrays as a BlobProtoVector.

    Args:
        arraylist: Arrays of any shapes.

    Returns:
        The serialized message, with float32 values.
    """
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[np.ndarray]:
    """Parse a serialized BlobProtoVector.

    Args:
        str: The serialized message.

    Returns:
        One float64 array per blob.
    """
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(str).blobs))


def array_to_datum(arr: np.ndarray, label: int | None = None) -> Any:
    """Convert an array to a Datum.

    Args:
        arr: An array of shape (C, H, W). uint8 is stored in ``data``, and any other dtype in
            ``float_data``.
        label: An optional label.

    Returns:
        A ``Datum`` message.
    """
    datum = caffe_pb2.Datum.FromString(formats.encode_datum(arr, label))
    datum.ClearField("encoded")
    return datum


def datum_to_array(datum: Any) -> np.ndarray:
    """Convert a Datum to an array.

    Args:
        datum: A ``Datum`` message.

    Returns:
        A uint8 or float64 array of shape (C, H, W).

    Raises:
        FormatError: If ``datum`` contains an encoded image file.
    """
    content, _ = formats.decode_datum(datum.SerializeToString(), read_label=False)
    if isinstance(content, bytes):
        raise FormatError("the Datum is encoded: decode its data field with an image library")
    return content.copy() if content.dtype == np.uint8 else content.astype(float)


def load_image(filename: Any, color: bool = True) -> np.ndarray:
    """Load an image file, apply its EXIF orientation and drop its alpha channel.

    Args:
        filename: Path of the image.
        color: If True, load RGB. If False, load grayscale.

    Returns:
        A float32 array with values in [0, 1], of shape (H, W, 3) if ``color``, else (H, W, 1).

    Raises:
        OSError: If the file is missing or cannot be decoded.
    """
    skimage = import_optional_module("skimage", "images")
    image = skimage.img_as_float(_read_pixels(filename))
    if image.ndim == 2:
        image = np.dstack([image] * (3 if color else 1))
    elif not color:
        opaque = skimage.color.rgba2rgb(image) if image.shape[2] == 4 else image
        image = skimage.color.rgb2gray(opaque)[..., None]
    return (image[..., :3] if image.shape[2] == 4 else image).astype(np.float32)


def _read_pixels(source: Any) -> np.ndarray:
    imageio = import_optional_module("imageio.v3", "images")
    plugin = "tifffile" if str(source).lower().endswith((".tif", ".tiff")) else "pillow"
    try:
        with imageio.imopen(source, "r", plugin=plugin) as file:
            if plugin == "tifffile":  # Pillow would truncate 16-bit channels to 8 bits.
                return file.read(index=0)
            mode = _MODE_CONVERSIONS.get(file.metadata(index=0)["mode"])
            return file.read(index=0, mode=mode, rotate=True)
    except OSError as error:
        if error.errno or isinstance(error, FileNotFoundError):
            raise
        raise UnreadableImageError(
            f"{source}: the image is truncated or has an unknown format"
        ) from error


class UnreadableImageError(DataError, OSError):
    """An image cannot be decoded. Scripts catch this as `OSError` or `ValueError`."""


def resize_image(im: np.ndarray, new_dims: Sequence[int], interp_order: int = 1) -> np.ndarray:
    """Resize an image by spline interpolation.

    With 1 or 3 channels, the image is anti-aliased before downsampling, and its edges stay aligned.
    With any other channel count, as in Caffe, there is no anti-aliasing, and the centers of the
    corner pixels stay aligned.

    Args:
        im: An image of shape (H, W, K).
        new_dims: The output (height, width).
        interp_order: The spline order. 1 is bilinear.

    Returns:
        A float32 array of shape (height, width, K).
    """
    size, image = tuple(map(int, new_dims)), np.asarray(im, np.result_type(im.dtype, np.float32))
    if image.shape[:2] == size:
        return image.astype(np.float32)
    if image.ndim == 2 or image.shape[2] in (1, 3):
        resize = import_optional_module("skimage.transform", "images").resize
        return resize(image, size, order=interp_order).astype(np.float32)
    zoom = import_optional_module("scipy.ndimage", "images").zoom
    factors = (*np.divide(size, im.shape[:2]), 1)
    return zoom(im, factors, order=interp_order, mode="mirror").astype(np.float32)


def oversample(images: Sequence[np.ndarray], crop_dims: Sequence[int]) -> np.ndarray:
    """Extract ten crops per image: the four corners and the center, then their mirror images.

    Args:
        images: N images, each of shape (H, W, K).
        crop_dims: The (height, width) of a crop.

    Returns:
        A float32 array of shape (10 * N, height, width, K).

    Raises:
        DataError: If a crop is larger than an image.
    """
    (height, width), crops = crop_dims, []
    for image in images:
        max_y, max_x = compute_max_crop_offset(image, crop_dims)
        corners = [(0, 0), (0, max_x), (max_y, 0), (max_y, max_x), (max_y // 2, max_x // 2)]
        unmirrored = [image[y : y + height, x : x + width] for y, x in corners]
        crops += [*unmirrored, *(crop[:, ::-1] for crop in unmirrored)]
    return np.array(crops, np.float32)


def compute_max_crop_offset(image: np.ndarray, crop_dims: Sequence[int]) -> tuple[int, int]:
    """Compute the largest offset of a crop in an image.

    Args:
        image: An image of shape (H, W, ...).
        crop_dims: The (height, width) of the crop.

    Returns:
        ``(H - height, W - width)``.

    Raises:
        DataError: If the crop is larger than the image.
    """
    max_y, max_x = np.subtract(image.shape[:2], crop_dims).tolist()
    if min(max_y, max_x) < 0:
        size = tuple(map(int, crop_dims))
        raise DataError(f"a crop of {size} does not fit in an image of {image.shape[:2]}")
    return max_y, max_x


class Transformer:
    """Preprocesses images for the inputs of a net.

    The steps have a fixed order: resize, transpose, swap channels, multiply by the raw scale,
    subtract the mean, multiply by the input scale. Every step after the resize is skipped until it
    is set.

    Args:
        inputs: Maps each input name to its shape (N, K, H, W).
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, np.ndarray] = {}
        self.input_scale: dict[str, float] = {}

    def _get_input_shape(self, name: str) -> tuple[int, ...]:
        if name not in self.inputs:
            hint = format_suggestions(name, self.inputs) or f" It has: {', '.join(self.inputs)}."
            raise NetError(f'the Transformer has no input "{name}".{hint}')
        return tuple(self.inputs[name])

    def preprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Apply the preprocessing steps to an image.

        Args:
            in_: The name of the input.
            data: An image of shape (h, w, K).

        Returns:
            A new float32 array, of shape (K, H, W) if the transpose is (2, 0, 1).
        """
        size = self._get_input_shape(in_)[2:]
        with add_error_location(f'the image for "{in_}", of shape {np.shape(data)}', DataError):
            x = resize_image(np.asarray(data, np.float32), size)
            if (order := self.transpose.get(in_)) is not None:
                x = x.transpose(order)
            if (order := self.channel_swap.get(in_)) is not None:
                x = x[list(order)]
            for step, settings in self._list_arithmetic_steps(np.multiply, np.subtract):
                if settings.get(in_) is not None:
                    step(x, settings[in_], out=x)
        return x

    def deprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Invert `preprocess`, except for the resize.

        Args:
            in_: The name of the input.
            data: A preprocessed image, such as (K, H, W) or (1, K, H, W).

        Returns:
            A new array, of shape (H, W, K) if the transpose is (2, 0, 1).
        """
        self._get_input_shape(in_)
        x = np.array(data, ndmin=3)
        x = x.reshape(x.shape[-3:])
        for step, settings in reversed(self._list_arithmetic_steps(np.divide, np.add)):
            if settings.get(in_) is not None:
                step(x, settings[in_], out=x)
        if (order := self.channel_swap.get(in_)) is not None:
            x = x[np.argsort(order)]
        order = self.transpose.get(in_)
        return x.squeeze() if order is None else x.transpose(np.argsort(order).tolist())

    def _list_arithmetic_steps(
        self, scale: np.ufunc, shift: np.ufunc
    ) -> list[tuple[np.ufunc, Any]]:
        return [(scale, self.raw_scale), (shift, self.mean), (scale, self.input_scale)]

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Set the permutation of the axes.

        Args:
            in_: The name of the input.
            order: The permutation. (2, 0, 1) converts (H, W, K) to (K, H, W).
        """
        if len(order) != (axis_count := len(self._get_input_shape(in_)) - 1):
            raise NetError(
                f'the transpose {order} must list the {axis_count} axes of an item of "{in_}"'
            )
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Set the permutation of the channels.

        Args:
            in_: The name of the input.
            order: The permutation, of length K. (2, 1, 0) converts RGB to BGR.
        """
        if len(order) != (channel_count := self._get_input_shape(in_)[1]):
            raise NetError(
                f'the channel swap {order} must list the {channel_count} channels of "{in_}"'
            )
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Set the factor that is applied before the mean is subtracted.

        Args:
            in_: The name of the input.
            scale: The factor, such as 255 for a net that was trained on values in [0, 255].
        """
        self._get_input_shape(in_)
        self.raw_scale[in_] = scale

    def set_mean(self, in_: str, mean: np.ndarray) -> None:
        """Set the mean to subtract.

        Args:
            in_: The name of the input.
            mean: An array of shape (K,) or (K, H, W), or (H, W) if K is 1. It is resized if its
                height or width differs from the input's.

        Raises:
            NetError: If the channel count of ``mean`` differs from the input's.
        """
        shape, mean = self._get_input_shape(in_), np.asarray(mean)
        planes = mean[:, None, None] if mean.ndim == 1 else np.array(mean, ndmin=3, copy=None)
        if planes.ndim != 3 or len(planes) != shape[1]:
            raise NetError(f'a mean of shape {mean.shape} does not match "{in_}" of shape {shape}')
        if mean.ndim > 1 and planes.shape[1:] != shape[2:]:
            mean = resize_image(planes.transpose(1, 2, 0), shape[2:]).transpose(2, 0, 1)
        self.mean[in_] = planes if mean.ndim == 1 else mean

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Set the factor that is applied after the mean is subtracted.

        Args:
            in_: The name of the input.
            scale: The factor.
        """
        self._get_input_shape(in_)
        self.input_scale[in_] = scale
