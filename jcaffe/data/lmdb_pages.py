"""Parses and validates the pages of an LMDB's ``data.mdb``, in the formats of LMDB 0.9 and 1.0."""

import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jcaffe.errors import DataError

MAGIC = struct.pack("<I", 0xBEEFC0DE)
META_BYTES = 256
MAX_DEPTH = 32  # LMDB's own limit.
PAGE_SIZES = frozenset(2**exponent for exponent in range(8, 17))

BRANCH_PAGE, LEAF_PAGE, OVERFLOW_PAGE = 1, 2, 4
OVERFLOW_NODE, SUBDATABASE_NODE = 1, 2
NODE_HEADER_BYTES = 8  # The value's size in 32 bits, then the flags and the key's size in 16.
REVERSE_KEYS, DUPLICATE_KEYS, INTEGER_KEYS = 2, 4, 8


class Layout(NamedTuple):
    """The page layout of one format version. Sizes are in bytes."""

    version: int
    page_header: struct.Struct  # Page number, page type, then free space or overflow page count.
    offset_base: int  # The origin of the offsets in a page.
    key_alignment: int
    overflow_reference_size: int


_LAYOUTS = (
    Layout(1, struct.Struct("<Q2xHI"), 0, 1, 8),
    Layout(3, struct.Struct("<Q10xHI"), 24, 2, 24),
)
_META = struct.Struct("<4sI16xI44x4xHH24xQQQQ")


class Meta(NamedTuple):
    """A meta page. The tree that it describes is the main database."""

    layout: Layout
    page_size: int
    flags: int
    depth: int
    record_count: int
    root_page: int
    last_page: int
    transaction_id: int

    @property
    def has_reversed_keys(self) -> bool:
        """Whether keys compare from their last byte. Parsed keys are then reversed."""
        return bool(self.flags & (REVERSE_KEYS | INTEGER_KEYS))


class _Nodes(NamedTuple):
    """The nodes of one or more pages, in order. ``counts`` has an element for each page."""

    counts: np.ndarray
    keys: list[bytes]
    sizes: np.ndarray
    flags: np.ndarray
    value_starts: np.ndarray


def parse_meta(content: bytes, number: int) -> Meta:
    """Parse the meta page ``number`` from its first `META_BYTES`."""
    if len(content) < META_BYTES:
        raise DataError(f"data.mdb is truncated, before the end of page {number}")
    for layout in _LAYOUTS:
        magic, version, *fields = _META.unpack_from(content, layout.page_header.size)
        meta = Meta(layout, *fields)
        if (
            (magic, version) == (MAGIC, layout.version)
            and meta.page_size in PAGE_SIZES
            and bool(meta.record_count) <= meta.depth <= MAX_DEPTH
        ):
            return meta
    if content.startswith(MAGIC, 12) or MAGIC[::-1] in content[:32]:
        raise DataError(
            "data.mdb was written on a 32-bit or big-endian machine; convert it with mdb_dump "
            "there and mdb_load here"
        )
    raise make_page_error(number, "it is not a valid meta page")


@functools.lru_cache(maxsize=32)  # Each scan descends through the same few pages.
def parse_branch(page: bytes, number: int, meta: Meta) -> tuple[list[bytes], list[int]]:
    """Return a branch page's n separator keys and n + 1 child page numbers."""
    nodes = _parse_nodes(page, number, [number], BRANCH_PAGE, meta)
    _check_key_order(number, nodes.keys[1:])
    return nodes.keys[1:], (nodes.sizes | nodes.flags << 32).tolist()


