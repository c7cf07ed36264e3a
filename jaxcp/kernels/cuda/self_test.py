"""Compares a CUDA implementation with its reference before any program uses it."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jaxcp.runtime.compilation.programs import COMPILER_OPTIONS
from jaxcp.runtime.dispatch import uses_cuda
from jaxcp.runtime.user_warnings import warn_at_caller

TOLERANCE = 1e-5  # for floats, which are summed in different orders; integers must be equal
MAX_ERROR_LENGTH = 500  # characters; an XLA error can quote the whole kernel


class KernelSelfTest(NamedTuple):
    description: str
    """The name of the kernel in a warning."""
    implementation: Callable
    reference: Callable
    make_inputs: Callable[..., tuple]
    """Makes small arguments for both functions, from the kernel's compile-time sizes."""

    def get_verified(self, *sizes: int) -> Callable | None:
        """Return `implementation` if CUDA is in use and it passes for `sizes`, else None."""
        return self.implementation if uses_cuda() and _passes_self_test(self, sizes) else None


@functools.cache
def _passes_self_test(test: KernelSelfTest, sizes: tuple[int, ...]) -> bool:
    error_message = _run_self_test(test, sizes)
    if error_message is not None:
        warn_at_caller(
            f"jaxcp's GPU kernel for {test.description} {error_message[:MAX_ERROR_LENGTH]}. "
            "A slower kernel runs instead. Check that the driver supports CUDA 13 and that "
            "jaxcp's cuda extra is installed, or use jaxcp.backend('jax').",
            RuntimeWarning,
        )
    return error_message is None


def _run_self_test(test: KernelSelfTest, sizes: tuple[int, ...]) -> str | None:
    try:
        is_correct = _run_on_new_thread(functools.partial(_matches_reference, test, sizes))
    except Exception as error:  # numba, XLA and the driver each raise different types
        return f"could not be launched ({type(error).__name__}: {error})"
    return None if is_correct else "returned incorrect results in its self-test"


def _run_on_new_thread(function: Callable[[], bool]) -> bool:
    """Run outside the caller's trace, mesh and settings. A pool would fail at interpreter exit."""
    outcome: Future[bool] = Future()

    def run() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="jaxcp-self-test").start()
    return outcome.result()


def _matches_reference(test: KernelSelfTest, sizes: tuple[int, ...]) -> bool:
    arrays, constants = eqx.partition(test.make_inputs(*sizes), eqx.is_array)

    def run_both(arrays: PyTree) -> list[list[jax.Array]]:
        arguments = eqx.combine(arrays, constants)
        return [jax.tree.leaves(run(*arguments)) for run in (test.implementation, test.reference)]

    on_gpu = jax.device_put(arrays, jax.local_devices()[0])
    actual, expected = jax.device_get(jax.jit(run_both, compiler_options=COMPILER_OPTIONS)(on_gpu))
    return all(_is_close(*pair) for pair in zip(actual, expected, strict=True))


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = TOLERANCE if expected.dtype.kind == "f" else 0
    return actual.shape == expected.shape and np.allclose(actual, expected, tolerance, tolerance)
