"""A common scan and write interface for LMDB and LevelDB. Reading modifies no file."""

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jcaffe.data import leveldb_view
from jcaffe.data.lmdb_file import LeafCache, LmdbFile
from jcaffe.errors import DataError, add_error_location, import_optional_module
from jcaffe.formats.files import FilePath

Record = tuple[bytes, bytes]
ScanFunction = Callable[
    [bytes, bool], Iterator[Any]
]  # (start_key, with_values) to records or keys.
WriteFunction = Callable[[Sequence[Record]], None]

INITIAL_MAP_BYTES = 2**26  # A new LMDB's map size doubles whenever it is full.
READ_BUFFER_BYTES = 2**15

_DATABASE_FILE = re.compile(r"(data|lock)\.mdb|CURRENT|LOCK|MANIFEST-\d+|\d+\.(ldb|sst|log)")


class Lmdb:
    """An LMDB. It is opened for each scan, so the pages that were read do not stay mapped."""

    NAME, MARKER = "LMDB", "data.mdb"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._cache: LeafCache = {}
        with self._open_file() as file:
            file.check_complete()
        self.record_count: int | None = file.meta.record_count

    @contextlib.contextmanager
    def _open_file(self, zero_copy: bool = False) -> Iterator[LmdbFile]:
        with (
            add_error_location(self.path, DataError),
            open(self.path / self.MARKER, "rb", buffering=READ_BUFFER_BYTES) as file,
        ):
            yield LmdbFile(file, self._cache, zero_copy)

    @contextlib.contextmanager
    def open_scanner(self, zero_copy: bool = False) -> Iterator[ScanFunction]:
        """Yield a `ScanFunction`. With ``zero_copy``, large values are views of the mapped file."""
        with self._open_file(zero_copy) as file:
            yield file.scan_records

    @staticmethod
    @contextlib.contextmanager
    def open_writer(directory: Path, name: FilePath) -> Iterator[WriteFunction]:
        """Yield a `WriteFunction` to a database in ``directory``. Errors refer to ``name``."""
        lmdb = import_optional_module("lmdb", "lmdb")

        def write_records(records: Sequence[Record]) -> None:
            while True:
                try:
                    with env.begin(write=True) as transaction:
                        transaction.cursor().putmulti(records)
                    return
                except lmdb.MapFullError:
                    env.set_mapsize(2 * env.info()["map_size"])
                except lmdb.BadValsizeError as error:
                    key, max_key_size = (
                        max((key for key, _ in records), key=len),
                        env.max_key_size(),
                    )
                    raise DataError(
                        f"{name}: an LMDB key must have 1 to {max_key_size} bytes; the longest key "
                        f"in the transaction is {key!r}"
                    ) from error

        with (
            _translate_errors(name, lmdb.Error),
            lmdb.open(
                os.fspath(directory), map_size=INITIAL_MAP_BYTES, sync=False, mode=0o666
            ) as env,
        ):
            yield write_records


class LevelDb:
    """A LevelDB, which stores no record count."""

    NAME, MARKER = "LEVELDB", "CURRENT"

    def __init__(self, path: Path) -> None:
        self.path, self.library = path, import_optional_module("plyvel", "leveldb")
        self.record_count: int | None = None
        with add_error_location(path, DataError), _translate_errors(path, self.library.Error):
            self._view = leveldb_view.open_view(path)

    @contextlib.contextmanager
    def open_scanner(self, zero_copy: bool = False) -> Iterator[ScanFunction]:
        """Yield a `ScanFunction`. Values are copies; ``zero_copy`` is ignored."""
        with self._view.lock, _translate_errors(self.path, self.library.Error):
            self._view.release_mappings()
            yield self._view.scan_records

    @staticmethod
    @contextlib.contextmanager
    def open_writer(directory: Path, name: FilePath) -> Iterator[WriteFunction]:
        """Yield a `WriteFunction` to a database in ``directory``. Errors refer to ``name``."""
        plyvel = import_optional_module("plyvel", "leveldb")

        def write_records(records: Sequence[Record]) -> None:
            with database.write_batch() as batch:
                for key, value in records:
                    batch.put(key, value)

        with (
            _translate_errors(name, plyvel.Error),
            plyvel.DB(os.fspath(directory), create_if_missing=True) as database,
        ):
            yield write_records


BACKENDS: dict[str, type[Lmdb | LevelDb]] = {"LMDB": Lmdb, "LEVELDB": LevelDb}


def _get_backend_class(name: str) -> type[Lmdb | LevelDb]:
    if name.upper() not in BACKENDS:
        raise DataError(f'the backend must be lmdb or leveldb, not "{name}"')
    return BACKENDS[name.upper()]


def open_backend(source: FilePath, backend: str | None = None) -> Lmdb | LevelDb:
    """Open a database for reading. ``backend``, if not None, must match its format."""
    path = Path(source).absolute()
    if not path.is_dir():
        problem = "expected a directory, not a file" if path.exists() else "no such database"
        raise DataError(f"{source}: {problem}")
    detected = [
        backend_class
        for backend_class in BACKENDS.values()
        if (path / backend_class.MARKER).is_file()
    ]
    if not detected:
        raise DataError(
            f"{source}: the directory contains no LMDB (data.mdb) and no LevelDB (CURRENT)"
        )
    backend_class = detected[0] if backend is None else _get_backend_class(backend)
    if backend_class not in detected:
        raise DataError(
            f"{source}: backend is {backend_class.NAME}, but must be {detected[0].NAME}"
        )
    return backend_class(path)


def list_database_files(source: FilePath) -> list[Path]:
    """List the files in the directory ``source`` that belong to its database."""
    return [file for file in Path(source).glob("*") if _DATABASE_FILE.fullmatch(file.name)]


@contextlib.contextmanager
def create_database(target: FilePath, backend: str) -> Iterator[WriteFunction]:
    """Yield a `WriteFunction` to a temporary directory that is renamed to ``target`` on success."""
    backend_class, path = _get_backend_class(backend), Path(target)
    if os.path.lexists(path):
        raise DataError(f"{target} already exists; remove it, or choose another name")
    if not path.parent.is_dir():
        raise DataError(f"{target}: the directory {path.parent} does not exist")
    temporary = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
    try:
        temporary.mkdir()
        with backend_class.open_writer(temporary, target) as write:
            yield write
        for file in temporary.iterdir():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        temporary.rename(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


@contextlib.contextmanager
def _translate_errors(path: FilePath, error_type: type[Exception]) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        message = os.fsdecode(error.args[0]) if isinstance(error.args[0], bytes) else str(error)
        raise DataError(f"{path}: {message.removeprefix(f'{path}: ')}") from error
