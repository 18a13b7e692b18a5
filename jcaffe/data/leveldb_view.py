"""Reads a LevelDB without changing it, and without the library's silent recovery from data loss."""

import functools
import os
import shutil
import struct
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jcaffe.errors import DataError, import_optional_module

MAX_MAPPED_BYTES = 2**25

LOG_BLOCK_BYTES = 2**15
_FRAGMENT_HEADER = struct.Struct("<4xHB")  # A checksum, then the length and the type.
_FULL_FRAGMENT, _LAST_FRAGMENT = 1, 4


class LevelDbView:
    """A LevelDB, opened through a temporary directory of links to its files.

    Opening one locks and rewrites its directory, which would prevent a second reader, in this
    process or another, and a read-only disk.
    """

    def __init__(self, path: Path) -> None:
        directory, self._process_id = Path(tempfile.mkdtemp(prefix="jcaffe-leveldb-")), os.getpid()
        weakref.finalize(self, _remove_directory, directory, self._process_id)
        plyvel, files = import_optional_module("plyvel", "leveldb"), sorted(path.iterdir())
        self._open_database = functools.partial(
            plyvel.DB, os.fspath(directory), paranoid_checks=True, max_open_files=64
        )
        manifest_name = os.fsdecode((path / "CURRENT").read_bytes().strip())
        for file in files:
            if file.suffix in (".ldb", ".sst"):
                (directory / file.name).symlink_to(file)
            elif file.name.startswith(("CURRENT", "MANIFEST")):
                shutil.copyfile(file, directory / file.name)
            if file.name == manifest_name:
                _check_log_is_complete(file)
        try:
            # Replaying a log writes new tables, and none may reuse the name of a link. Opening
            # without the logs first removes the links that the manifest does not list.
            self._open_database().close()
            logs = [file for file in files if file.suffix == ".log" and file.stem.isdecimal()]
            for number, file in enumerate(logs, 10**12):
                _check_log_is_complete(file)
                (directory / f"{number}.log").symlink_to(file)
            self._database = self._open_database()
        except plyvel.CorruptionError as error:
            message = os.fsdecode(error.args[0]).replace(f"{directory}{os.sep}", "")
            raise DataError(message) from error
        self._bytes_read, self.lock = 0, threading.Lock()

    def scan_records(self, start_key: bytes, with_values: bool) -> Iterator[Any]:
        """From ``start_key``, yield ``(key, value)`` pairs if ``with_values``, otherwise keys."""
        # plyvel's default iterator reports no error if the corrupt block is the last one.
        with self._database.raw_iterator(verify_checksums=True, fill_cache=False) as cursor:
            cursor.seek(start_key)
            while cursor.valid():
                record = cursor.item()
                self._bytes_read += len(record[1])
                yield record if with_values else record[0]
                cursor.next()

    def release_mappings(self) -> None:
        """Reopen after `MAX_MAPPED_BYTES` are read, since tables stay mapped until closing."""
        # A forked process cannot reopen the directory, which its parent has locked.
        if self._bytes_read > MAX_MAPPED_BYTES and os.getpid() == self._process_id:
            self._database.close()
            self._database, self._bytes_read = self._open_database(), 0


def open_view(path: Path) -> LevelDbView:
    """Return a view of the database in ``path``, cached until one of its files changes."""
    files = ((file.name, file.stat()) for file in sorted(path.iterdir()))
    return _open_cached_view(path, tuple((name, s.st_size, s.st_mtime_ns) for name, s in files))


@functools.lru_cache(maxsize=4)
def _open_cached_view(path: Path, version: object) -> LevelDbView:
    return LevelDbView(path)


def _remove_directory(directory: Path, owner_process_id: int) -> None:
    if os.getpid() == owner_process_id:
        shutil.rmtree(directory, ignore_errors=True)


def _check_log_is_complete(path: Path) -> None:
    """LevelDB verifies a log's checksums, but drops a truncated or zeroed end without an error."""
    offset = complete_bytes = 0
    with path.open("rb") as file:
        file_size = os.fstat(file.fileno()).st_size
        while len(header := file.read(_FRAGMENT_HEADER.size)) == _FRAGMENT_HEADER.size:
            length, fragment_type = _FRAGMENT_HEADER.unpack(header)
            offset += _FRAGMENT_HEADER.size + length
            if not fragment_type or offset > file_size:
                break
            if -offset % LOG_BLOCK_BYTES < _FRAGMENT_HEADER.size:  # The block ends with padding.
                offset += -offset % LOG_BLOCK_BYTES
            if fragment_type in (_FULL_FRAGMENT, _LAST_FRAGMENT):
                complete_bytes = offset
            file.seek(offset)
    if complete_bytes < file_size:
        raise DataError(
            f"{path.name} is truncated or corrupt after {complete_bytes:,} of its {file_size:,} "
            "bytes, so records are missing"
        )
