"""Batches of image files, from a list with a path and a label on each line."""

import array
import itertools
import os
from collections.abc import Callable, Iterator

import numpy as np

from jcaffe.data import images
from jcaffe.data.assemble import BatchAssembler, ImageBatch
from jcaffe.data.order import EpochSampler, Shard, iterate_batch_positions, make_rng
from jcaffe.data.text import parse_integer, read_numbered_lines
from jcaffe.data.transform import Transform
from jcaffe.errors import DataError
from jcaffe.formats.files import FilePath


class ImageList:
    """A list file, or its first ``limit`` entries, in packed arrays to save memory."""

    def __init__(self, source: FilePath, limit: int | None = None) -> None:
        self.source = os.fspath(source)
        self.labels, self._lines = array.array("i"), array.array("i")
        self._names, self._ends = bytearray(), array.array("q", [0])
        for line_number, line in itertools.islice(read_numbered_lines(source), limit):
            *name, token = line.rsplit(None, 1)
            if not name or (label := parse_integer(token)) is None:
                raise DataError(
                    f"{source}:{line_number}: expected a path, whitespace and an integer label, "
                    f"not {line[-200:]!r}"
                )
            self._names += name[0].encode(errors="surrogateescape")
            self._ends.append(len(self._names))
            self.labels.append(label)
            self._lines.append(line_number)
        if not self.labels:
            raise DataError(f"{source}: the list contains no images")

    def __len__(self) -> int:
        return len(self.labels)

    def get_path(self, index: int) -> str:
        """Return the path of entry ``index``, as it is listed."""
        return os.fsdecode(bytes(self._names[self._ends[index] : self._ends[index + 1]]))

    def get_location(self, index: int) -> str:
        """Return the ``file:line`` location of entry ``index``."""
        return f"{self.source}:{self._lines[index]}"


def from_image_list(
    source: FilePath | ImageList,
    batch_size: int,
    *,
    root_folder: str = "",
    root: FilePath = "",
    size: tuple[int, int] | None = None,
    color: bool = True,
    transform: Transform | None = None,
    shuffle: bool = False,
    rand_skip: int = 0,
    seed: int = 0,
    start: int = 0,
    shard: Shard = (0, 1),
    defer_transform: bool = False,
) -> Iterator[ImageBatch]:
    """Iterate over batches of image files, as an ImageData layer does.

    Args:
        source: A text file with a path and an integer label on each line, or an `ImageList`.
        batch_size: The number of images per batch, N.
        root_folder: Caffe's prefix for each listed path. No separator is inserted.
        root: The base directory for relative image paths.
        size: The (height, width) to resize to before the transform, or None.
        color: Whether to decode as BGR, or else as grayscale.
        transform: The transform to apply to each image. The default is the identity.
        shuffle: Whether to permute the list in each epoch.
        rand_skip: Start at a random position in ``[0, rand_skip)``.
        seed: The seed for ``shuffle``, ``rand_skip``, and random crops and flips.
        start: The number of batches to skip.
        shard: ``(index, count)``: yield every ``count``-th batch, starting at ``index``.
        defer_transform: Whether to yield `RawImages`, which a net transforms on its device.

    Returns:
        An infinite iterator of ``(images, labels)``, float32 (N, C, H, W) and (N,).

    Raises:
        DataError: If the list is missing or invalid. The iterator raises for an unreadable image.
    """
    entries = source if isinstance(source, ImageList) else ImageList(source)
    root_directory = os.path.abspath(root)
    size = images.validate_target_size(*size, "") if size else None
    sampler = EpochSampler(len(entries), seed if shuffle else None)
    skip_count = int(make_rng(seed, "skip").integers(rand_skip)) if rand_skip else 0

    def load_entry(index: int) -> tuple[np.ndarray, int]:
        path = os.path.join(root_directory, root_folder + entries.get_path(index))
        image = images.resize_image(images.decode_image(images.read_file(path), color, path), size)
        return images.transpose_to_planar(image), entries.labels[index]

    def submit_batch(position: int) -> Callable[[], ImageBatch]:
        indices = sampler.sample_indices(position + skip_count, batch_size).tolist()
        return assembler.submit_items(position, indices, load_entry, entries.get_location)

    batch_positions = iterate_batch_positions(batch_size, start, shard)
    assembler = BatchAssembler(transform or Transform(), seed)
    if defer_transform:
        assembler.defer_transform(lambda: load_entry(0)[0])
    return assembler.iterate_batches(submit_batch, batch_positions, batch_size)
