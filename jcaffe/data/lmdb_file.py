"""Reads the B+ tree in an LMDB's ``data.mdb``, and validates each page that it visits.

The LMDB library trusts the file: a corrupt page makes it abort the process or skip records. This
reader takes no lock, so any thread or forked process can use it.
"""

import bisect
import functools
import itertools
import mmap
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from jcaffe.data import lmdb_pages
from jcaffe.data.lmdb_pages import META_BYTES, OVERFLOW_PAGE, Meta
from jcaffe.errors import DataError

LEAF_GROUP_SIZE = 128  # Leaves that are parsed together.
KEY_UPPER_BOUND = b"\xff" * 2**16

Leaves = tuple[list[bytes], list[Any]]  # As `lmdb_pages.parse_leaves` returns them.
LeafCache = dict[object, tuple[bytes, bytes, Leaves]]  # File version to key range and leaves.


class LmdbFile:
    """The last committed transaction of an open ``data.mdb``.

    Args:
        cache: Keeps the last leaves that were parsed, for the next `LmdbFile` of this database.
        zero_copy: Values that are larger than a page are views of the mapped file.
    """

    def __init__(self, file: BinaryIO, cache: LeafCache, zero_copy: bool = False) -> None:
        self._file, self._cache, self._zero_copy = file, cache, zero_copy
        self.meta = _read_meta(file)
        if self.meta.flags & lmdb_pages.DUPLICATE_KEYS:
            raise DataError("the database has MDB_DUPSORT set, which is not supported")
        status = os.fstat(file.fileno())
        self._file_size, self._version = status.st_size, (status.st_ctime_ns, self.meta)
        self._header = self.meta.layout.page_header

    def scan_records(self, start_key: bytes, with_values: bool) -> Iterator[Any]:
        """From ``start_key``, yield ``(key, value)`` pairs if ``with_values``, otherwise keys."""
        step = -1 if self.meta.has_reversed_keys else 1
        start_key = start_key[::step]
        for keys, contents in self._iterate_leaves(start_key):
            for index in range(bisect.bisect_left(keys, start_key), len(keys)):
                key, content = keys[index][::step], contents[index]
                if not with_values:
                    yield key
                elif type(content) is bytes:
                    yield key, content
                else:
                    yield key, self._read_overflow(*content)

    def check_complete(self) -> None:
        """Raise `DataError` if a record lies past the end of the file.

        LMDB does not write pages that are freed in the transaction that allocated them, so a
        valid file may end before its last page.
        """
        if self._file_size < (self.meta.last_page + 1) * self.meta.page_size:
            for _, contents in self._iterate_leaves(b""):
                for number, size in (content for content in contents if type(content) is tuple):
                    self._get_offset(number, self._header.size + size)

    def _iterate_leaves(self, start_key: bytes) -> Iterator[Leaves]:
        lower_bound, upper_bound, leaves = self._cache.get(self._version, (b"", b"", ([], [])))
        if lower_bound <= start_key < upper_bound:
            yield leaves
            start_key = upper_bound
        if self.meta.depth and start_key != KEY_UPPER_BOUND:
            yield from self._traverse_subtrees(
                [self.meta.root_page], [b"", KEY_UPPER_BOUND], 1, start_key
            )

    def _traverse_subtrees(
        self, numbers: list[int], bounds: list[bytes], depth: int, start_key: bytes
    ) -> Iterator[Leaves]:
        """Yield the leaves under the sibling pages ``numbers``, whose key ranges are ``bounds``."""
        first = max(bisect.bisect_right(bounds, start_key) - 1, 0)
        if depth == self.meta.depth:
            for start in range(first - first % LEAF_GROUP_SIZE, len(numbers), LEAF_GROUP_SIZE):
                end = min(start + LEAF_GROUP_SIZE, len(numbers))
                try:
                    group = self._read_leaves(numbers[start:end], bounds[start : end + 1])
                except DataError:
                    # Retry per page, to yield the records before the corrupt page and report it.
                    for i in range(max(first, start), end):
                        yield self._read_leaves(numbers[i : i + 1], bounds[i : i + 2])
                else:
                    yield group
            return
        for i in range(first, len(numbers)):
            page = self._read_pages(numbers[i], 1)
            keys, children = lmdb_pages.parse_branch(page, numbers[i], self.meta)
            if keys and not (bounds[i] <= keys[0] and keys[-1] < bounds[i + 1]):
                problem = "its keys are outside the range in its parent page"
                raise lmdb_pages.make_page_error(numbers[i], problem)
            child_bounds = [bounds[i], *keys, bounds[i + 1]]
            yield from self._traverse_subtrees(children, child_bounds, depth + 1, start_key)

    def _read_leaves(self, numbers: list[int], bounds: list[bytes]) -> Leaves:
        runs = itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0])
        consecutive = (list(run) for _, run in runs)
        pages = b"".join(self._read_pages(run[0][1], len(run)) for run in consecutive)
        leaves = lmdb_pages.parse_leaves(pages, numbers, bounds, self.meta)
        self._cache.clear()
        self._cache[self._version] = (bounds[0], bounds[-1], leaves)
        return leaves

    def _read_pages(self, first_number: int, count: int) -> bytes:
        self._file.seek(self._get_offset(first_number, count * self.meta.page_size))
        return self._read_exactly(count * self.meta.page_size)

    def _read_overflow(self, number: int, size: int) -> bytes | memoryview:
        header_size = self._header.size
        offset = self._get_offset(number, header_size + size)
        is_mapped = self._zero_copy and size > self.meta.page_size
        if is_mapped:
            header = self._header.unpack_from(self._mapping, offset)
        else:
            self._file.seek(offset)
            header = self._header.unpack(self._read_exactly(header_size))
        stored_number, page_type, page_count = header
        if stored_number != number or page_type != OVERFLOW_PAGE:
            raise lmdb_pages.make_header_error(number, stored_number, page_type, OVERFLOW_PAGE)
        if page_count * self.meta.page_size < header_size + size:
            problem = f"its {page_count:,} overflow pages cannot hold a value of {size:,} bytes"
            raise lmdb_pages.make_page_error(number, problem)
        if is_mapped:
            return self._mapping[offset + header_size : offset + header_size + size]
        return self._read_exactly(size)

    @functools.cached_property
    def _mapping(self) -> memoryview:
        return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))

    def _get_offset(self, number: int, size: int) -> int:
        """Return the offset of page ``number``. Raises unless ``size`` bytes follow it."""
        offset = number * self.meta.page_size
        if offset + size <= self._file_size:
            return offset
        expected_size = (self.meta.last_page + 1) * self.meta.page_size
        if offset + size > expected_size:
            raise DataError(
                f"data.mdb is corrupt: it refers to {size:,} bytes at page {number:,}, but its "
                f"last page is {self.meta.last_page:,}"
            )
        raise DataError(f"data.mdb is truncated, at {self._file_size:,} of {expected_size:,} bytes")

    def _read_exactly(self, size: int) -> bytes:
        content = self._file.read(size)
        if len(content) < size:
            raise DataError("data.mdb was truncated while it was being read")
        return content


def _read_meta(file: BinaryIO) -> Meta:
    """Read the newer of the two meta pages."""
    first = lmdb_pages.parse_meta(file.read(META_BYTES), 0)
    file.seek(first.page_size)
    second = lmdb_pages.parse_meta(file.read(META_BYTES), 1)
    # Commits alternate between the two, so any other pair could select an outdated tree.
    if abs(first.transaction_id - second.transaction_id) > 1:
        raise DataError(
            f"data.mdb is corrupt: its meta pages have the transaction ids {first.transaction_id} "
            f"and {second.transaction_id}, which are not consecutive"
        )
    return second if second.transaction_id > first.transaction_id else first
