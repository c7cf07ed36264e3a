"""Stores compiled code in a private subdirectory of numba's cache directory.

Loading an entry executes it, so a file is read only if its checksum matches and no other user can
write it. Any other file is a cache miss, and a failure to write only costs a compilation.
"""

import contextlib
import hashlib
import os
import stat
from pathlib import Path

from jaxcp.runtime.atomic_write import open_atomic

CHECKSUM_SIZE = hashlib.sha256().digest_size


def get_entry_path(numba_directory: str, name: str) -> Path:
    """`numba_directory` itself may be shared, or group-writable because of the umask."""
    user_id = _get_user_id()
    return Path(numba_directory, "jaxcp" if user_id is None else f"jaxcp-{user_id}", name)


def read_entry(path: Path, stamp: str) -> bytes | None:
    """The contents that were written with this `stamp`, or None for a cache miss."""
    try:
        if not _is_trusted(path.parent.lstat()) or not _is_trusted(status := path.lstat()):
            return None
        with path.open("rb") as file:
            # A user who can write the parent directory could have swapped ours since the check.
            if not os.path.samestat(status, os.fstat(file.fileno())):
                return None
            checksum, contents = file.read(CHECKSUM_SIZE), file.read()
    except OSError:
        return None
    return contents if checksum == _compute_checksum(stamp, contents) else None


def write_entry(path: Path, stamp: str, contents: bytes) -> None:
    """Write atomically, since other processes may be reading the file."""
    with contextlib.suppress(OSError, ValueError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        if _is_trusted(path.parent.lstat()):
            path.unlink(missing_ok=True)  # `open_atomic` would follow a symlink.
            with open_atomic(path) as file:
                os.chmod(file.name, 0o600)
                file.write(_compute_checksum(stamp, contents) + contents)


def _is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can write the file or directory, which must be no symlink."""
    user_id = _get_user_id()
    if user_id is None:
        return True
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) or stat.S_ISLNK(status.st_mode)
    return status.st_uid in (user_id, 0) and not is_shared


def _get_user_id() -> int | None:
    """None on Windows, where `stat` reports neither owners nor permissions."""
    return os.geteuid() if hasattr(os, "geteuid") else None


def _compute_checksum(stamp: str, contents: bytes) -> bytes:
    """Includes `stamp`, so a stale entry fails the same test as a corrupt one."""
    return hashlib.sha256(f"{stamp}\0".encode() + contents).digest()