def parse_leaves(
    pages: bytes, numbers: Sequence[int], bounds: Sequence[bytes], meta: Meta
) -> tuple[list[bytes], list[Any]]:
    """Return the keys of leaf pages, and each one's value or overflow (page number, size).

    Leaf ``i`` must have its keys from ``bounds[i]`` up to, but excluding, ``bounds[i + 1]``.
    An error names the first page of ``numbers``, whichever is corrupt.
    """
    number = numbers[0]
    counts, keys, sizes, flags, starts = _parse_nodes(pages, number, numbers, LEAF_PAGE, meta)
    _check_key_order(number, keys)
    ends = np.cumsum(counts)
    first_keys = map(keys.__getitem__, (ends - counts).tolist())
    last_keys = map(keys.__getitem__, (ends - 1).tolist())
    if any(map(operator.lt, first_keys, bounds)) or any(map(operator.ge, last_keys, bounds[1:])):
        raise make_page_error(number, "its keys are outside the range in its parent page")
    if (flags == SUBDATABASE_NODE).any():
        key = keys[int(np.argmax(flags == SUBDATABASE_NODE))]
        raise DataError(f"the key {key!r} names a sub-database, not a record")
    if flags.max() > OVERFLOW_NODE:
        raise make_page_error(number, f"a node has the invalid flags {flags.max()}")
    contents = [
        (int.from_bytes(pages[start : start + 8], "little"), size)
        if is_overflow
        else pages[start : start + size]
        for start, size, is_overflow in zip(
            starts.tolist(), sizes.tolist(), flags.tolist(), strict=True
        )
    ]
    return keys, contents


def _parse_nodes(
    pages: bytes, number: int, numbers: Sequence[int], expected_type: int, meta: Meta
) -> _Nodes:
    """Vectorised over the pages, because a loop over nodes would limit the reading speed."""
    layout, page_size = meta.layout, meta.page_size
    header_size, words = layout.page_header.size, np.frombuffer(pages, "<u2")
    headers = words.reshape(len(numbers), -1)[:, : header_size // 2].astype(np.int64)
    page_types, free_starts, free_ends = headers[:, -3], *(headers[:, -2:].T + layout.offset_base)
    stored_numbers = np.frombuffer(pages, "<u8")[:: page_size // 8].tolist()
    if stored_numbers != list(numbers) or (page_types != expected_type).any():
        raise make_header_error(number, stored_numbers[0], page_types[0], expected_type)
    counts = (free_starts - header_size) // 2
    if ((counts < 1) | (free_starts > free_ends) | (free_ends > page_size)).any():
        raise make_page_error(number, f"its free space is from {free_starts[0]} to {free_ends[0]}")

    page_starts = np.arange(0, len(pages), page_size)
    first_slots = (page_starts + header_size) // 2 - (np.cumsum(counts) - counts)
    slots = np.repeat(first_slots, counts) + np.arange(counts.sum())
    offsets = words[slots].astype(np.int64) + layout.offset_base
    if offsets.max() + NODE_HEADER_BYTES > page_size or (offsets & 1).any():
        raise make_page_error(number, "a node's offset is invalid")
    offsets += np.repeat(page_starts, counts)
    low, high, flags, key_sizes = words[offsets // 2 + np.arange(4)[:, None]].astype(np.int64)
    sizes, key_starts = low | high << 16, offsets + NODE_HEADER_BYTES
    key_ends = key_starts + key_sizes
    ends = value_starts = key_ends + key_sizes % layout.key_alignment
    if expected_type == LEAF_PAGE:
        ends = ends + np.where(flags == OVERFLOW_NODE, layout.overflow_reference_size, sizes)

    # LMDB packs nodes from the free space to the end of the page, so a gap is a lost record.
    boundaries = np.sort(np.concatenate([ends + (ends & 1), page_starts + free_ends]))
    if (boundaries != np.sort(np.concatenate([offsets, page_starts + page_size]))).any():
        raise make_page_error(number, "its nodes overlap or leave gaps")
    keys = [pages[i:j] for i, j in zip(key_starts.tolist(), key_ends.tolist(), strict=True)]
    keys = [key[::-1] for key in keys] if meta.has_reversed_keys else keys
    return _Nodes(counts, keys, sizes, flags, value_starts)


def _check_key_order(number: int, keys: list[bytes]) -> None:
    if not all(map(operator.lt, keys, keys[1:])):
        raise make_page_error(number, "its keys are out of order")


def make_header_error(
    number: int, stored_number: int, page_type: int, expected_type: int
) -> DataError:
    """Return the error for a header with an unexpected page number or page type."""
    if not (stored_number or page_type):
        return make_page_error(number, "its header is zeroed, as after an interrupted copy")
    return make_page_error(
        number,
        f"its header has the page number {stored_number:,} and the type {page_type}, "
        f"not {number:,} and {expected_type}",
    )


def make_page_error(number: int, problem: str) -> DataError:
    """Return the error for the corrupt page ``number``."""
    return DataError(f"data.mdb is corrupt at page {number:,}: {problem}")
