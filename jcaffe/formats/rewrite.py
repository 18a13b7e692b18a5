"""Rewrites the legacy parts of a file in the current format, and preserves the other parts."""

import collections
import shutil
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from jcaffe.errors import FormatError, SourceLocation
from jcaffe.formats import file_types, upgrade
from jcaffe.formats.brace_scanner import Section, apply_edits, find_assignments
from jcaffe.formats.document import INLINE_NET_FIELDS, LAYER_FIELDS, Document
from jcaffe.formats.files import (
    FilePath,
    annotate_read_errors,
    get_file_type,
    read_bytes,
    write_atomically,
)
from jcaffe.formats.weights import WeightsMessage, read_weights
from jcaffe.schema import get_message_class
from jcaffe.schema.blobs import encode_blob, unpack_blob
from jcaffe.schema.descriptors import get_standalone_class
from jcaffe.schema.limits import MAX_BINARY_BYTES

Edits = Iterator[tuple[int, int, str]]


def upgrade_file(
    path: FilePath, output: FilePath, resolve_type: Callable[[str], str] = str
) -> bool:
    """Write a net, a solver or a weights file in the current format.

    Args:
        path: The file to upgrade.
        output: The destination, which is written atomically and may equal ``path``.
        resolve_type: Maps a V1 type that Caffe does not define, such as ``MYMAXOUT``, to its
            current name.

    Returns:
        True if the content was upgraded, and False if it was copied unchanged.

    Raises:
        FormatError: If the file is invalid, or if upgrading would lose a fork's fields.
    """
    file_type = get_file_type(path)
    if file_type in (file_types.WEIGHTS, file_types.HDF5, file_types.BINARY):
        read_weights(path)  # A damaged file is reported, and not copied.
        with annotate_read_errors(path, file_types.WEIGHTS):
            content = None if file_type == file_types.HDF5 else _upgrade_weights(path)
    else:
        with annotate_read_errors(
            path, file_types.SOLVER if file_type == file_types.SOLVER else file_types.NET
        ):
            document = Document.from_file(path)
            edits = list(
                _generate_solver_edits(document, resolve_type)
                if file_type == file_types.SOLVER
                else _generate_net_edits(document, resolve_type)
            )
            text = apply_edits(document.original, edits)
            content = text.encode(errors="surrogateescape") if edits else None
    with write_atomically(output) as temporary:
        if content is None:
            shutil.copyfile(path, temporary)
        else:
            temporary.write_bytes(content)
    return content is not None


def _generate_solver_edits(document: Document, resolve_type: Callable[[str], str]) -> Edits:
    solver_type = document.parse_solver().type
    for match in find_assignments(
        document.root.get_body(document.text, document.root.children), "solver_type"
    ):
        yield *match.span(), f'type: "{solver_type}"'
    for section in document.root.get_children(*INLINE_NET_FIELDS):
        yield from _generate_net_edits(document, resolve_type, section)


def _generate_net_edits(
    document: Document, resolve_type: Callable[[str], str], net: Section | None = None
) -> Edits:
    net = net or document.root
    layers = net.get_children(*LAYER_FIELDS)
    message = document.parse_message("NetParameter", net, layers)
    upgrade.extract_net_settings(message)  # Rejects a mix of formats.
    upgraded = {
        layer.start: layer for layer in upgrade.upgrade_layers([*map(document.parse_layer, layers)])
    }

    removals = [
        _make_removal_edit(document, s.name_start, s.end + 1)
        for s in net.get_children("input_shape")
    ]
    for match in find_assignments(net.get_body(document.text, net.children), "input(?:_dim)?"):
        removals.append(
            _make_removal_edit(document, net.start + match.start(), net.start + match.end())
        )
    yield from removals
    for layer in upgrade.upgrade_inputs(message, list(upgraded.values())):
        start = min(start for start, _, _ in removals)
        if layers and layers[0].name_start < start:
            start = layers[0].name_start
        yield start, start, f"layer {{{_format_layer_body(layer.message)}}}\n"

    for section in net.get_children("layers"):
        if section.start not in upgraded:  # V0's padding layers become a field of the next layer.
            yield _make_removal_edit(document, section.name_start, section.end + 1)
            continue
        layer = upgraded[section.start]
        if layer.parse_error:
            location = SourceLocation(
                document.source, layer.line, layer.message.name, layer.message.type
            )
            raise FormatError(f"{location}: {layer.parse_error}")
        layer.message.type = resolve_type(layer.message.type)
        opening = document.text[section.name_start : section.start].replace("layers", "layer")
        comments = _extract_comments(document, section.name_start, section.end)
        yield (
            section.name_start,
            section.end,
            _normalize_whitespace(opening) + _format_layer_body(layer.message, comments),
        )


