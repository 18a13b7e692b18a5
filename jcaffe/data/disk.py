"""Checks free disk space before a write."""

import errno
import shutil
from pathlib import Path


def check_disk_space(directory: Path, required_bytes: int) -> None:
    """Raise `OSError` unless the file system of ``directory`` has ``required_bytes`` free."""
    usage = shutil.disk_usage(directory)
    if usage.total and usage.free < required_bytes:  # A mounted bucket may report a total of 0.
        raise OSError(
            errno.ENOSPC, f"the disk has {usage.free:,} of the {required_bytes:,} bytes needed"
        )
