"""Stores a list of images in a database, as Caffe's ``convert_imageset`` does."""

import math
import os
from typing import NamedTuple

import numpy as np

from jcaffe.data import images
from jcaffe.data.database import write_database
from jcaffe.data.image_list import ImageList
from jcaffe.data.order import EpochSampler
from jcaffe.data.progress import make_progress_bar
from jcaffe.data.workers import WorkerPool
from jcaffe.errors import DataError, emit_warning
from jcaffe.formats.files import FilePath

MAX_WARNINGS = 20


class ConversionResult(NamedTuple):
    """The numbers of stored images and of skipped, unreadable images."""

    stored_count: int
    skipped_count: int


def convert_imageset(
    root_folder: str,
    source: FilePath,
    target: FilePath,
    *,
    backend: str = "lmdb",
    color: bool = True,
    size: tuple[int, int] | None = None,
    check_size: bool = False,
    encoded: bool = False,
    encode_type: str = "",
    shuffle: bool = False,
    seed: int = 0,
    skip_unreadable: bool = False,
) -> ConversionResult:
    """Create a database with each listed image under the key ``<position>_<path>``.

    Args:
        root_folder: A prefix for each listed path. No separator is inserted.
        source: A text file with a path and an integer label on each line.
        target: The database directory to create. It must not exist.
        backend: "lmdb" or "leveldb".
        color: Whether to decode as BGR, or else as grayscale.
        size: The (height, width) to resize to, or None to keep each image's size.
        check_size: Whether to raise if the images differ in shape.
        encoded: Whether to store encoded files instead of pixels. Resized images are re-encoded.
        encode_type: The file format to store, such as "png". Implies ``encoded``.
        shuffle: Whether to permute the list.
        seed: The seed for ``shuffle``.
        skip_unreadable: Whether to skip unreadable images with a warning, instead of raising.

    Returns:
        The named tuple ``(stored_count, skipped_count)``.

    Raises:
        DataError: If ``target`` exists, the list is invalid, or an image is unreadable (with
            ``skip_unreadable``, if all are). No database is created.
    """
    entries, workers = ImageList(source), WorkerPool()
    size = images.validate_target_size(*size, "resize_") if size else None
    encode_type = _normalise_extension(encode_type)
    if encode_type:
        images.check_encodable(encode_type)

    def load_entry(index: int) -> tuple[np.ndarray | bytes, tuple[int, ...]] | DataError:
        path = root_folder + entries.get_path(index)
        try:
            content = images.read_file(path)
            image = images.resize_image(images.decode_image(content, color, path), size)
            if not (encoded or encode_type):
                return images.transpose_to_planar(image), image.shape
            source_format = _normalise_extension(os.path.splitext(path)[1])
            if size or encode_type not in ("", source_format):
                content = images.encode_image(image, encode_type or source_format)
            return content, image.shape
        except DataError as error:
            return DataError(f"{entries.get_location(index)}: {error}")

    sampler, processed_count, skipped_count = (
        EpochSampler(len(entries), seed if shuffle else None),
        0,
        0,
    )
    first_shape: tuple[int, ...] = ()
    first_error: DataError | None = None
    max_image_size = 0  # In elements.
    with (
        write_database(target, backend) as put_record,
        make_progress_bar(len(entries), "image") as bar,
    ):
        while processed_count < len(entries):
            indices = sampler.sample_indices(
                processed_count,
                min(workers.choose_batch_size(max_image_size), len(entries) - processed_count),
            ).tolist()
            for index, loaded in zip(
                indices, workers.map(load_entry, indices, max_image_size), strict=True
            ):
                if isinstance(loaded, DataError):
                    skipped_count, first_error = skipped_count + 1, first_error or loaded
                    if skipped_count <= MAX_WARNINGS:
                        with bar.external_write_mode():
                            emit_warning(f"{loaded}; skipped" if skip_unreadable else str(loaded))
                else:
                    content, shape = loaded
                    first_shape = first_shape or shape
                    max_image_size = max(max_image_size, math.prod(shape))
                    if check_size and shape != first_shape:
                        raise DataError(
                            f"{entries.get_location(index)}: {entries.get_path(index)} has the "
                            f"(H, W, C) shape {shape}, but the first image has {first_shape}"
                        )
                    if skip_unreadable or not skipped_count:  # Otherwise only validate.
                        put_record(
                            f"{processed_count:08d}_{entries.get_path(index)}",
                            content,
                            entries.labels[index],
                        )
                processed_count += 1
            bar.update(len(indices))
        if skipped_count == processed_count:
            hint = ""
            if os.path.isdir(root_folder) and os.path.basename(root_folder):
                hint = f'. The path prefix "{root_folder}" needs a trailing "/"'
            raise DataError(
                f"none of the {processed_count:,} images could be read: {first_error}{hint}"
            )
        if skipped_count and not skip_unreadable:
            raise DataError(
                f"{skipped_count:,} of the {processed_count:,} images could not be read, so "
                f"{target} was not created. Repair them, or set skip_unreadable. "
                f"First error: {first_error}"
            )
    return ConversionResult(processed_count - skipped_count, skipped_count)


def _normalise_extension(extension: str) -> str:
    format_name = extension.lower().removeprefix(".")
    return "jpg" if format_name == "jpeg" else format_name
