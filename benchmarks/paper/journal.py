"""Persist each fold's results as it finishes, so that an interrupted study can resume."""

import contextlib
import dataclasses
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

import pandas as pd

from benchmarks.paper.data import hash_dataset
from benchmarks.paper.protocol import Dataset, Protocol

KEYS = ["dataset", "repeat", "fold", "setup", "confidence"]
METRICS = ["rows", "error_rate", "mean_width", "interval_score", "squared_error", "correlation"]
COLUMNS = ", ".join(KEYS + METRICS)


@dataclasses.dataclass(frozen=True)
class Journal:
    """An SQLite file. Records of other protocols or other data are retained but not returned."""

    path: Path
    protocol: Protocol

    def add_records(self, dataset: Dataset, records: Iterable[dict]) -> None:
        """Write `records` in one transaction."""
        source = self._make_source_key(dataset)
        placeholders = ", ".join(f":{name}" for name in KEYS + METRICS)
        with self._open_transaction() as database:
            database.executemany(
                f"REPLACE INTO folds VALUES (:source, {placeholders})",
                [{"source": source, **record} for record in records],
            )

    def read_records(self, datasets: Iterable[Dataset]) -> pd.DataFrame:
        query = f"SELECT {COLUMNS} FROM folds WHERE source = ? ORDER BY {', '.join(KEYS)}"
        with self._open_transaction() as database:
            rows = [
                row
                for dataset in datasets
                for row in database.execute(query, [self._make_source_key(dataset)])
            ]
        records = pd.DataFrame(rows, columns=KEYS + METRICS)
        return records.astype(dict.fromkeys(METRICS[1:], float))

    def delete_records(self, datasets: Iterable[Dataset], setups: Iterable[str]) -> None:
        pairs = [
            (source, name) for name in setups for source in map(self._make_source_key, datasets)
        ]
        with self._open_transaction() as database:
            database.executemany("DELETE FROM folds WHERE source = ? AND setup = ?", pairs)

    def _make_source_key(self, dataset: Dataset) -> str:
        return f"{dataset.name} {hash_dataset(dataset)[:16]} {dataclasses.astuple(self.protocol)}"

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(sqlite3.connect(self.path, timeout=120)) as database, database:
            key = ", ".join(["source", *KEYS])
            database.execute(
                f"CREATE TABLE IF NOT EXISTS folds (source, {COLUMNS}, PRIMARY KEY ({key}))"
            )
            yield database
