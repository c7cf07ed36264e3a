"""Corrupt files are rejected or load as working models. A crash or a hang fails the run."""

import copy
import functools
import json
import pickle
import warnings

import numpy as np
import pytest
import safetensors.numpy

import jaxcp
from jaxcp.methods import METHODS
from jaxcp.storage import container, model_file
from jaxcp.storage.container import ModelFileError, read_container, write_container
from jaxcp.storage.model_file import read_document
from tests.support.storage_fixtures import NAMES, VERSION_1_DIRECTORY, collect_outputs

RULE_PATH = "predictor.rule"


def make_modified_document(name, key_path, change):
    """Return a fixture's document in the current format, with `key_path` modified."""
    document = copy.deepcopy(read_document(VERSION_1_DIRECTORY / f"{name}.jaxcp"))
    *parents, last_key = key_path.split(".")
    parent = functools.reduce(dict.get, parents, document)
    parent[last_key] = change(parent[last_key]) if callable(change) else change
    return document


@pytest.mark.parametrize("version", [1, 2])
def test_flipped_missing_or_appended_byte_is_detected(version, tmp_path):
    path = tmp_path / "model"
    jaxcp.load(VERSION_1_DIRECTORY / "knn.jaxcp").save(path)
    original = (VERSION_1_DIRECTORY / "knn.jaxcp" if version == 1 else path).read_bytes()
    header_size = 8 + int.from_bytes(original[:8], "little")
    generator = np.random.default_rng(0)
    for end in (header_size, len(original)):
        for offset in generator.integers(end, size=60):
            flipped = bytearray(original)
            flipped[offset] ^= generator.choice([1, 2, 4, 8, 16, 64, 128])  # 32 flips case
            for contents in (flipped, original[:offset], original + b"\0"):
                path.write_bytes(contents)
                with pytest.raises(ModelFileError):
                    jaxcp.load(path)


def test_non_model_files_are_rejected_without_unpickling(tmp_path):
    class UnpicklingProbe:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for contents in (
        b"",
        pickle.dumps(UnpicklingProbe()),
        safetensors.numpy.save({"a": np.ones(1)}),
    ):
        (tmp_path / "model").write_bytes(contents)
        with pytest.raises(ModelFileError, match="not a jaxcp model"):
            jaxcp.load(tmp_path / "model")
    assert not (tmp_path / "ran").exists()
    with pytest.raises(FileNotFoundError):
        jaxcp.load(tmp_path)


def test_newer_file_error_suggests_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        document = read_document(VERSION_1_DIRECTORY / "absolute.jaxcp")
        patch.setattr(container, "VERSION", container.VERSION + 1)
        write_container(tmp_path / "newer", document)
    write_container(
        tmp_path / "unknown", make_modified_document("absolute", f"{RULE_PATH}.kind", "os.system")
    )
    for name in ("newer", "unknown"):
        with pytest.raises(ModelFileError, match="Upgrade jaxcp"):
            jaxcp.load(tmp_path / name)


def test_environment_error_is_not_reported_as_file_error(monkeypatch):
    def raise_runtime_error(*_):
        raise RuntimeError("the compiler is broken")

    monkeypatch.setattr(type(model_file.ESTIMATOR), "read", raise_runtime_error)
    with pytest.raises(RuntimeError, match="the compiler is broken"):
        jaxcp.load(VERSION_1_DIRECTORY / "knn.jaxcp")


def make_setter(index, value):
    def change(array):
        array[index] = value
        return array

    return change


def corrupt_leaf_index(nodes):
    nodes[(nodes[:, 1] == 0).argmax(), 0] = 2**20
    return nodes


