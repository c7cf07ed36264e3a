"""Validates paths: inputs must be local, and an output must not overwrite an input."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from jaxcp.runtime.atomic_write import check_writable

PARQUET_SUFFIXES = (".parquet", ".pq")


def resolve_local_path(path: str | os.PathLike) -> Path:
    """Reject URLs, and return an absolute path, which no reader can interpret as one."""
    # pathlib writes https://host as https:/host, and a Windows drive has one letter.
    if re.match(r"[a-z][a-z0-9+.-]+:/", os.fspath(path), re.IGNORECASE):
        raise ValueError(f"{path} is a URL, but only local paths are supported. Download it.")
    return Path(path).absolute()


def resolve_output_path(path: str | os.PathLike, inputs: Iterable[str | os.PathLike]) -> Path:
    """Return `path` if writing it cannot change any of `inputs`, including their link targets."""
    target = check_writable(resolve_local_path(path))
    for source in map(resolve_local_path, inputs):
        for entry in filter(Path.exists, walk_paths(source)):
            if target.exists() and target.samefile(entry):
                raise ValueError(f"{path} is also an input. Choose another name for the output.")
            if entry.is_dir() and any(map(entry.samefile, target.parents)):
                raise ValueError(f"{path} is inside the input {source}. Choose another directory.")
    return target


def walk_paths(path: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield `path` and its non-hidden descendants. Links are followed unless they form a cycle."""
    if not path.is_dir():
        yield path
        return
    real_path = path.resolve()
    if any(directory.is_relative_to(real_path) for directory in ancestors):
        return
    yield path
    for entry in path.iterdir():
        # Parquet writers prefix their metadata files with _ or a dot.
        if "=" in entry.name or not entry.name.startswith(("_", ".")):
            yield from walk_paths(entry, ancestors | {real_path})
