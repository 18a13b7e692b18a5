"""Identifies the source code that this process runs. ``import jcaffe`` imports this module."""

import functools
import hashlib
import os

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def _stat_files() -> dict[str, tuple[int, int]]:
    files = {}
    for directory, subdirectories, names in os.walk(_ROOT):
        subdirectories[:] = [name for name in subdirectories if name != "__pycache__"]
        for name in names:
            # An editor's lock file may be a dangling link.
            if name.endswith(".py") and os.path.isfile(path := os.path.join(directory, name)):
                status = os.stat(path)
                files[path] = status.st_size, status.st_ctime_ns
    return files


_FILES_AT_IMPORT = _stat_files()


def get_source_digest() -> str | None:
    """Return a digest of jcaffe's source files, or None if they may differ from the running code.

    After an edit, the process has a mixture of the old modules and newly imported or reloaded ones.
    """
    try:
        digest = _hash_files()
        return digest if _FILES_AT_IMPORT and _stat_files() == _FILES_AT_IMPORT else None
    except OSError:
        return None


@functools.cache
def _hash_files() -> str:
    digest = hashlib.sha256()
    for path in sorted(_FILES_AT_IMPORT):
        with open(path, "rb") as file:
            digest.update(f"{path.removeprefix(_ROOT)}\0".encode() + file.read() + b"\0")
    return digest.hexdigest()
