"""Rewrites protobuf's text parse errors to name the field and the correction."""

import difflib
import re
import textwrap
import unicodedata

from google.protobuf import text_format

from jcaffe.errors import format_suggestions
from jcaffe.formats.brace_scanner import STRING_PATTERN
from jcaffe.formats.forks import find_fork
from jcaffe.schema import get_message_class

UNKNOWN_FIELD = re.compile(r'Message type "caffe\.(\w+)" has no field named "(\w+)"')
UNKNOWN_ENUM_VALUE = re.compile(
    r'Enum type "caffe\.(\w+)\.?([\w.]*)" has no value named (["\']?\w+)'
)

_TOKEN = re.compile(rf"{STRING_PATTERN}|[\w.+-]+|\S")
_LAST_NAME = re.compile(r"\b([A-Za-z_]\w*+)\s*+(?::\s*+(?:\[[^\]]*+)?)?\Z")
_CONTEXT_LENGTH = 200  # Searched on each side of an error for the field's name.

_LEGACY_FORMAT = 'the legacy format, "layers {"'
_CURRENT_FORMAT = 'the current format, "layer {"'
# The current equivalent of each V1 field.
_V1_REPLACEMENTS = {
    "blobs_lr": "param { lr_mult: ... }",
    "weight_decay": "param { decay_mult: ... }",
    "blob_share_mode": "param { share_mode: ... }",
}
_FOREIGN_SYNTAX_MESSAGES = {
    r"<{7}|={7}|>{7}": "this is a merge conflict marker",
    r"/\*|%": 'a comment starts with "#"',
    r"\$|\{\{|\{%": "this looks like a template placeholder, which must be substituted first",
}


def describe_parse_error(error: text_format.ParseError, text: str) -> str:
    """Return a description of ``error``, which parsing ``text`` raised."""
    reason = re.sub(r"^\d+:\d+ : ('.*?': )?", "", str(error))
    lines = text.split("\n")[: error.GetLine() or 1]
    offset = sum(len(line) + 1 for line in lines[:-1]) + (error.GetColumn() or 1) - 1
    before, after = (
        text[max(offset - _CONTEXT_LENGTH, 0) : offset],
        text[offset : offset + _CONTEXT_LENGTH],
    )
    name = name_match[1] if (name_match := _LAST_NAME.search(before)) else "this field"
    token = match[0] if (match := _TOKEN.search(after)) else ""

    if unknown := UNKNOWN_FIELD.search(reason):
        if re.match(r"layers?[\s:]*\{", after) and unknown[1] != "SolverParameter":
            return "a layer starts inside another: a closing brace is missing above"
        return _describe_unknown_field(*unknown.groups())
    if unknown := UNKNOWN_ENUM_VALUE.search(reason):
        return _describe_unknown_enum_value(name, *unknown.groups())
    if duplicate := re.search(r'should not have multiple "(\w+)"', reason):
        return f"{duplicate[1]} is set twice, but is not a repeated field"
    if "codec can't" in reason:
        return f"{name}: a backslash starts an escape. In a path, write / or \\\\"
    for pattern, message in _FOREIGN_SYNTAX_MESSAGES.items():
        if re.match(pattern, after) or re.match(pattern, before[-1:] + after):
            return message
    if reason.startswith('Expected ":"') and token == "{":
        hint = f". A block belongs to {_CURRENT_FORMAT}" if name == "param" else ""
        return f"{name} takes a value here, not a block{hint}"
    if reason.startswith('Expected ":"'):
        return f'{name} must be followed by ":", not {_format_token(token)}'
    if reason.startswith('Expected "{"'):
        return f"{name} takes a block in braces, not {_format_token(token)}"
    if reason.startswith("Expected string"):
        hint = (
            f". An enum value belongs to {_LEGACY_FORMAT}"
            if name == "type" and token.isupper()
            else ""
        )
        return f"{name} takes a string in ASCII quotes, not {_format_token(token)}{hint}"
    if reason.startswith("Expected identifier"):
        return f"expected a field name, not {_format_token(token)}"
    reason = textwrap.shorten(reason[:400], 200).replace("caffe.", "")
    return f"{name}: {reason}" if name_match else reason


def _format_token(token: str) -> str:
    """Quote a token. An invisible or non-ASCII character is shown as its code point and name."""
    if len(token) == 1 and not "!" <= token <= "~":
        return f"U+{ord(token):04X} {unicodedata.name(token, '')}".strip()
    if not token:
        return "the end of the text"
    return token[:40] if token[0] in "\"'" else f'"{token[:40]}"'


def _describe_unknown_field(message_name: str, name: str) -> str:
    prefix = f'{message_name} has no field "{name}".'
    if message_name == "LayerParameter" and name in _V1_REPLACEMENTS:
        return f"{prefix} It belongs to {_LEGACY_FORMAT}. Here, write {_V1_REPLACEMENTS[name]}."
    hint = (
        ""
        if find_fork(name)
        else format_suggestions(name, _find_similar_fields(name, message_name))
    )
    reason = f"{prefix}{hint} {_describe_origin(name)}"
    if message_name.endswith("LayerParameter"):
        reason += f' To add it, declare a class with @jcaffe.config("{name}").'
    elif message_name not in ("NetParameter", "SolverParameter"):
        reason += " To add it, declare the block again with @jcaffe.config."
    return reason


def _describe_unknown_enum_value(name: str, message_name: str, enum: str, value: str) -> str:
    pool = get_message_class("NetParameter").DESCRIPTOR.file.pool
    known = ", ".join(
        pool.FindEnumTypeByName(f"caffe.{message_name}.{enum}".rstrip(".")).values_by_name
    )
    if value[0] in "\"'":
        return f"{name} must be one of {known}, with no quotes."
    return f'{name} must be one of {known}, not "{value}".' + f" {_describe_origin(value)}" * bool(
        find_fork(value)
    )


def _find_similar_fields(name: str, message_name: str) -> list[str]:
    """Return the fields of ``message_name`` that resemble ``name``, ignoring any "_param"."""
    known = get_message_class(message_name).DESCRIPTOR.fields_by_name
    stems = {field.removesuffix("_param"): field for field in known}
    return [stems[stem] for stem in difflib.get_close_matches(name.split("_par")[0], stems)]


def _describe_origin(name: str) -> str:
    fork = find_fork(name)
    return f"It comes from the fork {fork}." if fork else "It may come from a fork of Caffe."
