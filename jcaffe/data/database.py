"""Databases of Datum records, in LMDB or LevelDB: reading them as batches, and writing them."""

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jcaffe import formats
from jcaffe.data import backends, images
from jcaffe.data.assemble import BatchAssembler, ImageBatch, PendingBatch
from jcaffe.data.backends import Record
from jcaffe.data.order import Shard, iterate_batch_positions
from jcaffe.data.transform import Transform
from jcaffe.data.workers import MIN_THREADED_IMAGE_SIZE
from jcaffe.errors import DataError, FormatError, add_error_location
from jcaffe.formats.files import FilePath

PutFunction = Callable[[str | bytes, np.ndarray | bytes, int | None], None]

WRITE_BUFFER_BYTES = 2**22  # The approximate size of one write transaction.
READ_AHEAD_BYTES = 2**18  # Small batches share a scan, whose setup costs about 20 records.

# Protobuf serialises a Datum as a header, the bytes of `data`, and a trailer with the label. The
# header is three optional sizes and the length of `data`, each a tag and a varint.
_HEADER = re.compile(
    rb"(?:\x08(V)\x10(V)\x18(V))?\x22(V)".replace(b"V", rb"[\x80-\xff]{0,3}[\0-\x7f]")
)
_ONE_PIXEL_DATUM = b"\x08\x01\x10\x01\x18\x01\x22\x01\x00"
MAX_TRAILER_BYTES = 32


class RecordReader:
    """Reads records by index in key order. ``record_count`` is None until it is known."""

    def __init__(self, source: FilePath, backend: str | None = None) -> None:
        self.source, self._backend = source, backends.open_backend(source, backend)
        self.record_count = self._backend.record_count
        self._cursor = (0, b"")  # A record's index and key.
        self._zero_copy = False
        if not (first_records := self.read_records(0, 1)):
            raise DataError(f"{source}: the database has no records")
        record_size = len(first_records[0][1])
        self._zero_copy = record_size >= MIN_THREADED_IMAGE_SIZE
        self._read_ahead_count = READ_AHEAD_BYTES // max(record_size, 512)
        self._buffer_start, self._buffer = 0, first_records

    def read_records(self, index: int, count: int) -> list[Record]:
        """Read up to ``count`` records from ``index``. Seeking reads only keys."""
        cursor_index, key = self._cursor if self._cursor[0] <= index else (0, b"")
        with self._backend.open_scanner(self._zero_copy) as scan:
            for cursor in enumerate(
                itertools.islice(scan(key, False), index - cursor_index + 1), cursor_index
            ):
                self._cursor = cursor
            cursor_index, key = self._cursor
            records = (
                list(itertools.islice(scan(key, True), count)) if cursor_index == index else []
            )
        if records:
            self._cursor = (index + len(records) - 1, records[-1][0])
        if len(records) < count:
            found_count = self._cursor[0] + 1
            if found_count < (self.record_count or 0):
                raise DataError(
                    f"{self.source}: only {found_count:,} of its {self.record_count:,} records "
                    "were found; it is corrupt, or it changed while it was being read"
                )
            self.record_count = found_count
        return records

    def read_cyclic(self, position: int, count: int) -> list[Record]:
        """Read ``count`` records from ``position``, wrapping around at the last record."""
        records: list[Record] = []
        while len(records) < count:
            index, record_count = position + len(records), self.record_count
            found = self._read_buffered(
                index % record_count if record_count else index, count - len(records)
            )
            if record_count and not found:
                raise DataError(f"{self.source}: records were removed while it was being read")
            records += found
        return records

    def _read_buffered(self, index: int, count: int) -> list[Record]:
        if not 0 <= index - self._buffer_start < len(self._buffer):
            try:
                self._buffer = self.read_records(index, max(count, self._read_ahead_count))
            except DataError:  # It may belong to a later batch, which must be the one to raise it.
                self._buffer = self.read_records(index, count)
            self._buffer_start = index
        return self._buffer[index - self._buffer_start :][:count]

    def format_location(self, record: Record) -> str:
        """Format the location of ``record`` for an error message."""
        return f'{self.source}: key "{record[0].decode(errors="backslashreplace")}"'


@functools.lru_cache(maxsize=2**12)
def _parse_varint(content: bytes | None) -> int:
    return sum((byte & 127) << 7 * i for i, byte in enumerate(content or b""))


@functools.lru_cache(maxsize=2**15)
def _parse_trailer(trailer: bytes, read_label: bool) -> tuple[bool, int] | None:
    """Return ``(is_encoded, label)`` for a record ending in ``trailer``, or None if invalid."""
    try:
        content, label = formats.decode_datum(_ONE_PIXEL_DATUM + trailer, read_label=read_label)
    except FormatError:
        return None
    return isinstance(content, bytes), label


def _parse_header(value: bytes) -> tuple[tuple[int, ...], int, int] | None:
    """Return the image's shape and byte range, or None for a non-canonical serialisation."""
    if not (header := _HEADER.match(value)):
        return None
    *shape, length = map(_parse_varint, header.groups())
    end = header.end() + length
    if not length or not 0 <= len(value) - end <= MAX_TRAILER_BYTES:
        return None
    return tuple(shape), header.end(), end


