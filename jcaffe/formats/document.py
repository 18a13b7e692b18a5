"""Parses a prototxt with protobuf, one layer at a time."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from google.protobuf import empty_pb2, text_format

from jcaffe.errors import FormatError
from jcaffe.formats import upgrade
from jcaffe.formats.brace_scanner import Section, find_assignments, mask_matches, scan_sections
from jcaffe.formats.files import FilePath, decode_text, read_bytes
from jcaffe.formats.forks import NVCAFFE_FIELDS, is_ignorable_field
from jcaffe.formats.parse_errors import UNKNOWN_ENUM_VALUE, UNKNOWN_FIELD, describe_parse_error
from jcaffe.schema import NetParameter, SolverParameter, get_message_class
from jcaffe.schema.limits import MAX_PROTOTXT_BYTES

INLINE_NET_FIELDS = ("net_param", "train_net_param", "test_net_param")
LAYER_FIELDS = ("layer", "layers")


class Document:
    """A prototxt and its tree of sections. ``source`` is the name used in error messages.

    ``text`` is ``original`` with comments replaced by whitespace.
    """

    def __init__(self, text: str, source: str) -> None:
        self.source, self.original = source, text.removeprefix("\ufeff")
        self.text, self.root = scan_sections(self.original, source)
        self._ignored_fields: set[str] = set()

    @classmethod
    def from_file(cls, path: FilePath) -> "Document":
        """Read the prototxt at ``path``."""
        text = decode_text(read_bytes(path, MAX_PROTOTXT_BYTES))
        if not text.strip():
            raise ValueError("the file is empty")
        return cls(text, str(path))

    def parse_solver(self) -> SolverParameter:
        """Parse the document as a solver."""
        message = self.parse_message(
            "SolverParameter", self.root, self.root.get_children(*INLINE_NET_FIELDS)
        )
        nets: dict[str, Any] = {}
        for name in INLINE_NET_FIELDS:
            if parsed := tuple(self.parse_net(section) for section in self.root.get_children(name)):
                nets[name] = parsed if name == "test_net_param" else parsed[0]
        return dataclasses.replace(upgrade.solver_from_proto(message, self.source), **nets)

    def parse_net(self, section: Section | None = None) -> NetParameter:
        """Parse ``section``, by default the entire document, as a net."""
        section = section or self.root
        layers = section.get_children(*LAYER_FIELDS)
        message = self.parse_message("NetParameter", section, layers)
        raw_layers = [self.parse_layer(child) for child in layers]
        if not self._ignored_fields.isdisjoint(NVCAFFE_FIELDS):
            # Those fields are dropped, but they select NVCaffe's BatchNorm. An explicit
            # scale_bias keeps that evidence in the definition and in any text written from it.
            for layer in (raw.message for raw in raw_layers if raw.message.type == "BatchNorm"):
                layer.batch_norm_param.scale_bias = layer.batch_norm_param.scale_bias
        return upgrade.build_net_definition(message, raw_layers, self.source)

    def parse_layer(self, section: Section) -> upgrade.RawLayer:
        """Parse a layer. After an invalid field, only its name, type, blobs and rules are read."""
        body, v1_type = section.get_body(self.text), None
        blocks = [c for c in section.children if c.name not in ("include", "exclude", "layer")]
        header = section.get_body(self.text, blocks)
        cls = get_message_class(
            "V1LayerParameter" if section.name == "layers" else "LayerParameter"
        )
        if section.name == "layers" and not section.get_children("layer"):
            # Forks extend V1's enum of types, so the value is hidden from protobuf.
            type_matches = [
                match for match in find_assignments(header, "type") if not match[1].isdigit()
            ][:1]
            v1_type = type_matches[0][1].strip("\"'") if type_matches else None
            header, body = mask_matches(header, type_matches), mask_matches(body, type_matches)
        try:
            message, parse_error = _parse_text(body, cls, self._ignored_fields), None
        except text_format.ParseError as error:
            parse_error = "line {}, column {}: {}".format(*self._describe_error(error, section))
            message = self._parse_header(cls, section, body, header, error)
        return upgrade.RawLayer(message, section.line, parse_error, v1_type, section.start)

    def parse_message(self, name: str, section: Section, masked: Iterable[Section]) -> Any:
        """Parse ``section`` as the message ``name``, leaving the ``masked`` sections empty."""
        try:
            return _parse_text(
                section.get_body(self.text, masked), get_message_class(name), self._ignored_fields
            )
        except text_format.ParseError as error:
            raise self._make_error(error, section) from None

    def _parse_header(
        self, cls: Any, section: Section, body: str, header: str, first_error: Any
    ) -> Any:
        try:
            # A syntax error is raised at once; an unknown field's error is deferred.
            text_format.Merge(body, empty_pb2.Empty(), allow_unknown_field=True)
            return text_format.Parse(header, cls(), allow_unknown_field=True)
        except text_format.ParseError as error:
            # When it skips fields, protobuf's errors are vaguer and may lack a location.
            location = (error.GetLine(), error.GetColumn())
            first_location = (first_error.GetLine(), first_error.GetColumn())
            has_new_location = location not in ((None, None), first_location)
            raise self._make_error(error if has_new_location else first_error, section) from None

    def _make_error(self, error: text_format.ParseError, section: Section) -> FormatError:
        line, column, reason = self._describe_error(error, section)
        return FormatError(f"{self.source}:{line}:{column}: {reason}")

    def _describe_error(
        self, error: text_format.ParseError, section: Section
    ) -> tuple[int, int, str]:
        location = section.to_file_location(error.GetLine() or 1, error.GetColumn() or 1)
        return *location, describe_parse_error(error, section.get_body(self.text))


def _parse_text(text: str, cls: Any, ignored_fields: set[str]) -> Any:
    """Parse strictly, except for harmless fork fields, which are added to ``ignored_fields``."""
    while True:
        try:
            return text_format.Parse(text, cls())
        except text_format.ParseError as error:
            unknown = UNKNOWN_FIELD.search(str(error)) or UNKNOWN_ENUM_VALUE.search(str(error))
            if not (unknown and is_ignorable_field(unknown[1], name := unknown[2].lower())):
                raise
            if not (matches := find_assignments(text, name)):
                raise
            text = mask_matches(text, matches)
            ignored_fields.add(name)
