"""The library-independent form of a boosted model, which every reader returns."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float64, Int

from jaxcp.data.arrays import CastingPolicy, validate_table_shape
from jaxcp.data.columns import Column, Columns
from jaxcp.data.frames import Frame, Table, convert_to_pandas, is_frame, select_fitted_columns
from jaxcp.trees.table import ExportError, TreeTable

DTYPE_SAMPLE_SIZE = 64  # rows used to infer which columns contain text

BYTE_ERRORS = "surrogateescape"  # keeps the bytes of a character that was cut

Labels: TypeAlias = tuple[str, ...]


class CategoricalFeature(NamedTuple):
    """A categorical feature. The trees encode each label as its index in `levels`."""

    feature: int | None
    """None if the model does not record it: the frame's next categorical column is then used."""
    levels: Labels | None
    """None if the model does not record them: the column's categories are then used."""
    is_inferred: bool = False
    """Whether `feature` applies only if the frame's dtypes do not identify the column."""
    may_be_truncated: bool = False
    """Whether `levels` must pass through `recover_labels`."""


class InputSignature(NamedTuple):
    n_features: int
    names: Labels | None
    casting: CastingPolicy
    categorical_features: tuple[CategoricalFeature, ...] = ()

    def select(self, X: Table) -> Table:
        """Select a frame's columns by `names`, if there are any, and validate the column count."""
        if self.names is not None and is_frame(X):
            X = select_fitted_columns(X, self.names)
        return validate_table_shape(X, self.n_features, "the boosted model")

    def make_encoding(self, X: Table, base_columns: Sequence[Column] = ()) -> Columns:
        """Return the encoding of the selected `X`. `base_columns` encode the other features."""
        if not is_frame(X):
            return Columns(self.n_features, casting=self.casting)
        columns = list(base_columns) or [Column(name, "number") for name in X.columns]
        for index, levels in self._resolve_levels(X).items():
            columns[index] = Column(columns[index].name, "text", levels, is_ordered=True)
        return Columns(self.n_features, tuple(columns), self.casting)

    def _resolve_levels(self, X: Frame) -> dict[int, Labels]:
        if not self.categorical_features:
            return {}
        header, levels_by_index = convert_to_pandas(X[:0]), {}
        indices = self._find_label_columns(X, header)
        for index, feature in zip(indices, self.categorical_features, strict=True):
            levels, dtype = feature.levels, header.dtypes.iloc[index]
            if levels and feature.may_be_truncated:
                values = convert_to_pandas(X).iloc[:, index].astype("category")
                levels = recover_labels(levels, to_levels(values.cat.categories), values.name)
            if levels or dtype == "category":
                levels_by_index[index] = levels or to_levels(dtype.categories)
        return levels_by_index

    def _find_label_columns(self, X: Frame, header: Frame) -> list[int]:
        """Return each categorical feature's index in `X`. `header` is `X[:0]` in pandas."""
        features, expected_count = self.categorical_features, len(self.categorical_features)
        recorded = [entry.feature for entry in features if entry.feature is not None]
        if len(recorded) == expected_count and not any(entry.is_inferred for entry in features):
            return recorded
        categorical = [index for index, dtype in enumerate(header.dtypes) if dtype == "category"]
        if len(categorical) == expected_count:  # as LightGBM requires
            return categorical
        columns = Columns.from_table(X[:DTYPE_SAMPLE_SIZE]).named_columns
        text = [index for index, column in enumerate(columns) if column.kind == "text"]
        for indices in sorted({*categorical, *text}), recorded:
            if len(indices) == expected_count:
                return indices
        raise ValueError(
            f"The model was trained on {expected_count} columns of categories and does not "
            f"record which, but X has {len(categorical)}. Give those columns the category dtype."
        )


@dataclasses.dataclass(frozen=True)
class Booster:
    """A model whose outputs are `link(bias + the sums of its trees)`."""

    tables: Sequence[TreeTable]
    groups: Int[np.ndarray, " trees"]
    """The index of the sum to which each tree adds. Vector-valued leaves have a single group."""
    bias: Float64[np.ndarray, " sums"]
    link: str
    """A key of `jaxcp.models.boosted.LINKS`."""
    signature: InputSignature
    predict: Callable[[np.ndarray], np.ndarray]
    """The library's prediction function, for rows whose labels are encoded as indices."""
    classes: tuple[Hashable, ...] | None = None
    gives_quantiles: bool = False
    accepts_nan: bool = True


def to_levels(labels: Sequence[Hashable] | np.ndarray | Table) -> Labels:
    levels = tuple(map(str, labels))
    if len(set(levels)) < len(levels):
        raise ExportError("Two categories of one column have the same string representation")
    return levels


def split_labels(contents: bytes, offsets: Sequence[int]) -> Labels:
    pairs = itertools.pairwise(offsets)
    return tuple(contents[start:stop].decode(errors=BYTE_ERRORS) for start, stop in pairs)


def recover_labels(stored_labels: Labels, frame_labels: Labels, column: Hashable) -> Labels:
    """Recover the non-ASCII labels that XGBoost 3.2 truncates, from a new frame's categories.

    For a pandas frame it counts offsets in characters, but applies them to the concatenated UTF-8
    bytes. The stored labels are then cut at the wrong bytes, and the last ones are lost except for
    their lengths. Labels from Arrow are stored correctly, and a model does not record their source.
    """
    pieces = [label.encode(errors=BYTE_ERRORS) for label in stored_labels]
    lengths, text = list(map(len, pieces)), b"".join(pieces).decode(errors="ignore")
    if list(map(len, frame_labels)) == lengths and "".join(frame_labels).startswith(text):
        return frame_labels
    cuts_no_character = stored_labels == tuple(piece.decode(errors="ignore") for piece in pieces)
    intact_count = len(set(frame_labels) & set(stored_labels)) if cuts_no_character else -1
    if intact_count == len(frame_labels):
        return stored_labels
    labels = _complete_labels(text, lengths, frame_labels, column)
    return labels if len(set(frame_labels) & set(labels)) > intact_count else stored_labels


def _complete_labels(
    text: str, lengths: list[int], frame_labels: Labels, column: Hashable
) -> Labels:
    """Cut `text` by characters, and match the labels past its end by prefix and length."""
    labels: list[str] = []
    intact: set[str] = set()
    for index, stop in enumerate(itertools.accumulate(lengths)):
        size = lengths[index]
        prefix = text[stop - size : stop]
        if stop <= len(text):
            labels.append(prefix)
            intact.add(prefix)
            continue
        candidates = [label for label in frame_labels if label not in intact]
        matches = [label for label in candidates if len(label) == size and label.startswith(prefix)]
        if len(matches) > 1 or (matches and matches[0] in labels):
            raise ValueError(
                f"XGBoost truncated the non-ASCII categories of column {column!r}, so "
                f"{matches[0]!r} has no unique code. Give the column the CategoricalDtype of "
                "training, with the same categories in the same order."
            )
        labels.append(matches[0] if matches else f"\0{index}")  # XGBoost rejects NUL in a label.
    return tuple(labels)
