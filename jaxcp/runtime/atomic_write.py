"""Atomic file replacement, and a file lock between threads and processes."""

import contextlib
import hashlib
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jaxcp.runtime.cleanup import register_cleanup

LOCK_RETRY_SECONDS = 0.01


def check_writable(path: str | os.PathLike) -> Path:
    """Return `path` with symbolic links resolved. Raise if no file can be written there."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a directory or a device. Pass the name of a file to write.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The directory of {path} does not exist. Create it first.")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"The directory of {path} is not writable. Choose another.")
    return target


@contextlib.contextmanager
def open_atomic(path: str | os.PathLike) -> Iterator[BinaryIO]:
    """Open a temporary file, and rename it to `path` only if the block succeeds."""
    target = check_writable(path)
    temporary_path = target.with_name(f".jaxcp-{secrets.token_hex(8)}.partial")
    with register_cleanup(lambda: temporary_path.unlink(missing_ok=True)):
        with temporary_path.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)


@contextlib.contextmanager
def lock_file(path: str | os.PathLike) -> Iterator[None]:
    """Exclude other threads and processes that lock `path`. Process exit releases it."""
    target = check_writable(path)
    # The target itself cannot hold the lock, since it may be absent and is replaced.
    digest = hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]
    lock_path = target.with_name(f".jaxcp-{digest}.lock")
    while True:
        with _try_lock(lock_path) as is_acquired:
            if is_acquired:
                yield
                return
        time.sleep(LOCK_RETRY_SECONDS)


@contextlib.contextmanager
def _try_lock(lock_path: Path) -> Iterator[bool]:
    """Yield whether the lock was acquired. The lock file is deleted on release."""
    with contextlib.ExitStack() as stack:
        is_acquired = False
        if sys.platform == "win32":
            with contextlib.suppress(FileExistsError):
                flags = os.O_CREAT | os.O_EXCL | os.O_TEMPORARY
                stack.callback(os.close, os.open(lock_path, flags))
                is_acquired = True
        else:
            import fcntl

            file = stack.enter_context(lock_path.open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX)
            # The previous holder deleted the file that it locked, which may be this one.
            with contextlib.suppress(FileNotFoundError):
                is_acquired = os.path.samestat(os.fstat(file.fileno()), lock_path.stat())
            if is_acquired:
                stack.callback(lock_path.unlink)
        yield is_acquired
