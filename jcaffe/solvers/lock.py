"""An exclusive lock on a snapshot prefix, which the operating system releases if a job crashes.

It is a POSIX record lock on a hidden file. Unlike `flock`, that is not inherited by forked data
workers, which can outlive a job. Such a lock belongs to the process, so the jobs within one process
are tracked here.
"""

import collections
import contextlib
import errno
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from jcaffe.errors import SolverError

if sys.platform != "win32":
    import fcntl

_mutex = threading.RLock()  # Reentrant, since a finalizer can release a lock at any time.
_descriptors: dict[Path, int] = {}
_reference_counts: collections.Counter[Path] = collections.Counter()
_active_jobs: dict[Path, tuple[object, int]] = {}


@contextlib.contextmanager
def lock_prefix(prefix: Path, job: object | None = None) -> Iterator[None]:
    """Raise `SolverError` if another job holds ``prefix``; reject other jobs inside the block.

    ``prefix`` is the start of the snapshots' paths.
    Without ``job``, only other processes are rejected. One job may nest calls within a thread.
    """
    path = Path(os.path.realpath(prefix.parent), f".{prefix.name}.lock")
    owner, process_id = (job, threading.get_ident()), os.getpid()
    with _mutex:
        is_conflict = job is not None and _active_jobs.get(path, owner) != owner
        if is_conflict or not (_reference_counts[path] or _acquire_file(path)):
            raise SolverError(
                "another running job uses this snapshot_prefix, and the two would overwrite each "
                "other's snapshots. Stop that job, or choose another snapshot_prefix"
            )
        _reference_counts[path] += 1
        if is_outermost := job is not None and path not in _active_jobs:
            _active_jobs[path] = owner
    try:
        yield
    finally:
        with _mutex:
            if is_outermost:
                del _active_jobs[path]
            _reference_counts[path] -= 1
            # A forked child that exits must not delete its parent's file.
            if not _reference_counts[path] and path in _descriptors and os.getpid() == process_id:
                with contextlib.suppress(OSError):
                    path.unlink()
                os.close(_descriptors.pop(path))


def _acquire_file(path: Path) -> bool:
    """Lock ``path`` for this process. Returns False if another process has locked it."""
    while sys.platform != "win32":
        with contextlib.ExitStack() as cleanup:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                # Some network file systems have no locks. Training must still work on them.
                if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                    raise
            # The previous holder may have deleted the file between `open` and `lockf`.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    _descriptors[path] = descriptor
                    cleanup.pop_all()
                    break
    return True
