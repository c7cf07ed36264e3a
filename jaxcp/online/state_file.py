"""Reads and writes the file of an `Online`, and detects a second writer."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jaxcp.online.schema import STATE_FILE, OnlineCheckpoint
from jaxcp.runtime.atomic_write import lock_file
from jaxcp.runtime.user_warnings import warn_at_caller
from jaxcp.storage.container import ModelFileError, write_container
from jaxcp.storage.model_file import is_online_state, parse_document, read_document


class FileHistory(NamedTuple):
    """The revisions that one `Online` has read or written. A revision is a time in nanoseconds."""

    creation_time: int
    revisions: Mapping[Path, int]

    def add_revision(self, path: str | os.PathLike, revision: int) -> Self:
        return self._replace(revisions={**self.revisions, Path(path).resolve(): revision})

    def write_checkpoint(
        self, path: str | os.PathLike, checkpoint: OnlineCheckpoint, overwrite: bool
    ) -> Self:
        """Check and replace the file under one lock, so that only one of two writers succeeds."""
        with lock_file(path):
            existing = _read_existing_checkpoint(path)
            if existing and not overwrite and existing.revision not in self.revisions.values():
                self._check_replaceable(path, existing, checkpoint)
            revision = max(time.time_ns(), existing.revision + 1 if existing else 0)
            document = STATE_FILE.write(checkpoint._replace(revision=revision))
            STATE_FILE.read(document, "state", {})  # Never write a file that would fail to load.
            write_container(path, document)
        return self.add_revision(path, revision)

    def _check_replaceable(
        self, path: str | os.PathLike, old: OnlineCheckpoint, new: OnlineCheckpoint
    ) -> None:
        if Path(path).resolve() in self.revisions or old.revision > self.creation_time:
            raise RuntimeError(
                f"Another writer has saved {path} since this Online was created, loaded or saved, "
                "and its labels would be lost. Call Online.load again and repeat this object's "
                "calls, or pass overwrite=True to discard the other writer's state."
            )
        is_same_model = old.calibration_fingerprint == new.calibration_fingerprint
        if is_same_model and not np.isin(old.recent.hashes[-1:], new.recent.hashes).all():
            warn_at_caller(
                f"{path} held a state of this model with {int(old.state.tracker.label_count):,} "
                "labels, which is now replaced. To continue a state, start from Online.load. To "
                "replace it without this warning, pass overwrite=True."
            )


def read_checkpoint(path: str | os.PathLike) -> OnlineCheckpoint:
    document = read_document(path)
    if not is_online_state(document):
        raise ModelFileError(f"{path} holds no online state. Pass a file that Online.save wrote.")
    return parse_document(STATE_FILE, document, path)


def _read_existing_checkpoint(path: str | os.PathLike) -> OnlineCheckpoint | None:
    """Return None for a missing or corrupt file. Raise for a model file, which the state needs."""
    try:
        document = read_document(path)
        if is_online_state(document):
            return parse_document(STATE_FILE, document, path)
    except (FileNotFoundError, ModelFileError):
        return None
    raise ValueError(f"{path} holds a model. Save the online state under another name.")
