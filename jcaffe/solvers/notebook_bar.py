"""A progress bar that updates one output of a notebook cell.

Unlike a widget, the output needs no extension, and is still displayed after the kernel has stopped.
"""

import html
import io
from typing import Any

from IPython.display import DisplayHandle
from tqdm import tqdm

_STYLE = "width:20em;vertical-align:middle"


class NotebookBar(tqdm):
    """A tqdm bar whose ``bar_format`` has ``|{bar}|``, which is drawn as a progress element."""

    def __init__(self, **options: Any) -> None:
        self._handle, self._is_displayed = DisplayHandle(), False
        super().__init__(file=io.StringIO(), **options)  # Discards tqdm's cursor movements.

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        """Create or update the output. tqdm calls this for each refresh."""
        text = str(self)
        percentage, _, status = map(html.escape, text.split("|", 2))
        element = f'<progress value="{self.n}" max="{self.total}" style="{_STYLE}"></progress>'
        bundle = {"text/plain": text, "text/html": f"{element} {percentage},{status}"}
        (self._handle.update if self._is_displayed else self._handle.display)(bundle, raw=True)
        self._is_displayed = True
