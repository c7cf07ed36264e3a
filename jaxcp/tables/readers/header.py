"""Finds the header among the first rows of a table, which may start with titles."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jaxcp.tables.table import normalize_name

MAX_HEADER_ROWS = 50


class HeaderScore(NamedTuple):
    """Compared lexicographically: each field only breaks a tie in the previous ones."""

    match_count: int
    matches_row_lengths: bool
    word_count: int


class Header(NamedTuple):
    row_index: int
    names: list[str]
    score: HeaderScore


def find_header(rows: Sequence[Sequence[str]], expected_names: Collection[str]) -> Header | None:
    """Return the row with the most `expected_names`, or None if all rows are blank."""
    candidates = _iter_candidates(rows, set(map(normalize_name, expected_names)))
    return max(candidates, key=lambda header: header.score, default=None)


def is_blank(row: Sequence[str]) -> bool:
    return not any(map(str.strip, row))


def _iter_candidates(rows: Sequence[Sequence[str]], names: set[str]) -> Iterator[Header]:
    nonblank = {row_index: row for row_index, row in enumerate(rows) if not is_blank(row)}
    upper_rows: list[tuple[set[int], int]] = []
    for row_index, row in nonblank.items():
        indices = {index for index, cell in enumerate(row) if normalize_name(cell) in names}
        cell_count = sum(map(bool, row))
        # A data row can repeat its column's name, as the label "spam" does in the column "spam".
        if any(indices <= above and cell_count < 2 * count for above, count in upper_rows):
            continue
        if indices:
            upper_rows.append((indices, cell_count))
        same_length = [len(other) == len(row) for i, other in nonblank.items() if i > row_index]
        score = HeaderScore(
            match_count=len(names.intersection(map(normalize_name, row))),
            matches_row_lengths=all(same_length),
            word_count=sum(cell.lower() != cell.upper() or not cell.isascii() for cell in row),
        )
        yield Header(row_index, [name.strip() for name in row], score)