# The fixtures have five features, so a link holds three bits of column and one for NaN.
@pytest.mark.parametrize(
    ("name", "key_path", "change", "message"),
    [
        ("absolute", "model.nodes", make_setter((0, 1), 1), "leads to no node"),
        ("absolute", "model.nodes", make_setter((0, 1), 2**31 + 1), "leads to no node"),
        ("absolute", "model.nodes", make_setter((0, 1), 1 << 4 | 7), "feature that does not exist"),
        ("absolute", "model.nodes", make_setter((0, 1), 2 << 4 | 1), "share nodes"),
        ("absolute", "model.nodes", corrupt_leaf_index, "leaf has no value"),
        ("absolute", "model.nodes", lambda a: a.astype(np.uint16), "nodes has the wrong type"),
        ("absolute", "model.roots", make_setter(-1, 2**30), "roots"),
        ("absolute", "model.n_features", 6, "5 features, where 6"),
        ("absolute", "model.leaf_values", make_setter(0, np.nan), "leaf_values is not finite"),
        ("absolute", "columns.count", 4, "the columns do not match"),
        ("absolute", "predictor.calibrator.scores", make_setter((0, 0), 9.0), "not sorted"),
        ("absolute", "predictor.calibrator.unit", 0, "out of range"),
        ("absolute", "predictor.labels", ["a", "b", "c"], "do not match the categories"),
        ("absolute", "predictor.central_band", 1, "do not match the bands"),
        ("absolute", "reference_rows", lambda a: a[:, :2].copy(), "2 features, where 5"),
        ("knn", f"{RULE_PATH}.neighborhood.references", make_setter((0, 0), np.nan), "not finite"),
        ("knn", f"{RULE_PATH}.errors", lambda a: a[:-1], "references, where"),
        ("knn", f"{RULE_PATH}.k", np.asarray(99, np.int32), "k is out of range"),
        ("knn", f"{RULE_PATH}.largest_k", 0, "largest_k is out of range"),
        (
            "adaptive",
            f"{RULE_PATH}.correction_weights",
            lambda a: a[:-1],
            "do not match its signals",
        ),
        ("quantile", f"{RULE_PATH}.ranks", make_setter(0, 2**20), "row that does not exist"),
        ("quantile", f"{RULE_PATH}.starts", make_setter(1, -5), "non-decreasing from 0"),
        ("quantile", f"{RULE_PATH}.grid", [0.9], "do not match the bands"),
        ("jackknife+", "predictor.calibrator.errors", make_setter(0, np.nan), "not finite"),
        (
            "jackknife+",
            "predictor.calibrator.unseen_by",
            make_setter(0, False),
            "no out-of-bag tree",
        ),
        ("lac", "predictor.columns", make_setter(0, 9), "do not match the model's outputs"),
    ],
)
def test_invalid_value_with_valid_checksum_is_rejected(name, key_path, change, message, tmp_path):
    write_container(tmp_path / "model", make_modified_document(name, key_path, change))
    with pytest.raises(ModelFileError, match=message):
        jaxcp.load(tmp_path / "model")


def iterate_entries(node):
    """Yield the (container, key) pairs of a document recursively."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(min(len(node), 3)):
            yield node, key
            yield from iterate_entries(node[key])


def corrupt_document(document, generator):
    def choose(options):
        return options[generator.integers(len(options))]

    parent, key = choose(list(iterate_entries(document)))
    array, random_value = parent[key], generator.random()
    if random_value < 0.05:
        del parent[key]
    elif random_value < 0.2 or not isinstance(array, np.ndarray):
        parent[key] = choose([None, -1, 0, 1, 7, 2**31, 2**70, 0.5, "x", [], {}, True])
    elif random_value < 0.35 and array.ndim and array.size:
        axis = generator.integers(array.ndim)
        parent[key] = array.take(
            np.arange(choose([0, 1, array.shape[axis] + 1])), axis, mode="wrap"
        )
    elif random_value < 0.5:
        parent[key] = choose([array[None], np.zeros_like(array), array.astype(np.float16)])
    elif array.size:
        raw = array.reshape(-1).view(np.uint8)
        raw[generator.integers(raw.size, size=choose([1, 1, 8, raw.size]))] = choose(
            [0, 1, 127, 255]
        )


def write_corrupt_file(version, name, path, generator):
    if version == 2:
        document = copy.deepcopy(read_document(VERSION_1_DIRECTORY / f"{name}.jaxcp"))
        corrupt_document(document, generator)
        return write_container(path, document)
    _, arrays, model = read_container(VERSION_1_DIRECTORY / f"{name}.jaxcp")
    corrupt_document(model, generator)
    header = {"version": 1, "checksum": container._compute_checksum(model, arrays), "model": model}
    safetensors.numpy.save_file(arrays, path, {"jaxcp": json.dumps(header)})


def count_rejections(version, name, copy_count, path):
    """Count the rejections among `copy_count` corrupt copies with valid checksums."""
    generator, rejection_count = np.random.default_rng(NAMES.index(name)), 0
    for _ in range(copy_count):
        with warnings.catch_warnings(action="ignore"):
            write_corrupt_file(version, name, path, generator)
            try:
                model = jaxcp.load(path)
            except ModelFileError:
                rejection_count += 1
                continue
            try:
                collect_outputs(model)
            except ValueError as error:  # A valid model may name other columns or labels.
                assert "olumn" in str(error) or "categor" in str(error)
    return rejection_count


@pytest.mark.slow_except("absolute-2", "lac-1")
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_random_corruption_is_rejected_or_loads_working_model(version, name, tmp_path):
    assert 0 < count_rejections(version, name, 30, tmp_path / "model") < 30


def test_fixtures_cover_every_method():
    assert set(NAMES) >= {*METHODS, "lac", "aps"}