def _make_removal_edit(document: Document, start: int, end: int) -> tuple[int, int, str]:
    comments = "".join(f"{comment.text}\n" for comment in _extract_comments(document, start, end))
    return start, end + document.original.startswith("\n", end), comments


class _Comment(NamedTuple):
    text: str
    anchor: str  # The code that it follows on its line, or else the next line of code.
    is_trailing: bool


def _normalize_whitespace(code: str) -> str:
    return " ".join(code.split())


def _extract_comments(document: Document, start: int, end: int) -> list[_Comment]:
    lines = (text[start:end].split("\n") for text in (document.original, document.text))
    comments, anchor = [], ""
    for original, code in reversed(list(zip(*lines, strict=True))):
        anchor = _normalize_whitespace(code) or anchor
        if text := original[len(code.rstrip()) :].strip():
            comments.append(_Comment(text, anchor, bool(code.strip())))
    return comments[::-1]


def _format_layer_body(message: Any, comments: Iterable[_Comment] = ()) -> str:
    """Format a layer. A comment stays with its line, or moves to the top if that line changed."""
    lines = text_format.MessageToString(message, as_utf8=True, indent=2).split("\n")
    line_indices = collections.defaultdict(list)
    for i, line in enumerate(lines):
        line_indices[_normalize_whitespace(line)].append(i)
    leading_comments = collections.defaultdict(list)
    for text, anchor, is_trailing in comments:
        if len(line_indices[anchor]) != 1 or not anchor:
            leading_comments[-1].append(f"  # {anchor}  {text}" if is_trailing else f"  {text}")
        elif is_trailing:
            lines[line_indices[anchor][0]] += f"  {text}"
        else:
            line = lines[line_indices[anchor][0]]
            leading_comments[line_indices[anchor][0]].append(
                line.removesuffix(line.lstrip()) + text
            )
    return "\n".join(
        [
            "",
            *leading_comments[-1],
            *(x for i, y in enumerate(lines) for x in (*leading_comments[i], y)),
        ]
    )


def _upgrade_weights(path: FilePath) -> bytes | None:
    """Return the upgraded file, or None if it is already in the current format.

    Protobuf preserves the fields that `WeightsMessage` omits, so a fork's settings are kept.
    """
    net = get_standalone_class(WeightsMessage).FromString(read_bytes(path, MAX_BINARY_BYTES))
    blobs = (blob for layer in (*net.layers, *net.layer) for blob in layer.blobs)
    raw_blobs = [blob for blob in blobs if blob.HasField("raw_data")]
    for blob in raw_blobs:
        blob.ParseFromString(encode_blob(unpack_blob(blob)))
    if net.layers:
        return _upgrade_v1_weights(net.SerializeToString())
    return net.SerializeToString() if raw_blobs else None


def _upgrade_v1_weights(content: bytes) -> bytes:
    try:
        legacy = get_message_class("NetParameter").FromString(content)
        size = legacy.ByteSize()
        legacy.DiscardUnknownFields()
        is_stock = legacy.ByteSize() == size
    except DecodeError:
        is_stock = False
    if not is_stock:  # The current format renumbers fields, and a fork's mapping is unknown.
        raise ValueError(
            "its layers contain a fork's types or settings, which upgrading would lose. "
            "jcaffe reads it unchanged; Net.load and Net.save copy its blobs to the current format"
        )
    upgraded = upgrade.extract_net_settings(legacy)
    layers = upgrade.upgrade_layers([upgrade.RawLayer(layer) for layer in legacy.layers])
    upgraded.layer.extend(
        layer.message for layer in (*upgrade.upgrade_inputs(legacy, layers), *layers)
    )
    return upgraded.SerializePartialToString()
