"""Transfers arrays to a device, and raises an error in a forked process where JAX would hang."""

import os
from typing import TypeVar

import jax

Tree = TypeVar("Tree")

_owner_pid: int | None = None  # the process that has JAX's threads, recorded when it forks
_has_used_jax = False


def check_not_forked() -> None:
    """Call before computing. Raises if this process was forked after JAX was initialized."""
    global _has_used_jax
    _has_used_jax = True
    if _owner_pid is not None and _owner_pid != os.getpid():
        raise RuntimeError(
            "This process was forked after JAX had started. JAX's threads do not survive a fork, "
            "so computing here would hang. Before the fork, only import jaxcp and call "
            "jaxcp.load; fit and predict after it. Or start workers with the 'spawn' or "
            "'forkserver' method."
        )


def to_device(tree: Tree) -> Tree:
    """Put the arrays of a pytree on the default device, which initializes JAX."""
    check_not_forked()
    return jax.device_put(tree)


def record_owner_pid() -> None:
    """Record this process as the owner of JAX's threads, if they exist. Runs before each fork."""
    global _owner_pid
    if _owner_pid is None and _is_jax_initialized():
        _owner_pid = os.getpid()


def _is_jax_initialized() -> bool:
    """The only use of the private `xla_bridge`: every public query would initialize JAX."""
    try:
        from jax._src.xla_bridge import backends_are_initialized
    except ImportError:
        return _has_used_jax
    return backends_are_initialized()
