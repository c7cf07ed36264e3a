"""Scores the shards of a table on the workers of a Dask cluster."""

import collections
import contextlib
import threading
import uuid
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from jaxcp.batch.scorer import TableScorer
from jaxcp.runtime.cleanup import register_cleanup
from jaxcp.runtime.user_warnings import warn_at_caller
from jaxcp.tables.table import Shard

try:
    import distributed
except ImportError as error:
    raise ImportError("--scheduler requires Dask. Install jaxcp with its dask extra.") from error

MAX_SHARDS_PER_WORKER = 2  # One running and one queued; more would only use memory.

# A shard uses all of its worker's threads, and `warnings.catch_warnings` is not thread-safe.
_shard_lock = threading.Lock()


class ScorerPlugin(distributed.WorkerPlugin):
    """Holds the scorer. Dask sends it once to each worker, including new and restarted ones."""

    def __init__(self, scorer: TableScorer) -> None:
        self.scorer = scorer

    def setup(self, worker: Any) -> None:
        self.scorer.model.n_jobs = worker.state.nthreads


def score_on_cluster(
    scheduler: Any, scorer: TableScorer, shards: Sequence[Shard]
) -> Iterator[pa.RecordBatch]:
    """Yield the output batches in row order. `scheduler` is an address or a `Client`."""
    name, pending = f"jaxcp-{uuid.uuid4().hex}", collections.deque[Any]()
    with contextlib.ExitStack() as cleanup:
        client = cleanup.enter_context(_connect_client(scheduler))
        if not client.nthreads():
            warn_at_caller("The cluster has no workers yet. Waiting for one.")
        cleanup.enter_context(register_cleanup(lambda: _unregister_plugin(client, name)))
        client.register_plugin(ScorerPlugin(scorer), name=name)
        cleanup.callback(lambda: client.cancel(list(pending)))
        for shard in shards:
            pending.append(client.submit(_score_shard, name, shard, pure=False))
            while len(pending) > MAX_SHARDS_PER_WORKER * max(1, len(client.nthreads())):
                yield from _collect_result(pending.popleft())
        while pending:
            yield from _collect_result(pending.popleft())


def _connect_client(scheduler: Any) -> contextlib.AbstractContextManager:
    if isinstance(scheduler, distributed.Client):
        return contextlib.nullcontext(scheduler)
    if not isinstance(scheduler, str) or not scheduler.strip():
        raise ValueError(f"scheduler is {scheduler!r}. Pass an address such as tcp://HOST:8786.")
    try:
        return contextlib.closing(distributed.Client(scheduler, set_as_default=False))
    except (OSError, ValueError) as error:
        message = f"Cannot connect to a Dask scheduler at {scheduler} ({error})."
        hint = "Check the address that `dask scheduler` printed."
        raise ConnectionError(f"{message} {hint}") from None


def _unregister_plugin(client: distributed.Client, name: str) -> None:
    """Unregister the plugin, or the scheduler keeps the model after the client disconnects."""
    with contextlib.suppress(ValueError):  # The plugin was never registered.
        client.unregister_worker_plugin(name)


def _collect_result(future: Any) -> list[pa.RecordBatch]:
    try:
        batches, messages = future.result()
    except distributed.KilledWorker as error:
        hint = "Give them more memory, or write the input with smaller row groups."
        raise OSError(f"Several workers died on the same rows. {hint}") from error
    for message in messages:
        warn_at_caller(message)
    return batches


def _score_shard(name: str, shard: Shard) -> tuple[list[pa.RecordBatch], list[str]]:
    if not shard.path.exists():
        raise FileNotFoundError(f"A worker cannot access {shard.path}. Use a shared file system.")
    plugin: Any = distributed.get_worker().plugins[name]
    with _shard_lock, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        batches = list(plugin.scorer.score_shard(shard))
    return batches, list(dict.fromkeys(str(warning.message) for warning in caught))
