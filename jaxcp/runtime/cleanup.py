"""Cleanup callbacks that also run when a signal ends the process without stack unwinding."""

import contextlib
from collections.abc import Callable, Iterator

_pending_callbacks: list[Callable[[], object]] = []


@contextlib.contextmanager
def register_cleanup(callback: Callable[[], object]) -> Iterator[None]:
    """Call `callback` after the block, or from `run_pending_cleanups` during it."""
    _pending_callbacks.append(callback)
    try:
        yield
    finally:
        try:
            callback()
        finally:
            _pending_callbacks.remove(callback)


def run_pending_cleanups() -> None:
    """Run the oldest first, so that an unresponsive cluster cannot delay a file's deletion."""
    for callback in list(_pending_callbacks):
        with contextlib.suppress(Exception):
            callback()
