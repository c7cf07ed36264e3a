"""Schema building blocks. Each spec writes one type of value, and validates it on reading."""

import abc
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxcp.trees.table import require

Document: TypeAlias = Any
"""Nested dicts and lists of JSON values and NumPy arrays."""
Axes: TypeAlias = dict[str, int]
"""The length of each named axis read so far. A name has one length in the whole file."""

MAX_STORED_VALUE = 1e30  # sums of these stay finite in float32, and so never become NaN


class UnknownKindError(ValueError):
    """The file names a kind of record that this release does not support."""


def make_unstorable_error(value: object) -> TypeError:
    return TypeError(
        f"The model holds a {type(value).__name__}, which a jaxcp model file cannot store. "
        "Save it with joblib.dump(model, path) instead."
    )


class Spec(abc.ABC):
    @abc.abstractmethod
    def write(self, value: Any) -> Document: ...

    @abc.abstractmethod
    def read(self, document: Document, path: str, axes: Axes) -> Any:
        """Return the value, or raise a ValueError that names its `path` in the document."""


@dataclasses.dataclass(frozen=True)
class ScalarSpec(Spec):
    """A boolean, a string, or a number from `minimum` to `maximum`."""

    value_type: type
    minimum: float = -math.inf
    maximum: float = math.inf
    axis: str | None = None
    """The axis whose length this number is."""

    def write(self, value: Any) -> Document:
        return self.value_type(value)

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        require(type(document) is self.value_type, f"{path} has the wrong type")
        if self.value_type in (int, float):
            require(self.minimum <= document <= self.maximum, f"{path} is out of range")
        if self.axis:
            _bind_axis(axes, self.axis, document, path)
        return document


class LabelSpec(Spec):
    """A column name or category: null, a boolean, a number, a string, or a tuple of these."""

    def write(self, value: Any) -> Document:
        if isinstance(value, tuple | list):
            return [self.write(item) for item in value]
        value = value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value
        if not isinstance(value, str | int | float | None):
            raise make_unstorable_error(value)
        return value

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        if isinstance(document, list):
            return tuple(self.read(item, path, axes) for item in document)
        require(isinstance(document, str | int | float | None), f"{path} is not a label")
        return document


@dataclasses.dataclass(frozen=True)
class ArraySpec(Spec):
    """An array whose `shape` lists an axis name or a length for each of its axes."""

    dtype: type
    """An abstract type, such as `np.unsignedinteger`, preserves the array's dtype."""
    shape: str
    finite: bool = True

    def write(self, value: Any) -> Document:
        array = np.asarray(value, order="C")
        return array if np.issubdtype(array.dtype, self.dtype) else array.astype(self.dtype)

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        names = self.shape.split()
        is_array = isinstance(document, np.ndarray) and np.issubdtype(document.dtype, self.dtype)
        require(is_array and document.ndim == len(names), f"{path} has the wrong type or shape")
        for name, length in zip(names, document.shape, strict=True):
            _bind_axis(axes, name, length, path)
        if self.finite and document.dtype.kind == "f":
            limit = MAX_STORED_VALUE if document.dtype == np.float32 else np.finfo(float).max
            require((np.abs(document) <= limit).all(), f"{path} is not finite")
        return document


FloatArray = functools.partial(ArraySpec, np.float32)
SCALAR = FloatArray("")


@dataclasses.dataclass(frozen=True)
class ListOf(Spec):
    item: Spec
    axis: str | None = None
    container: type = tuple

    def write(self, value: Any) -> Document:
        return [self.item.write(item) for item in value]

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        require(isinstance(document, list), f"{path} is not a list")
        if self.axis:
            _bind_axis(axes, self.axis, len(document), path)
        return self.container(self.item.read(item, path, axes) for item in document)


@dataclasses.dataclass(frozen=True)
class MapOf(Spec):
    """A dict with arbitrary string keys."""

    item: Spec

    def write(self, value: Any) -> Document:
        return [[key, self.item.write(item)] for key, item in value.items()]

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        is_pairs = isinstance(document, list) and all(
            isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)
            for pair in document
        )
        require(is_pairs, f"{path} is not a list of names and values")
        return {key: self.item.read(item, path, axes) for key, item in document}


