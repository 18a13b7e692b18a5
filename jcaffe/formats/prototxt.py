"""Reads and writes nets and solvers in protobuf's text format."""

import os
import re
from typing import Any

from google.protobuf import text_format

from jcaffe.errors import FormatError, add_error_location, describe_value
from jcaffe.formats import file_types, upgrade
from jcaffe.formats.document import Document
from jcaffe.formats.files import FilePath, annotate_read_errors
from jcaffe.schema import LayerParameter, NetParameter, SolverParameter, to_proto


def _reject_text(path: Any) -> None:
    if (
        isinstance(path, str)
        and re.search(r'(?s): *".*"|: *[\d.]+\s|\{.*:.*\}', path)
        and not os.path.exists(path)
    ):
        raise FormatError("path is prototxt text, not the path of a file: use from_string")


def _check_text(text: Any) -> None:
    is_file_name = isinstance(text, str) and re.fullmatch(r"[^#{}\n]*\.(prototxt|pt|txt)", text)
    if is_file_name or isinstance(text, os.PathLike):
        raise FormatError(f"{text}: this is a path, not prototxt text: use from_prototxt")
    if not isinstance(text, str):
        raise FormatError(f"text must be a str of prototxt, not {describe_value(text)}")


def read_net(path: FilePath) -> NetParameter:
    """Read a net's prototxt of any format version.

    Args:
        path: The file to read.

    Returns:
        The net's definition, upgraded to the current format.

    Raises:
        FormatError: If the file is unreadable, has a syntax error or is of another type.
    """
    _reject_text(path)
    with annotate_read_errors(path, file_types.NET):
        return Document.from_file(path).parse_net()


def read_solver(path: FilePath) -> SolverParameter:
    """Read a solver's prototxt of any format version.

    Args:
        path: The file to read.

    Returns:
        The solver's settings and inline nets, upgraded to the current format.

    Raises:
        FormatError: If the file is unreadable, has a syntax error or is of another type.
    """
    _reject_text(path)
    with annotate_read_errors(path, file_types.SOLVER):
        return Document.from_file(path).parse_solver()


def parse_net(text: str, source: str = "<string>") -> NetParameter:
    """Parse a net's prototxt from a string, as `read_net` does from a file.

    Args:
        text: The prototxt.
        source: The name used in error messages.

    Returns:
        The net's definition, upgraded to the current format.
    """
    _check_text(text)
    with annotate_read_errors(
        text[: file_types.HEAD_BYTES].encode(errors="replace"), file_types.NET, source
    ):
        return Document(text, source).parse_net()


def parse_solver(text: str, source: str = "<string>") -> SolverParameter:
    """Parse a solver's prototxt from a string, as `read_solver` does from a file.

    Args:
        text: The prototxt.
        source: The name used in error messages.

    Returns:
        The solver's settings and inline nets, upgraded to the current format.
    """
    _check_text(text)
    with annotate_read_errors(
        text[: file_types.HEAD_BYTES].encode(errors="replace"), file_types.SOLVER, source
    ):
        return Document(text, source).parse_solver()


def parse_layer(text: str) -> LayerParameter:
    """Parse one layer.

    Args:
        text: The fields inside ``layer { }``, such as ``'type: "ReLU" relu_param { }'``.

    Returns:
        The layer's definition.
    """
    document = Document(text, "<string>")
    with add_error_location(document.source, FormatError):
        return upgrade.build_layer_definition(document.parse_layer(document.root))


def to_text(value: Any) -> str:
    """Format a message as prototxt.

    Args:
        value: A net, a solver, a layer or a block, as a dataclass.

    Returns:
        The text, omitting fields that have their default value.
    """
    return text_format.MessageToString(to_proto(value), as_utf8=True)
