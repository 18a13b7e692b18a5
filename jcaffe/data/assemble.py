"""Decodes labelled images into batches on a thread pool, with several batches in progress."""

import collections
import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jcaffe.data.transform import RawImages, Shape, Transform
from jcaffe.data.workers import MIN_THREADED_IMAGE_SIZE, WorkerPool
from jcaffe.errors import DataError, FormatError

T = TypeVar("T")

ImageBatch = tuple[Any, np.ndarray]  # Float32 images or `RawImages`, and float32 labels.
PendingBatch = Callable[[], ImageBatch]

# An image with more than this many times the area of its crop is cropped on the host, which
# saves memory and transfer time.
MAX_UNCROPPED_RATIO = 2


class Layout(NamedTuple):
    """How `RawImages.pixels` stores each image. ``size`` is (height, width)."""

    size: Shape
    channels_last: bool


class BatchAssembler:
    """Builds the batches of one stream. A batch has the output shape of its first image."""

    def __init__(self, transform: Transform, seed: int) -> None:
        self._transform, self._seed, self._workers = transform, seed, WorkerPool()
        self._is_deferred = False
        self._layout: Layout | None = None

    def defer_transform(self, load_first_image: Callable[[], np.ndarray]) -> None:
        """Yield `RawImages`, all in the layout of the source's first image.

        Images of varying size then need one compiled program, on every device and after a resume.
        """
        self._is_deferred = True
        with contextlib.suppress(DataError, FormatError):  # Raised when its batch is reached.
            self._layout = self._choose_layout(load_first_image())

    def iterate_batches(
        self, submit_batch: Callable[[int], PendingBatch], positions: Iterator[int], batch_size: int
    ) -> Iterator[ImageBatch]:
        """Yield the batch at each position, submitting later ones early to keep threads busy."""
        depth = (
            math.ceil(self._workers.thread_count / batch_size)
            if self._workers.thread_count > 1
            else 0
        )
        pending_batches = _submit_ahead(submit_batch, positions, depth)
        return map(self._finish_batch, pending_batches)

    def submit_stack(self, position: int, images: np.ndarray, labels: np.ndarray) -> PendingBatch:
        """Return the pending batch for (N, C, H, W) images that are already decoded."""
        self._transform.get_output_shape(images.shape[1:])  # Raises for an incompatible shape.
        layout = Layout(images.shape[2:], channels_last=False)
        if self._layout not in (None, layout):
            items = list(zip(images, labels, strict=True))
            return self.submit_items(position, items, lambda item: item, lambda item: "the image")
        uniforms = self._transform.draw_uniforms(self._seed, position, len(images))
        windows = self._transform.locate_windows(uniforms, layout.size)
        return lambda: (RawImages(images, windows, self._transform), labels)

    def submit_items(
        self,
        position: int,
        items: Sequence[T],
        load_item: Callable[[T], tuple[np.ndarray, int]],
        describe_item: Callable[[T], str],
    ) -> PendingBatch:
        """Start decoding a batch. ``load_item`` returns a (C, H, W) image and its label."""
        transform, labels = self._transform, np.empty(len(items), np.float32)

        def load_image(index: int) -> np.ndarray:
            try:
                image, labels[index] = load_item(items[index])
                if not index or image.shape != first_image.shape:
                    shape = transform.get_output_shape(image.shape)
                    if index and shape != raw.shape[1:]:
                        raise DataError(
                            f"the transformed image has the shape {shape}, but the first image of "
                            f"the batch has {raw.shape[1:]}"
                        )
            except (DataError, FormatError) as error:
                raise DataError(f"{describe_item(items[index])}: {error}") from error
            return image

        first_image: np.ndarray = load_image(0)
        size, channels_last = self._layout or self._choose_layout(first_image)
        size = size if transform.crop_size else first_image.shape[1:]
        uniforms = transform.draw_uniforms(self._seed, position, len(items))
        windows = transform.locate_windows(uniforms, size)

        def allocate_batch(dtype: np.dtype) -> RawImages:
            item_shape = (*size, len(first_image)) if channels_last else (len(first_image), *size)
            pixels = np.empty((len(items), *item_shape), dtype)
            return RawImages(pixels, windows, transform, channels_last)

        def store_image(slots: np.ndarray, index: int, image: np.ndarray) -> None:
            slot = slots[index]
            if image.shape != slot.shape:
                # Crop here, into the window that the transform will read from the slot.
                row, column, _ = transform.locate_windows(uniforms[index], image.shape[1:])
                image = transform.extract_window(image, (row, column, False))
                slot = transform.extract_window(slot, (*windows[index, :2], False))
            slot[...] = image

        raw: RawImages = allocate_batch(first_image.dtype)
        slots, float_images = raw.planar_pixels, {}

        def decode_item(index: int) -> None:
            image = load_image(index)
            if image.dtype.itemsize > slots.itemsize:
                float_images[index] = image
            else:
                store_image(slots, index, image)

        store_image(slots, 0, first_image)
        wait_for_items = self._workers.submit(decode_item, range(1, len(items)), first_image.size)

        def finish_decoding() -> ImageBatch:
            wait_for_items()
            if not float_images:
                return raw, labels
            promoted = allocate_batch(np.dtype(np.float32))
            promoted.pixels[...] = raw.pixels
            for index, image in float_images.items():
                store_image(promoted.planar_pixels, index, image)
            return promoted, labels

        return finish_decoding

    def _choose_layout(self, image: np.ndarray) -> Layout:
        """Choose the image's own memory order, so that storing it needs no transpose."""
        cropped_size = self._transform.get_output_shape(image.shape)[1:]
        is_large = image[0].size > MAX_UNCROPPED_RATIO * math.prod(cropped_size)
        size = cropped_size if is_large and not self._transform.has_mean_image else image.shape[1:]
        return Layout(size, channels_last=image.strides[0] < image.strides[2])

    def _finish_batch(self, pending: PendingBatch) -> ImageBatch:
        raw, labels = pending()
        return (raw if self._is_deferred else self._transform_on_host(raw)), labels

    def _transform_on_host(self, raw: RawImages) -> np.ndarray:
        pixels, windows = raw.planar_pixels, raw.windows.tolist()
        images = np.empty(raw.shape, np.float32)

        def write_image(index: int) -> None:
            raw.transform.write_window(pixels[index], windows[index], images[index])

        if raw.transform.is_random or images[0].size >= MIN_THREADED_IMAGE_SIZE:
            self._workers.map(write_image, range(len(images)), images[0].size)
        else:
            raw.transform.write_window(pixels, windows[0], images)
        return images


def _submit_ahead(
    submit_batch: Callable[[int], PendingBatch], positions: Iterator[int], depth: int
) -> Iterator[PendingBatch]:
    """Yield each position's pending batch, with ``depth`` more submitted. Errors stay in order.

    The first batch is submitted alone, because a caller that infers shapes reads no other.
    """

    def submit_or_defer_error(position: int) -> PendingBatch:
        try:
            return submit_batch(position)
        except Exception as error:
            return functools.partial(_raise_error, error)

    yield submit_or_defer_error(next(positions))
    queue: collections.deque[tuple[int, int, PendingBatch]] = collections.deque()
    for position in positions:
        queue.append((os.getpid(), position, submit_or_defer_error(position)))
        if len(queue) > depth:
            pid, oldest_position, pending = queue.popleft()
            # A forked child has none of the threads that its parent submitted to.
            yield pending if pid == os.getpid() else submit_or_defer_error(oldest_position)


def _raise_error(error: Exception) -> ImageBatch:
    raise error
