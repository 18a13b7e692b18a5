"""The mean image of a database."""

import numpy as np

from jcaffe.data.backends import Record
from jcaffe.data.database import RecordReader, decode_record, decode_uniform_records
from jcaffe.data.progress import make_progress_bar
from jcaffe.data.workers import WorkerPool
from jcaffe.errors import DataError, FormatError
from jcaffe.formats.files import FilePath


def compute_image_mean(source: FilePath, backend: str | None = None) -> np.ndarray:
    """Compute the mean image of a database, accumulating in float64.

    Args:
        source: The directory of an LMDB or a LevelDB, whose images all have one shape.
        backend: "lmdb" or "leveldb". By default, it is detected from ``source``.

    Returns:
        The float32 mean, of shape (C, H, W).

    Raises:
        DataError: If the database is missing, empty or corrupt, or the image shapes differ.
    """
    reader, workers = RecordReader(source, backend), WorkerPool()
    total, image_count = np.zeros(0), 0

    def load_image(record: Record) -> np.ndarray:
        try:
            image = decode_record(record, read_label=False)[0]
            if image_count and image.shape != total.shape:
                raise DataError(f"the image shape is {image.shape}, not {total.shape}")
        except (DataError, FormatError) as error:
            raise DataError(f"{reader.format_location(record)}: {error}") from error
        return image

    with make_progress_bar(reader.record_count, "image") as bar:
        while records := reader.read_records(image_count, workers.choose_batch_size(total.size)):
            decoded = decode_uniform_records(records, read_label=False)
            is_same_shape = decoded and decoded[0].shape[1:] == total.shape
            stack = (
                decoded[0]
                if decoded and is_same_shape
                else np.array(workers.map(load_image, records, total.size))
            )
            if not image_count:
                total = np.zeros(stack.shape[1:])
            # uint16 is the fastest accumulator for uint8, and 256 values cannot overflow it.
            dtype = np.uint16 if stack.dtype == np.uint8 else np.float64
            for start in range(0, len(stack), 256):
                total += stack[start : start + 256].sum(axis=0, dtype=dtype)
            image_count += len(records)
            bar.update(len(records))
    return (total / image_count).astype(np.float32)