def decode_record(
    record: Record, color: bool | None = None, *, read_label: bool = True
) -> tuple[np.ndarray, int]:
    """Decode a record to a (C, H, W) image and a label. ``color`` applies to encoded records.

    Protobuf copies the image twice while holding the GIL, so it parses only non-canonical records.
    """
    value = record[1]
    if header := _parse_header(value):
        shape, start, end = header
        if trailer := _parse_trailer(bytes(value[end:]), read_label):
            is_encoded, label = trailer
            if is_encoded:
                return images.transpose_to_planar(
                    images.decode_image(value[start:end], color)
                ), label
            if math.prod(shape) == end - start:
                return np.ndarray(shape, np.uint8, value, start), label
    content, label = formats.decode_datum(value, read_label=read_label)
    if isinstance(content, bytes):
        return images.transpose_to_planar(images.decode_image(content, color)), label
    return content, label


def decode_uniform_records(
    records: Sequence[Record], *, read_label: bool = True
) -> tuple[np.ndarray, np.ndarray] | None:
    """Decode raw uint8 records of one shape to (N, C, H, W) and (N,); otherwise return None.

    Such records have the same header, so NumPy can check and copy them with no loop in Python.
    """
    values = [value for _, value in records]
    if not (header := _parse_header(values[0])):
        return None
    shape, start, end = header
    lengths = set(map(len, values))
    if (
        math.prod(shape) != end - start
        or min(lengths) < end
        or max(lengths) > end + MAX_TRAILER_BYTES
    ):
        return None
    trailers, labels = [bytes(value[end:]) for value in values], {}
    for trailer in set(trailers):
        parsed = _parse_trailer(trailer, read_label)
        if parsed is None or parsed[0]:
            return None
        labels[trailer] = parsed[1]
    rows = np.frombuffer(b"".join([value[:end] for value in values]), np.uint8).reshape(-1, end)
    if (rows[:, :start] != rows[0, :start]).any():
        return None
    return rows[:, start:].reshape(-1, *shape), np.float32([labels[x] for x in trailers])


def from_database(
    source: FilePath,
    batch_size: int,
    *,
    backend: str | None = None,
    color: bool | None = None,
    transform: Transform | None = None,
    seed: int = 0,
    start: int = 0,
    shard: Shard = (0, 1),
    read_label: bool = True,
    defer_transform: bool = False,
) -> Iterator[ImageBatch]:
    """Iterate over batches of Datum records in key order, as a Data layer does.

    Args:
        source: The directory of an LMDB or a LevelDB.
        batch_size: The number of records per batch, N.
        backend: "lmdb" or "leveldb". By default, it is detected from ``source``.
        color: Decode encoded records as BGR (True), grayscale (False) or as stored (None).
        transform: The transform to apply to each image. The default is the identity.
        seed: The seed for random crops and flips.
        start: The number of batches to skip.
        shard: ``(index, count)``: yield every ``count``-th batch, starting at ``index``.
        read_label: If False, labels are not validated, and are all 0.
        defer_transform: Whether to yield `RawImages`, which a net transforms on its device.

    Returns:
        An infinite iterator of ``(images, labels)``, float32 (N, C, H, W) and (N,).

    Raises:
        DataError: If the database is missing or empty. The iterator raises for a corrupt record.
    """
    reader = RecordReader(source, backend)
    load_record = functools.partial(decode_record, color=color, read_label=read_label)

    def submit_batch(position: int) -> PendingBatch:
        records = reader.read_cyclic(position, batch_size)
        is_small = len(records[0][1]) < MIN_THREADED_IMAGE_SIZE
        if is_small and (decoded := decode_uniform_records(records, read_label=read_label)):
            with add_error_location(reader.format_location(records[0]), DataError):
                return assembler.submit_stack(position, *decoded)
        return assembler.submit_items(position, records, load_record, reader.format_location)

    batch_positions = iterate_batch_positions(batch_size, start, shard)
    assembler = BatchAssembler(transform or Transform(), seed)
    if defer_transform:
        assembler.defer_transform(lambda: load_record(reader.read_records(0, 1)[0])[0])
    return assembler.iterate_batches(submit_batch, batch_positions, batch_size)


@contextlib.contextmanager
def write_database(target: FilePath, backend: str = "lmdb") -> Iterator[PutFunction]:
    """Create a database of Datum records, as a context manager.

    The database is created atomically, when the block exits without an exception.

    Args:
        target: The database directory to create. It must not exist.
        backend: "lmdb" or "leveldb".

    Yields:
        A function ``put(key, content, label=None)``, where ``content`` is a (C, H, W) array or the
        bytes of an image file. Records are read back in bytewise key order.

    Raises:
        DataError: If ``target`` exists, its parent directory does not, or a write fails.
    """
    pending_records: list[Record] = []
    pending_bytes = 0

    def put_record(key: str | bytes, content: np.ndarray | bytes, label: int | None = None) -> None:
        nonlocal pending_bytes
        pending_records.append((os.fsencode(key), formats.encode_datum(content, label)))
        pending_bytes += len(pending_records[-1][1]) + 256  # Includes object overhead.
        if pending_bytes > WRITE_BUFFER_BYTES:
            write_records(pending_records)
            pending_records.clear()
            pending_bytes = 0

    with backends.create_database(target, backend) as write_records:
        yield put_record
        write_records(pending_records)
