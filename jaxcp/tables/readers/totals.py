"""Finds the rows that hold totals of other rows, and the footer below them.

A label alone never makes a row a total: its numbers must match the sums. Prediction also requires
an exact label, since it must not drop a data row. Training accepts a weaker match, since one
total among the targets distorts a model more than one dropped row does.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxcp.tables.parsing.numbers import list_number_formats, parse_numbers
from jaxcp.tables.parsing.strings import cast_to_strings, is_string_type
from jaxcp.tables.table import SAMPLE_ROW_COUNT, KnownLabels, normalize_name
from jaxcp.tables.table_options import TextFormat

TOTAL_WORDS = r"((sub-?)?tota+l[se]?|sum(me)?|gesamt(summe)?|somme)"
TOTAL_LABEL = rf"(?i)^\s*(grand )?{TOTAL_WORDS}\s*:?\s*$"
CONTAINS_TOTAL_WORD = rf"(?i)(^|\s){TOTAL_WORDS}($|[\s:])"
STATISTIC_LABEL = r"(?i)^\s*(average|avg|mean|median|min(imum)?|max(imum)?|count)\s*:?\s*$"
RELATIVE_TOLERANCE = 1e-2  # A spreadsheet shows rounded values, but adds the exact ones.
MIN_LABELED_TERM_COUNT = 2
MIN_UNLABELED_TERM_COUNT = 10
MIN_SUM_FRACTION = 0.5  # of a row's numbers; the others may be averages
MAX_FOOTER_ROW_COUNT = 5


class TotalCandidate(NamedTuple):
    """A row that may be a total."""

    row_index: int
    label: str
    values: np.ndarray
    """Shape (decimal marks, columns), with 0 for a non-numeric cell."""
    sums_above: np.ndarray
    """The sums and the nonzero counts of the data rows above it, stacked on a first axis."""


def has_total_label(batch: pa.RecordBatch, labels: KnownLabels) -> bool:
    return bool((_match_labels(batch, TOTAL_LABEL, labels) != "").any())


def find_prediction_totals(batches: Iterable[pa.RecordBatch], labels: KnownLabels) -> list[int]:
    """Return the indices of the totals that have an exact label, and of their footer."""
    labeled = ((batch, _match_labels(batch, TOTAL_LABEL, labels)) for batch in batches)
    return _find_totals(labeled, MIN_LABELED_TERM_COUNT, MIN_SUM_FRACTION)


def find_training_totals(batches: Sequence[pa.RecordBatch], labels: KnownLabels) -> list[int]:
    """Also accept labels such as "North total", or else a first or last row without a label."""
    labeled = [(batch, _match_labels(batch, CONTAINS_TOTAL_WORD, labels)) for batch in batches]
    has_labels = any((row_labels != "").any() for _, row_labels in labeled)
    if has_labels and (totals := _find_totals(labeled, MIN_LABELED_TERM_COUNT, 0)):
        return totals
    ends = np.cumsum([0, *map(len, batches)])
    if ends[-1] <= MIN_UNLABELED_TERM_COUNT:
        return []
    edge_labels = np.full(ends[-1], "", object)
    edges = _find_large_edge_rows(pa.concat_batches(batches))
    edge_labels[edges] = edges.astype(str)
    labeled = list(zip(batches, np.split(edge_labels, ends[1:-1]), strict=True))
    return _find_totals(labeled, MIN_UNLABELED_TERM_COUNT, MIN_SUM_FRACTION) if len(edges) else []


def _find_totals(
    labeled_batches: Iterable[tuple[pa.RecordBatch, np.ndarray]],
    min_term_count: int,
    min_sum_fraction: float,
) -> list[int]:
    """Compare each row whose label is not "" with the sums of the unlabeled rows, in one pass."""
    candidates: list[TotalCandidate] = []
    running, row_count, data_end = np.zeros(1), 0, 0
    for batch, labels in labeled_batches:
        numbers = _parse_batch(batch)
        is_data = (labels == "") & (_match_labels(batch, STATISTIC_LABEL, {}) == "")
        is_data &= ~np.isnan(numbers).all(axis=(1, 2))
        numbers = np.nan_to_num(numbers)
        terms = np.stack([numbers, numbers != 0], axis=1) * is_data[:, None, None, None]
        cumulative = running + terms.cumsum(axis=0)
        for index in np.flatnonzero(labels != "").tolist():
            sums_above, values = cumulative[index].copy(), numbers[index].copy()
            candidates.append(TotalCandidate(row_count + index, labels[index], values, sums_above))
        if is_data.any():
            data_end = row_count + int(np.flatnonzero(is_data)[-1]) + 1
        running, row_count = cumulative[-1], row_count + len(batch)

    bounds = [np.zeros_like(running), *(row.sums_above for row in candidates), running]
    matches = []
    for row, previous, following in zip(candidates, bounds, bounds[2:], strict=False):
        above = row.sums_above
        sums, term_counts = np.stack([running, above, above - previous, following - above], axis=1)
        is_sum = np.isclose(sums, row.values, RELATIVE_TOLERANCE, 0) & (row.values != 0)
        sum_count = (is_sum & (term_counts >= min_term_count)).any(axis=(0, 1)).sum()
        if sum_count >= max(min_sum_fraction * row.values.any(axis=0).sum(), 1):
            matches.append(row)
    # A label is an ordinary category unless most of its rows match a sum.
    label_counts = collections.Counter(row.label for row in candidates)
    match_counts = collections.Counter(row.label for row in matches)
    totals = [r.row_index for r in matches if 2 * match_counts[r.label] > label_counts[r.label]]
    footer_start = next((index for index in totals if index >= data_end), row_count)
    return sorted({*totals, *range(footer_start, row_count)})


def _match_labels(batch: pa.RecordBatch, pattern: str, known_labels: KnownLabels) -> np.ndarray:
    """Return for each row a cell that matches `pattern` and is not a known label, or else ""."""
    labels = np.full(len(batch), "", object)
    for name, texts in zip(batch.schema.names, batch.columns, strict=True):
        if not is_string_type(texts.type):
            continue
        for label in texts.filter(pc.match_substring_regex(texts, pattern)).unique().to_pylist():
            known = known_labels.get(normalize_name(name), ())
            if normalize_name(label) not in map(normalize_name, known):
                labels[np.asarray(pc.equal(texts, label).fill_null(False))] = label
    return labels


def _find_large_edge_rows(rows: pa.RecordBatch) -> np.ndarray:
    """Return the first and last row indices whose numbers mostly exceed twice those nearby."""
    edges = np.r_[0, len(rows) - MAX_FOOTER_ROW_COUNT - 1 : len(rows)]
    inner = _parse_batch(rows[max(edges[1] - SAMPLE_ROW_COUNT, 1) : edges[1]])
    magnitudes = np.abs(np.nan_to_num(_parse_batch(rows.take(edges))))
    is_large = magnitudes > 2 * np.abs(np.nan_to_num(inner)).max(axis=0)
    min_counts = np.maximum(MIN_SUM_FRACTION * magnitudes.any(axis=1).sum(axis=1), 1)
    return edges[is_large.any(axis=1).sum(axis=1) >= min_counts]


def _parse_batch(batch: pa.RecordBatch) -> np.ndarray:
    """Return shape (rows, decimal marks, columns), with NaN where a cell is not a finite number."""
    # One call for all columns, since each call compiles its regular expressions again.
    texts = pc.utf8_trim_whitespace(pa.concat_arrays(list(map(cast_to_strings, batch.columns))))
    parsed = [parse_numbers(texts, candidate) for candidate in list_number_formats(TextFormat())]
    numbers = np.array([array.to_numpy(zero_copy_only=False) for array in parsed])
    numbers = numbers.reshape(len(parsed), batch.num_columns, len(batch)).transpose(2, 0, 1)
    return np.where(np.isfinite(numbers), numbers, np.nan)
