"""Parsing for the text files that list a data set."""

import contextlib
import re
from collections.abc import Iterator

from jcaffe import formats
from jcaffe.errors import DataError, FormatError
from jcaffe.formats.files import FilePath


@contextlib.contextmanager
def reraise_as_data_error() -> Iterator[None]:
    """Re-raise `FormatError` as `DataError`, for which a net can fall back on ``shapes=``."""
    try:
        yield
    except FormatError as error:
        raise DataError(str(error)) from error


def read_numbered_lines(path: FilePath) -> Iterator[tuple[int, str]]:
    """Yield ``(line_number, stripped_line)`` for each non-blank line."""
    with reraise_as_data_error():
        text = formats.read_text(path)
    for number, match in enumerate(re.finditer(".*\n?", text), 1):
        if line := match[0].strip():
            yield number, line


def parse_integer(token: str) -> int | None:
    """Parse ``3`` or ``3.0`` as an integer. Returns None unless it is exact in int32."""
    if len(token) < 10 and token.isdecimal():
        return int(token)
    match = _INTEGER_PATTERN.fullmatch(token)
    return value if match and abs(value := int(match[1])) < 2**31 else None


_INTEGER_PATTERN = re.compile(r"([+-]?[0-9]{1,20})(?:\.0*)?")
