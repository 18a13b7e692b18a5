"""Finds the matching braces of a prototxt, so that each layer can be parsed separately."""

import dataclasses
import re
from collections.abc import Iterable

from jcaffe.errors import FormatError
from jcaffe.schema.limits import MAX_NESTING

# An unclosed string runs to the end of its line.
STRING_PATTERN = r""""(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?"""
_TERMINATED_STRING = re.compile(r"""(["'])(?:(?!\1)[^\\]|\\.)*+\1""")
_COMMENT = re.compile(rf"({STRING_PATTERN})|(?:#|//).*")
_BRACE = re.compile(rf"{STRING_PATTERN}|(?:\b(\w++)[\s:\[]*+)?([{{<])|([}}>])")


@dataclasses.dataclass
class Section:
    """The span ``text[start:end]`` between a pair of braces, and the name of its field."""

    name: str
    start: int
    end: int
    line: int
    column: int
    name_start: int = 0
    children: list["Section"] = dataclasses.field(default_factory=list)

    def get_children(self, *names: str) -> list["Section"]:
        """Return the direct children whose field name is one of ``names``."""
        return [child for child in self.children if child.name in names]

    def get_body(self, text: str, masked: Iterable["Section"] = ()) -> str:
        """Return this section's text, with the ``masked`` sections replaced by whitespace."""
        blanks = (
            (part.start - self.start, part.end - self.start, mask_text(text[part.start : part.end]))
            for part in masked
        )
        return apply_edits(text[self.start : self.end], blanks)

    def to_file_location(self, line: int, column: int) -> tuple[int, int]:
        """Convert a line and column in this section's text to a line and column in the file."""
        return self.line + line - 1, column + (self.column - 1 if line == 1 else 0)


def mask_text(text: str) -> str:
    """Replace each character of ``text`` by a space, preserving line and column numbers."""
    return "\n".join(" " * len(line) for line in text.split("\n"))


def find_assignments(text: str, name: str) -> list[re.Match[str]]:
    """Find each ``name: value`` in ``text`` outside string literals. The value is group 1."""
    value = rf"(?:(?:{STRING_PATTERN})\s*?)+|\[(?:{STRING_PATTERN}|[^][\"'])*+\]|[\w.+-]+"
    matches = re.finditer(rf"{STRING_PATTERN}|\b{name}\s*:\s*({value})(?:[ \t]*[,;])?", text)
    return [match for match in matches if match[1]]


def apply_edits(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """Return ``text`` with each ``(start, end, replacement)`` in ``edits`` applied."""
    parts, position = [], 0
    for start, end, replacement in sorted(edits):
        parts += [text[position:start], replacement]
        position = end
    return "".join([*parts, text[position:]])


def mask_matches(text: str, matches: Iterable[re.Match[str]]) -> str:
    """Return ``text`` with ``matches`` replaced by whitespace."""
    return apply_edits(text, ((*match.span(), mask_text(match[0])) for match in matches))


def scan_sections(text: str, source: str) -> tuple[str, Section]:
    """Return ``text`` with comments replaced by whitespace, and its root section."""
    text = _COMMENT.sub(lambda match: match[1] or mask_text(match[0]), text)
    if surrogate := re.search("[\ud800-\udfff]", text):  # Non-UTF-8 bytes decode to surrogates.
        before = text[: surrogate.start()].split("\n")
        raise FormatError(
            f"{source}:{len(before)}:{len(before[-1]) + 1}: this character is not UTF-8. "
            "Save the file as UTF-8."
        )
    stack = [Section("", 0, len(text), 1, 1)]
    line, line_start, position = 1, 0, 0
    for match in _BRACE.finditer(text):
        name, opening, closing = match.groups()
        if not (opening or closing) and (
            _TERMINATED_STRING.fullmatch(match[0]) or match.end() == len(text)
        ):
            continue  # The string is terminated, or the file is truncated.
        line += text.count("\n", position, match.end())
        line_start = max(line_start, text.rfind("\n", position, match.end()) + 1)
        position = match.end()
        column = position - line_start
        if not (opening or closing):
            column -= len(match[0]) - 1
            raise FormatError(f"{source}:{line}:{column}: unterminated string literal")
        if opening:
            if len(stack) > MAX_NESTING:
                raise FormatError(
                    f"{source}:{line}:{column}: brace nesting exceeds the limit of {MAX_NESTING}"
                )
            siblings = stack[-1].children
            # In `layer: [{...}, {...}]` only the first brace follows the name.
            name = name or (siblings[-1].name if siblings else "")
            siblings.append(Section(name, position, len(text), line, column + 1, match.start()))
            stack.append(siblings[-1])
        elif len(stack) == 1:
            raise FormatError(f'{source}:{line}:{column}: unmatched "{closing}"')
        else:
            stack.pop().end = match.start()
    if len(stack) > 1:
        section = stack[-1]
        raise FormatError(
            f'{source}:{section.line}:{section.column - 1}: "{section.name} {{" is never closed: '
            "a brace is missing, or the file is truncated"
        )
    return text, stack[0]
