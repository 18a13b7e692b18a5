"""The base class for the configuration of a layer that writes files."""

import abc
from collections.abc import Iterable
from pathlib import Path


class Writer(abc.ABC):
    """The output of one layer in one net. A layer's ``setup`` returns it as ``cfg``.

    Attributes:
        path: The output file, or the first file of a numbered series.
        position: How many rows or files precede the next pass's. Snapshots store it.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.position = path, 0

    def list_files(self) -> Iterable[Path]:
        """The files that a pass could overwrite."""
        return [self.path]

    @abc.abstractmethod
    def estimate_position(self, pass_count: int) -> int:
        """`position` after ``pass_count`` passes, for a snapshot that does not store it."""

    def seek(self, position: int, *, is_estimate: bool = False) -> None:
        """Make the next pass write at ``position``, keeping the output before it."""
        self.position = position