@dataclasses.dataclass(frozen=True)
class OptionalSpec(Spec):
    spec: Spec

    def write(self, value: Any) -> Document:
        return None if value is None else self.spec.write(value)

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        return None if document is None else self.spec.read(document, path, axes)


@dataclasses.dataclass(frozen=True)
class Scoped(Spec):
    """A value with a separate namespace of axes, except for the `shared` ones."""

    spec: Spec
    shared: tuple[str, ...] = ()

    def write(self, value: Any) -> Document:
        return self.spec.write(value)

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        local_axes: Axes = {}
        value = self.spec.read(document, path, local_axes)
        for name in local_axes.keys() & set(self.shared):
            _bind_axis(axes, name, local_axes[name], path)
        return value


@dataclasses.dataclass(frozen=True)
class Record(Spec):
    """Maps the keys of a document to the attributes of an object. Keys are read in order."""

    fields: Mapping[str, Spec]
    """Each is declared as "key", or as "key as attribute" if the Python name differs. For a nested
    attribute, such as "scoring.rule", the Python name is the last component.
    """
    build: Callable
    """Takes the values by Python name, and raises ValueError if they are inconsistent."""
    serialize_fields: Callable[[Any], Mapping[str, Any]] = lambda value: {}
    """Returns, by Python name, the values that are not plain attributes of the object."""
    defaults: Mapping[str, Document] = dataclasses.field(default_factory=dict)
    """For each key that an earlier format version lacks, the document that keeps its outputs."""
    checks: Mapping[str, Callable[[Any], object]] = dataclasses.field(default_factory=dict)
    """For each error message, a condition that the built object must meet."""

    def __post_init__(self) -> None:
        if unknown_keys := self.defaults.keys() - self._fields_by_key.keys():
            raise KeyError(f"The record has no fields {sorted(unknown_keys)}.")

    @functools.cached_property
    def _fields_by_key(self) -> dict[str, tuple[str, Spec]]:
        fields = {}
        for declaration, spec in self.fields.items():
            key, _, attribute = declaration.partition(" as ")
            fields[key] = attribute or key, spec
        return fields

    def write(self, value: Any) -> Document:
        serialized, document = self.serialize_fields(value), {}
        for key, (name, spec) in self._fields_by_key.items():
            field = serialized[name] if name in serialized else operator.attrgetter(name)(value)
            document[key] = spec.write(field)
        return document

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        require(isinstance(document, dict), f"{path} is not a record")
        document, keys = {**self.defaults, **document}, self._fields_by_key.keys()
        require(document.keys() == keys, f"{path} does not have the fields {', '.join(keys)}")
        values = {
            attribute.rpartition(".")[2]: spec.read(document[key], f"{path}.{key}", axes)
            for key, (attribute, spec) in self._fields_by_key.items()
        }
        value = self.build(**values)
        for message, is_valid in self.checks.items():
            require(is_valid(value), message)
        return value


@dataclasses.dataclass(frozen=True)
class OneOf(Spec):
    """A union of records, tagged by the key "kind". Subclasses of the listed types are rejected."""

    kinds: Mapping[str, tuple[type, Record]]

    def write(self, value: Any) -> Document:
        value = value.item() if isinstance(value, np.generic) else value
        for kind, (cls, record) in self.kinds.items():
            if type(value) is cls:
                return {"kind": kind, **record.write(value)}
        raise make_unstorable_error(value)

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        has_kind = isinstance(document, dict) and isinstance(document.get("kind"), str)
        require(has_kind, f"{path} has no kind")
        fields = dict(document)
        kind = fields.pop("kind")
        if kind not in self.kinds:
            raise UnknownKindError(kind)
        _, record = self.kinds[kind]
        return record.read(fields, path, axes)


def _bind_axis(axes: Axes, name: str, length: int, path: str) -> None:
    expected = int(name) if name.isdigit() else axes.setdefault(name, length)
    require(length == expected, f"{path} has {length} {name}, where {expected} are expected")
