"""Run functions in a subprocess with a timeout."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any


class WorkerError(Exception):
    """The function raised an exception, timed out, or terminated the subprocess."""


class Worker:
    """A subprocess that is reused between calls and restarted after a failure."""

    def __init__(self, timeout_seconds: float) -> None:
        self.timeout_seconds = timeout_seconds
        self._process: Any = None

    def call(self, function: Callable, *arguments: Any) -> Any:
        if self._process is None:
            self._start_process()
        try:
            self._pipe.send((function, arguments))
            self._pipe.recv()  # The timeout starts after the function's module is imported.
            is_ready = self._pipe.poll(self.timeout_seconds)
            result = (
                self._pipe.recv()
                if is_ready
                else WorkerError(f"timeout after {self.timeout_seconds:g} s")
            )
        except (EOFError, OSError):
            result = WorkerError("the process died")
        if isinstance(result, WorkerError):
            self.close()  # A GPU error invalidates the process's CUDA context.
            raise result
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._pipe.close()
            self._process = None

    def _start_process(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_serve_requests, args=[child_pipe])
        self._process.start()
        child_pipe.close()


def _serve_requests(pipe: Connection) -> None:
    while True:
        function, arguments = pipe.recv()
        pipe.send("started")
        try:
            pipe.send(function(*arguments))
        except Exception as error:
            summary = " ".join(str(error).split())[:400]
            pipe.send(WorkerError(f"{type(error).__name__}: {summary}"))
