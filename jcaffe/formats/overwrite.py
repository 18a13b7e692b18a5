"""Rejects an output path that is one of the same run's input files."""

import os
import sys
from collections.abc import Iterable, Iterator

from jcaffe.errors import FormatError
from jcaffe.formats.files import FilePath

Paths = Iterable[FilePath | None]  # None is an optional argument that was not given.


def check_overwrite(outputs: Paths, inputs: Paths, advice: str = "Choose another output") -> None:
    """Check that no output path refers to an input file.

    Args:
        outputs: The paths that will be written. None entries are ignored.
        inputs: The files and directories that are read. Imported modules are always included.
        advice: The last sentence of the error message.

    Raises:
        FormatError: If an output has the same device and inode as an input.
    """
    for output, source in find_overwrites(outputs, inputs):
        raise FormatError(f"{output}: writing it would overwrite the input {source}. {advice}")


def find_overwrites(outputs: Paths, inputs: Paths) -> Iterator[tuple[FilePath, FilePath]]:
    """Yield each ``(output, input)`` pair that refers to one file, resolving links.

    An input directory, such as a database, includes the files in it. Imported modules, such as a
    Python layer's, are inputs too. ``inputs`` is iterated only if an output exists, so a generator
    of millions of paths usually costs nothing.
    """
    existing = [(file_id, path) for path in outputs if path and (file_id := _get_file_id(path))]
    if not existing:
        return
    outputs_by_id: dict[tuple[int, int], list[FilePath]] = {}
    for file_id, path in existing:
        outputs_by_id.setdefault(file_id, []).append(path)
    for source in _expand_inputs(inputs):
        if source_id := _get_file_id(source):
            yield from ((output, source) for output in outputs_by_id.pop(source_id, ()))


def _expand_inputs(inputs: Paths) -> Iterator[FilePath]:
    for path in filter(None, inputs):
        yield path
        if os.path.isdir(path) and os.access(path, os.R_OK):
            yield from (os.path.join(path, name) for name in os.listdir(path))
    for module in list(sys.modules.values()):
        # `getattr(module, "__file__")` would call a lazy module's `__getattr__`.
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield file


def _get_file_id(path: FilePath) -> tuple[int, int] | None:
    """Return the device and inode numbers, or None if there is no such file."""
    try:
        # `create_atomic_path` resolves its target likewise, which also accepts "absent/../file".
        status = os.stat(path if os.path.exists(path) else os.path.realpath(path))
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino
