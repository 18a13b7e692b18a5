"""Size-limited file reads and atomic file writes."""

import contextlib
import io
import mmap
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from jcaffe.errors import FormatError, add_error_location, describe_value
from jcaffe.formats import file_types
from jcaffe.schema.limits import MAX_TEXT_BYTES

FilePath = str | os.PathLike[str]
Source = FilePath | bytes  # A path, or a file's content.

_MMAP_THRESHOLD_BYTES = 2**24  # A larger file is memory-mapped, which avoids a copy.


def check_path(path: object, argument: str = "path") -> None:
    """Raise `FormatError` unless ``path`` is a `FilePath`. ``argument`` names it in the error."""
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"{argument} must be a str or a Path, not {describe_value(path)}")


def read_bytes(source: Source, limit: int) -> memoryview:
    """Return a file's content. Raise `FormatError` if it is unreadable or exceeds ``limit``."""
    if isinstance(source, bytes):
        return memoryview(source)
    try:
        with open(source, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > _MMAP_THRESHOLD_BYTES:
                content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            else:  # A pipe or a device reports size 0, so the read must be bounded.
                content = memoryview(file.read(size or limit + 1))
    except (OSError, ValueError) as error:
        raise FormatError(f"{source}: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > limit:
        raise FormatError(f"{source}: the file exceeds the limit of {limit:,} bytes")
    return content


def get_file_type(source: Source) -> str | None:
    """Return a file's type from `file_types`, or None if it is not a readable regular file."""
    if isinstance(source, bytes):
        return file_types.detect_file_type(source[: file_types.HEAD_BYTES])
    check_path(source)
    if not (os.path.isfile(source) and os.access(source, os.R_OK)):
        return None
    with open(source, "rb") as file:
        return file_types.detect_file_type(file.read(file_types.HEAD_BYTES))


@contextlib.contextmanager
def annotate_read_errors(source: Source, expected: str, name: str | None = None) -> Iterator[None]:
    """Add the file's name to errors, and its detected type if that is not ``expected``."""
    if not isinstance(source, bytes):
        check_path(source)
    name = name or ("<bytes>" if isinstance(source, bytes) else str(source))
    try:
        with add_error_location(name, FormatError):
            yield
    except (FormatError, DecodeError) as error:
        file_type = get_file_type(source)
        if file_type not in (None, expected, file_types.GENERIC_TYPES.get(expected)):
            raise FormatError(
                f"{name}: {file_types.format_file_type_error(str(file_type), expected)}"
            ) from None
        if isinstance(error, FormatError):
            raise
        size = len(source) if isinstance(source, bytes) else os.path.getsize(source)
        raise FormatError(
            f"{name}: the file is truncated or damaged: its {size:,} bytes do not parse as protobuf"
        ) from None


def decode_text(content: memoryview) -> str:
    """Decode UTF-8, removing any byte-order mark and normalising line endings to ``\\n``.

    Invalid bytes become surrogate escapes, as in Python's file names, so that a comment may contain
    them and a path still opens.
    """
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", "surrogateescape").read()


def read_text(path: FilePath) -> str:
    """Read a UTF-8 text file, such as a list of images.

    Args:
        path: The file to read.

    Returns:
        The text without any byte-order mark, and with each line ending as a newline.

    Raises:
        FormatError: If the file is unreadable, is not text or exceeds 1 GiB.
    """
    file_type = get_file_type(path)
    if file_type not in (
        None,
        file_types.TEXT,
        file_types.EMPTY,
        file_types.NET,
        file_types.SOLVER,
    ):
        raise FormatError(
            f"{path}: {file_types.format_file_type_error(str(file_type), 'UTF-8 text')}"
        )
    return decode_text(read_bytes(path, MAX_TEXT_BYTES))


@contextlib.contextmanager
def create_atomic_path(path: FilePath) -> Iterator[Path]:
    """Write a file atomically: on success, a temporary file is renamed to ``path``.

    Args:
        path: The destination. A symbolic link is followed, and an existing file's mode is kept.

    Yields:
        The path to write to: a hidden file in the same directory, which is deleted on failure.

    Raises:
        FormatError: If ``path`` is not a regular file, or its directory does not exist.
    """
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise FormatError(f"{path}: cannot replace a directory or a device with a file")
    if not target.parent.is_dir():
        raise FormatError(f"{path}: the directory {target.parent} does not exist")
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        yield temporary
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


@contextlib.contextmanager
def write_atomically(path: FilePath) -> Iterator[Path]:
    """Enter `create_atomic_path`, converting any failure to a `FormatError` that names ``path``."""
    with add_error_location(path, FormatError), create_atomic_path(path) as temporary:
        yield temporary
