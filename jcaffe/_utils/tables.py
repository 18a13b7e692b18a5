"""Formats tables as plain text or HTML."""

import html
from collections.abc import Collection, Sequence
from typing import NamedTuple

# The classes stop MathJax from typesetting a name that contains two dollar signs.
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'
# The background is translucent, so that the theme's text color is legible on it.
_HIGHLIGHT_STYLE = ' style="background:rgba(224,27,60,0.25);font-weight:bold"'
_CAPTION_STYLE = "caption-side:top;text-align:left;white-space:nowrap;padding:0.5em"


class Table(NamedTuple):
    """A table. ``numeric`` indexes right-aligned columns, and ``marked`` highlighted HTML rows."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: str = ""
    numeric: Collection[int] = ()
    marked: Collection[int] = ()
    title: str = ""

    def to_text(self) -> str:
        """Return the table as plain text with aligned columns."""
        rows = [[escape_nonprintable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        lines = [
            "  ".join(
                cell.rjust(widths[i]) if i in self.numeric else cell.ljust(widths[i])
                for i, cell in enumerate(row)
            ).rstrip()
            for row in rows
        ]
        title = [escape_nonprintable(self.title)] if self.title else []
        return "\n".join([*title, *lines, *map(escape_nonprintable, self.footer.splitlines())])

    def to_html(self) -> str:
        """Return the table as HTML, with every cell escaped."""

        def format_row(tag: str, row: Sequence[str], is_highlighted: bool = False) -> str:
            cells = "".join(
                f'<{tag} style="text-align:{"right" if i in self.numeric else "left"}">'
                f"{html.escape(escape_nonprintable(cell))}</{tag}>"
                for i, cell in enumerate(row)
            )
            return f"<tr {_NO_MATH}{_HIGHLIGHT_STYLE * is_highlighted}>{cells}</tr>"

        body = "".join(format_row("td", row, i in self.marked) for i, row in enumerate(self.rows))
        footer = "".join(
            f'<pre style="margin:0.5em 0;word-break:normal">{html.escape(text)}</pre>'
            for text in self.footer.splitlines()
        )
        title = html.escape(self.title)
        caption = f'<caption {_NO_MATH} style="{_CAPTION_STYLE}">{title}</caption>' if title else ""
        return (
            f"<table>{caption}"
            f"<thead>{format_row('th', self.header)}</thead><tbody>{body}</tbody></table>{footer}"
        )


def escape_nonprintable(text: str) -> str:
    """Return ``text`` with non-printable characters as Python escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
