"""Read data sets from a directory, or download the paper's 33 and verify their hashes."""

import hashlib
import json
import urllib.request
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.paper.protocol import Dataset

SOURCE_URL = (
    "https://raw.githubusercontent.com/Moffran/calibrated_explanations/"
    "1c135b96e55555c37fa527574db5dc4ed01fda4a/data/reg"
)
HASHES: dict[str, str] = json.loads(Path(__file__).with_name("hashes.json").read_text())


def hash_dataset(dataset: Dataset) -> str:
    """Return the SHA-256 of the values as row-major float64, with the target last."""
    values = np.column_stack([dataset.X, dataset.y]).astype("<f8")
    return hashlib.sha256(values.tobytes()).hexdigest()


def read_datasets(directory: Path, names: Sequence[str] = ()) -> list[Dataset]:
    """Read NAME.csv for `names`, or all files. Each has a header, numbers, and the target last."""
    available = sorted(path.stem for path in directory.glob("*.csv"))
    if not available:
        raise ValueError(f"{directory} contains no .csv file. Pass the directory of the data sets.")
    return [
        _read_dataset(directory / f"{name}.csv", target_index=-1)
        for name in _select_names(names, available)
    ]


def download_datasets(
    directory: Path,
    names: Sequence[str] = (),
    source: str = SOURCE_URL,
    hashes: dict[str, str] = HASHES,
) -> list[Dataset]:
    """Load `names`, or all data sets. Each is downloaded once and verified on every load."""

    def read_verified(name: str, path: Path) -> Dataset:
        dataset = _read_dataset(path, target_index=0)
        if hash_dataset(dataset) != hashes[name]:
            raise ValueError(
                f"{path} does not have the hash of {name}. Delete it and try again, or pass a "
                "directory of the data sets with --data."
            )
        return dataset

    def fetch_dataset(name: str) -> Dataset:
        path, url = directory / f"{name}.txt", f"{source}/{name}.txt"
        if not path.exists():
            partial_path = path.with_suffix(".part")
            try:
                with urllib.request.urlopen(url, timeout=60) as response:
                    partial_path.write_bytes(response.read())
            except OSError as error:
                raise ValueError(
                    f"Cannot download {url} ({error}). Pass a local directory with --data."
                ) from error
            read_verified(name, partial_path)
            partial_path.replace(path)
        return read_verified(name, path)

    directory.mkdir(parents=True, exist_ok=True)
    return [fetch_dataset(name) for name in _select_names(names, list(hashes))]


def _select_names(names: Sequence[str], available: list[str]) -> list[str]:
    if unknown := [name for name in names if name not in available]:
        raise ValueError(
            f"There is no data set {unknown[0]!r}. Choose from: {', '.join(available)}."
        )
    return [name for name in available if name in names or not names]


def _read_dataset(path: Path, target_index: int) -> Dataset:
    try:
        values = np.loadtxt(path, delimiter=",", skiprows=1, ndmin=2)
    except ValueError as error:
        raise ValueError(f"{path} is not a header and rows of numbers: {error}") from error
    if (
        min(values.shape) < 2
        or not np.isfinite(values).all()
        or not np.ptp(values[:, target_index])
    ):
        raise ValueError(f"{path} needs finite values, a feature, and a target that varies.")
    return Dataset(path.stem, np.delete(values, target_index, axis=1), values[:, target_index])
