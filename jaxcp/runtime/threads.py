"""Thread limits, the kernels' thread pool, and deferral of SIGINT."""

import collections
import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import jax
import joblib
from threadpoolctl import LibController, ThreadpoolController

Task = TypeVar("Task")

# A user context is part of jit's cache key, so a trace is never reused with another `n_jobs`.
_n_jobs = jax.make_user_context(default_value=-1)

_blas_lock = threading.Lock()
_blas_limits: list[int] = []  # one for each active `limit_blas` block, on any thread
_original_blas_counts: list[int] = []  # each library's thread count before the first block


@contextlib.contextmanager
def limit_threads(n_jobs: int | None) -> Iterator[None]:
    """Limit the threads of the CPU kernels and of BLAS in a block; `n_jobs` as in scikit-learn."""
    if n_jobs == 0:
        raise ValueError("n_jobs=0 is invalid. Pass a positive thread count, or -1 for all cores.")
    n_jobs = n_jobs or 1
    no_limit = contextlib.nullcontext()
    with _n_jobs(n_jobs), no_limit if n_jobs == -1 else limit_blas(get_thread_count()):
        yield


def get_thread_count() -> int:
    """The number of threads that a CPU kernel may use, given `n_jobs` and the CPU affinity."""
    affinity_size = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    core_count, n_jobs = _count_cores(affinity_size), _n_jobs.value
    return min(n_jobs, core_count) if n_jobs > 0 else max(1, core_count + 1 + n_jobs)


@functools.cache
def _count_cores(_affinity_size: int | None) -> int:
    """Cached, since reading a container's CPU limits takes longer than predicting one row."""
    return joblib.cpu_count()


@contextlib.contextmanager
def limit_blas(max_thread_count: int) -> Iterator[None]:
    """Set BLAS's process-wide thread limit. Where blocks overlap, the lowest limit applies."""
    with _blas_lock:
        if not _blas_limits:
            _original_blas_counts[:] = [library.num_threads for library in _find_blas_libraries()]
        _blas_limits.append(max_thread_count)
        _apply_blas_limits()
    try:
        yield
    finally:
        with _blas_lock:
            _blas_limits.remove(max_thread_count)
            _apply_blas_limits()


def _apply_blas_limits() -> None:
    for library, original_count in zip(_find_blas_libraries(), _original_blas_counts, strict=True):
        library.set_num_threads(min([original_count, *_blas_limits]))


@functools.cache
def _find_blas_libraries() -> list[LibController]:
    """Cached, since the search takes milliseconds. NumPy and SciPy are loaded before any fit."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


def run_parallel(
    function: Callable[[Task], object], tasks: Sequence[Task], thread_count: int
) -> None:
    """Call `function` on every task, on this thread and up to `thread_count - 1` others."""
    queue = iter(tasks)

    def drain_queue() -> None:
        for task in queue:
            function(task)

    futures = []
    try:
        for _ in range(min(thread_count, len(tasks)) - 1):
            futures.append(_submit_job(_get_pool(os.getpid()), drain_queue))
        drain_queue()
    finally:
        list(queue)  # After an exception or SIGINT, the workers must find the queue empty.
        for future in futures:
            if future and not future.cancel():
                future.result()


def run_parallel_over_rows(
    function: Callable[[slice], object],
    row_count: int,
    task_rows: tuple[int, int],
    thread_count: int,
) -> None:
    """Call `function` in parallel on slices that cover `row_count` rows.

    `task_rows` is the minimum slice length that justifies a thread, and the maximum for the cache.
    """
    min_rows, max_rows = task_rows
    if row_count <= min_rows:
        function(slice(0, row_count))
        return
    task_count = -(-row_count // (max_rows * thread_count)) * thread_count
    step = max(min_rows, -(-row_count // task_count))
    slices = [slice(start, min(start + step, row_count)) for start in range(0, row_count, step)]
    run_parallel(function, slices, thread_count)


def run_pipelined(
    function: Callable[[Task], None], tasks: Iterable[Task], worker_count: int
) -> None:
    """Run each task on one of `worker_count` threads, while this thread generates later tasks.

    If `worker_count` is 0, this thread runs each task after it has generated the next one.
    """
    jobs = (functools.partial(function, task) for task in tasks)
    if not worker_count:
        return _run_with_lookahead(jobs, 1)
    with ThreadPoolExecutor(worker_count, thread_name_prefix="jaxcp") as pool:
        submitted = ((_submit_job(pool, job), job) for job in jobs)
        waits = (future.result if future else job for future, job in submitted)
        _run_with_lookahead(waits, worker_count)


def _run_with_lookahead(jobs: Iterable[Callable[[], None]], lookahead: int) -> None:
    """Call each job once `lookahead` later jobs have been generated."""
    pending: collections.deque[Callable[[], None]] = collections.deque()
    for job in jobs:
        pending.append(job)
        if len(pending) > lookahead:
            pending.popleft()()
    for job in pending:
        job()


def _submit_job(pool: ThreadPoolExecutor, job: Callable[[], None]) -> Future | None:
    """Return None if the pool is shut down, as every pool is once the main thread has ended."""
    try:
        return pool.submit(job)
    except RuntimeError as error:
        if "shutdown" not in str(error):
            raise
        return None


@functools.cache
def _get_pool(_pid: int) -> ThreadPoolExecutor:
    """One pool per process, since a forked child inherits none of its parent's threads.

    numba's threading layer is not used: it aborts the process if two callers enter it at once.
    """
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="jaxcp")


@contextlib.contextmanager
def defer_interrupt() -> Iterator[None]:
    """Delay SIGINT until the block ends. Inside a callback, XLA would report it as a failure."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
