"""JAX's disk cache of compiled programs, which the commands, pycaffe and dnn enable.

JAX does not write entries atomically and never replaces one, so a truncated entry has to be
deleted. Its own size limit reads every entry's timestamp on each write, under a lock, which is too
slow for thousands of small programs. Deleting an entry needs no lock: it only causes a cache miss.

jcaffe stores entries of its own in the same directory and format, under keys that need no tracing.
"""

import contextlib
import functools
import itertools
import os
import re
import stat
import sys
import time
import zlib
from pathlib import Path
from typing import Any

import jax

from jcaffe import _jax_internals

MAX_BYTES = 2**30
MAX_ENTRY_COUNT = 2**13  # Bounds the time that listing the directory adds to start-up.
EVICTION_TARGET = 0.75  # The fraction of each limit that eviction keeps.
WRITES_PER_EVICTION = 256
CLOCK_TOLERANCE_SECONDS = 2  # File times may be coarser than the clock.

_ENTRY_NAME = re.compile(r".+-[0-9a-f]{64}-cache")
_WRITE_EVENT = "/jcaffe/compile_cache/writes"
_ZSTD_SIGNATURE = b"\x28\xb5\x2f\xfd"


def enable() -> None:
    """Enable the disk cache, in the user's cache directory unless JAX has one configured.

    Corrupt entries are deleted from either directory. Only the default one has a size limit.
    """
    if not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        directory = Path(cache_home, "jcaffe", "compiled").absolute()
        with contextlib.suppress(OSError):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        if not os.access(directory, os.W_OK):
            return  # JAX would warn about every program.
        if os.name == "posix" and not _make_private(directory):
            return
        jax.config.update("jax_compilation_cache_dir", str(directory))
        # By default JAX skips programs that compile in under a second, as most small nets do.
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        _limit_size(directory)
    if configured_directory := jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        _delete_corrupt_entries(Path(configured_directory))


def is_enabled() -> bool:
    """Report whether JAX's disk cache is enabled, by `enable` or by JAX's own settings.

    Returns:
        True if compiled programs are stored.
    """
    settings: Any = jax.config
    return bool(settings.jax_compilation_cache_dir) and settings.jax_enable_compilation_cache


def is_private() -> bool:
    """Report whether the cache is enabled in a local directory that no other user can write.

    Returns:
        True if `read_entry` and `write_entry` may be called.
    """
    return is_enabled() and _is_private(_get_directory())


def read_entry(key: str) -> bytes | None:
    """Read an entry. One that is corrupt, or that another user can write, is deleted.

    Args:
        key: 64 hexadecimal digits.

    Returns:
        The content that `write_entry` stored, or None.
    """
    with contextlib.suppress(OSError, RuntimeError, zlib.error):
        if _is_private(_get_entry_path(key)):
            content = zlib.decompress(_open_cache().get(f"jcaffe-{key}") or b"")
            if content.startswith(key.encode()):
                return content[len(key) :]
    delete_entry(key)
    return None


def write_entry(key: str, content: bytes) -> None:
    """Store an entry, unless it exists or the directory cannot be written.

    Args:
        key: 64 hexadecimal digits.
        content: The bytes to store.
    """
    with contextlib.suppress(OSError, RuntimeError):
        _open_cache().put(f"jcaffe-{key}", zlib.compress(key.encode() + content, 1))
        _get_entry_path(key).chmod(0o600)
        jax.monitoring.record_event(_WRITE_EVENT)


def delete_entry(key: str) -> None:
    """Delete an entry, if it exists.

    Args:
        key: 64 hexadecimal digits.
    """
    with contextlib.suppress(OSError):
        _get_entry_path(key).unlink()


def _get_directory() -> Path:
    return Path(jax.config.jax_compilation_cache_dir)  # type: ignore[attr-defined]


def _get_entry_path(key: str) -> Path:
    return _get_directory() / f"jcaffe-{key}-cache"


def _open_cache() -> Any:
    return _jax_internals.open_cache_directory(str(_get_directory()))


def _is_private(path: Path) -> bool:
    """Whether ``path`` exists and only this user can write it. Windows has no such mode bits."""
    try:
        status = path.stat()
    except OSError:
        return False
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name == "posix" and status.st_uid == os.geteuid() and not is_shared


def _make_private(directory: Path) -> bool:
    """Revoke other users' write access, and delete the entries, which they may have written."""
    if _is_private(directory):
        return True
    with contextlib.suppress(OSError):
        if directory.stat().st_uid == os.geteuid():
            directory.chmod(0o700)
            for path in directory.glob("*-cache"):
                path.unlink(missing_ok=True)
            return _is_private(directory)
    return False


def _limit_size(directory: Path) -> None:
    """Evict entries now, and periodically while this process writes more."""
    write_counter = itertools.count(1)

    def count_write(event: str, **details: object) -> None:
        is_write = event in ("/jax/compilation_cache/cache_misses", _WRITE_EVENT)
        if is_write and next(write_counter) % WRITES_PER_EVICTION == 0:
            _evict_entries(directory)

    _evict_entries(directory)
    jax.monitoring.register_event_listener(count_write)


def _evict_entries(directory: Path) -> None:
    """Delete the least recently used entries."""
    entries = _list_entries(directory)
    entries.sort(key=lambda entry: max(entry[1].st_atime, entry[1].st_mtime), reverse=True)
    total_bytes = 0
    for count, (path, status) in enumerate(entries, 1):
        total_bytes += status.st_size
        if max(total_bytes / MAX_BYTES, count / MAX_ENTRY_COUNT) > EVICTION_TARGET:
            total_bytes -= status.st_size
            with contextlib.suppress(OSError):
                os.unlink(path)


@functools.cache
def _delete_corrupt_entries(directory: Path) -> None:
    """Verify the entries that have changed since the last verification by any process."""
    marker, start_time = directory / ".jcaffe-verified", time.time() - CLOCK_TOLERANCE_SECONDS
    with contextlib.suppress(OSError):  # A directory that is remote, read-only or on a full disk.
        verified_time = marker.stat().st_mtime if marker.exists() else 0
        for path, status in _list_entries(directory):
            # A power failure can empty a file that was complete when it was verified.
            is_unverified = status.st_ctime >= verified_time or not status.st_size
            if is_unverified and _ENTRY_NAME.fullmatch(os.path.basename(path)):
                with contextlib.suppress(OSError):
                    if _is_corrupt(Path(path).read_bytes()):
                        os.unlink(path)
        marker.touch()
        os.utime(marker, (start_time, start_time))


def _is_corrupt(entry: bytes) -> bool:
    # JAX compresses with the first of these that it could import, and otherwise with zlib.
    zstd = sys.modules.get("compression.zstd") or sys.modules.get("zstandard")
    codec = zstd if entry.startswith(_ZSTD_SIGNATURE) else zlib
    if codec is None:
        return False  # Another Python environment wrote it, and this one never reads it.
    try:
        codec.decompress(entry)
    except Exception:  # Each codec has its own error class.
        return True
    return False


def _list_entries(directory: Path) -> list[tuple[str, os.stat_result]]:
    entries = []
    with contextlib.suppress(OSError), os.scandir(directory) as files:
        for file in files:
            if file.name.endswith("-cache"):
                with contextlib.suppress(FileNotFoundError):  # Another process deleted it.
                    entries.append((file.path, file.stat()))
    return entries
