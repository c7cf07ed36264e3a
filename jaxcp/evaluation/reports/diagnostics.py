"""Describes the outcome of an evaluation, and each problem with a suggested fix."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxcp.evaluation.reports.breakdowns import Breakdown, Subgroup, compute_breakdowns
from jaxcp.evaluation.reports.formatting import format_percent, format_value
from jaxcp.evaluation.reports.hints import DRIFT_HINT, Hints
from jaxcp.evaluation.reports.results import EvaluationResult

FALSE_ALARM_RATE = 0.025
# A subgroup with this many times the allowed misses is flagged by its unadjusted p-value.
SEVERE_MISS_RATIO = 2
SEVERE_P_VALUE = 0.01
MIN_REPORTED_FRACTION = 0.01
MAX_SUBGROUP_PROBLEM_COUNT = 5


class Problem(NamedTuple):
    message: str
    hint: str
    """How to fix it, with options between backticks."""


@dataclasses.dataclass(frozen=True)
class Diagnostics:
    results: EvaluationResult
    hints: Hints
    date_columns: Sequence[str] = ()
    """The columns by which a cross-validation could order its folds."""

    @functools.cached_property
    def breakdowns(self) -> list[Breakdown]:
        return list(compute_breakdowns(self.results, self.hints))

    def get_marker(self, subgroup: Subgroup) -> str:
        """Return ▲ for a significant shortfall, △ for another severe one, or else ""."""
        coverage, subgroup_count = subgroup.coverage, sum(len(b.subgroups) for b in self.breakdowns)
        if coverage.is_too_low(FALSE_ALARM_RATE / max(subgroup_count, 1)):  # Bonferroni correction
            return "▲"
        is_severe = 1 - coverage.fraction >= SEVERE_MISS_RATIO * (1 - coverage.confidence)
        return "△" if is_severe and coverage.p_value < SEVERE_P_VALUE else ""

    def rank_subgroups(self) -> list[tuple[Breakdown, Subgroup]]:
        """Sort by marker and then by coverage, or classes of one or two rows would come first."""
        pairs = [
            (breakdown, group) for breakdown in self.breakdowns for group in breakdown.subgroups
        ]
        pairs.sort(key=lambda pair: pair[1].coverage.fraction)
        return sorted(pairs, key=lambda pair: ["▲", "△", ""].index(self.get_marker(pair[1])))

    def describe_outcome(self) -> str:
        kind = "intervals" if self.results.classes is None else "sets"
        subject = f"The {format_percent(self.results.confidence)} prediction {kind}"
        if self._unbounded_fraction:
            return f"{subject} are not usable yet, because some are unbounded."
        if self._undercovers:
            return f"{subject} miss the true value more often than they should."
        markers = {self.get_marker(subgroup) for _, subgroup in self.rank_subgroups()}
        claim = "as often as they should"
        if any(markers):
            certainty = "not" if "▲" in markers else "perhaps not"
            claim = f"often enough on average, but {certainty} in every subgroup"
        if self._ignores_time_order:
            subject += " were not tested on later dates. In shuffled order, they"
        return f"{subject} cover the true value {claim}."

    def describe_statistics(self) -> str:
        results, sizes = self.results, self.results.level_sizes
        if results.classes is None:
            size = f"The median interval width is {format_value(np.median(sizes))}."
        else:
            size = f"Of all sets, {np.mean(sizes == 1):.0%} contain exactly one class."
        has_time_folds = results.is_cross_validated and results.times is not None
        model = "fitted on earlier rows only" if has_time_folds else "fitted without it"
        return (
            f"They covered the true value in {results.estimate_coverage().fraction:.1%} of "
            f"{len(results.y):,} rows, each predicted by a model {model}. {size}"
        )

    def describe_scope(self) -> str:
        if self.results.times is not None:
            return "This applies to a later period only if it drifts no faster than these did."
        return "This applies to similar new rows, not to a later period or a changed population."

    def find_problems(self) -> Iterator[Problem]:
        results, hints = self.results, self.hints
        if fraction := self._unbounded_fraction:
            message = (
                f"{fraction:.1%} of the intervals are unbounded, for lack of calibration rows."
            )
            yield Problem(message, hints.suggest_for_unbounded_intervals())
        if self._ignores_time_order:
            yield Problem(
                "The rows have dates, but the folds were random, which often overstates the "
                "coverage of later rows.",
                f"To test on later rows, pass {hints.format_option('time', self.date_columns[0])}.",
            )
        # Empty sets come first: each is a miss, so they can cause any of the shortfalls below.
        fraction = np.mean(results.level_sizes == 0)
        if results.classes is not None and fraction > MIN_REPORTED_FRACTION:
            yield Problem(f"{fraction:.1%} of the sets are empty.", hints.suggest_for_empty_sets())
        if self._undercovers:
            message = f"The coverage is significantly below {format_percent(results.confidence)}."
            hint = hints.suggest_for_undercoverage() if results.times is None else DRIFT_HINT
            yield Problem(message, hint)
        else:
            yield from list(self._check_subgroups())[:MAX_SUBGROUP_PROBLEM_COUNT]
        yield from self._check_negative_bounds()

    @property
    def _undercovers(self) -> bool:
        return self.results.estimate_coverage().is_too_low(FALSE_ALARM_RATE)

    @property
    def _ignores_time_order(self) -> bool:
        return bool(self.date_columns) and self.results.times is None

    @property
    def _unbounded_fraction(self) -> float:
        return np.isinf(self.results.level_sizes).mean()

    def _check_subgroups(self) -> Iterator[Problem]:
        """Yield the worst marked subgroup of each breakdown, worst first."""
        reported_names, ranked = set(), self.rank_subgroups()
        for breakdown, subgroup in ranked:
            marker = self.get_marker(subgroup)
            if marker and breakdown.name not in reported_names:
                reported_names.add(breakdown.name)
                message = (
                    f"Where {breakdown.name} is {subgroup.label}, only "
                    f"{subgroup.coverage.fraction:.1%} of {subgroup.row_count:,} rows are covered."
                )
                if marker == "△":
                    message += f" Among {len(ranked):,} subgroups, that could be chance."
                yield Problem(message, breakdown.hint)

    def _check_negative_bounds(self) -> Iterator[Problem]:
        """Only the methods that do not infer the target's range produce them."""
        results = self.results
        if results.classes is not None or results.has_limits or results.y.min() < 0:
            return
        fraction = np.mean(results.regions[results.level_index, :, 0] < 0)
        if fraction > MIN_REPORTED_FRACTION:
            message = f"{fraction:.1%} of the intervals extend below zero, although no target does."
            hint = self.hints.suggest_option("limits", (0, np.inf)).removesuffix(".")
            yield Problem(message, f"{hint} if the target cannot be negative.")
