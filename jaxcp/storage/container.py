"""A safetensors file that holds a document, with a version and a checksum in its metadata."""

import hashlib
import json
import os
from typing import NamedTuple, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from jaxcp.runtime.atomic_write import open_atomic
from jaxcp.storage.specs import Document
from jaxcp.trees.readers.registry import PICKLE_PREFIXES

VERSION = 3
# The JSON is a tensor, since safetensors limits its header and text columns can have many levels.
DOCUMENT_TENSOR = "description"

Arrays: TypeAlias = dict[str, np.ndarray]


class ModelFileError(ValueError):
    """A file is not a jaxcp model, is corrupt, or comes from a newer release."""


class ContainerContents(NamedTuple):
    version: int
    arrays: Arrays
    model: Document
    """The document in the metadata. Only version 1 stores it there."""


def write_container(path: str | os.PathLike, document: Document) -> None:
    arrays: Arrays = {}

    def extract_arrays(node: Document, key_path: str) -> Document:
        if isinstance(node, np.ndarray):
            arrays[key_path] = node
            return {"array": key_path}
        if isinstance(node, dict):
            prefix = f"{key_path}." if key_path else ""
            return {key: extract_arrays(item, prefix + key) for key, item in node.items()}
        if isinstance(node, list) and any(isinstance(item, dict | list) for item in node):
            return [extract_arrays(item, f"{key_path}.{index}") for index, item in enumerate(node)]
        return node

    text = json.dumps(extract_arrays(document, ""), separators=(",", ":"))
    arrays[DOCUMENT_TENSOR] = np.frombuffer(text.encode(), np.uint8)
    header = {"version": VERSION, "checksum": _compute_checksum(None, arrays)}
    contents = safetensors.numpy.save(arrays, {"jaxcp": json.dumps(header)})
    with open_atomic(path) as file:
        file.write(contents)


def read_container(path: str | os.PathLike) -> ContainerContents:
    if not os.path.isfile(path):
        raise FileNotFoundError(f"There is no model file at {path}.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            header = json.loads((file.metadata() or {})["jaxcp"])
            is_supported = header["version"] in range(1, VERSION + 1)
            names = file.keys() if is_supported else []
            arrays = {name: file.get_tensor(name) for name in names}
    # NumPy has no attribute for some of safetensors' types.
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise _make_unreadable_file_error(path) from error
    if not is_supported:
        raise ModelFileError(
            f"{path} has format version {header['version']}, but this release of jaxcp reads up "
            f"to version {VERSION}. Upgrade jaxcp."
        )
    if header.get("checksum") != _compute_checksum(header.get("model"), arrays):
        raise make_corrupt_file_error(path, "its contents do not match its checksum")
    return ContainerContents(header["version"], arrays, header.get("model"))


def decode_document(arrays: Arrays) -> Document:
    """Return the document that `write_container` encoded in `arrays`."""

    def resolve_reference(node: dict) -> Document:
        is_reference = node.keys() == {"array"} and isinstance(node["array"], str)
        return arrays.get(node["array"], node) if is_reference else node

    text = arrays[DOCUMENT_TENSOR].tobytes() if DOCUMENT_TENSOR in arrays else b""
    return json.loads(text, object_hook=resolve_reference)


def make_corrupt_file_error(path: str | os.PathLike, reason: object) -> ModelFileError:
    return ModelFileError(f"{path} is damaged: {reason}. Copy it again, or save the model again.")


def _make_unreadable_file_error(path: str | os.PathLike) -> ModelFileError:
    with open(path, "rb") as file:
        prefix = file.read(10)
    # A safetensors file starts with its header's length, which can match any prefix, then JSON.
    if prefix.startswith(PICKLE_PREFIXES) and prefix[8:] != b'{"':
        return ModelFileError(
            f"{path} is not a jaxcp model file, but a joblib or pickle file or a compressed "
            "archive. Loading a pickle can execute code, so jaxcp does not. If you trust the file, "
            "open it in Python with joblib.load(path). To get a model file, call save(path) on a "
            "fitted ConformalRegressor or ConformalClassifier."
        )
    return ModelFileError(
        f"{path} is not a jaxcp model file, or it is truncated or damaged. "
        "Pass a file written by save() or `jaxcp fit`, or copy it again."
    )


def _compute_checksum(model: Document, arrays: Arrays) -> str:
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([model, layout]).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
