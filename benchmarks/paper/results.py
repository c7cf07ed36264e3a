"""Aggregate the journal's fold records into runs, and runs into the reported metrics."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import pandas as pd

from benchmarks.paper.journal import METRICS
from benchmarks.paper.protocol import DEFAULT_LEVEL

CELL_KEYS = ["dataset", "setup", "confidence"]
RERUN_REPEATS = range(1_000_000, 1_000_005)  # Repeat indices that no main run uses.


@dataclasses.dataclass(frozen=True)
class Results:
    """Aggregates of a journal's `records`. The first `repeat_count` repeats are the main runs."""

    records: pd.DataFrame
    fold_count: int
    repeat_count: int

    @functools.cached_property
    def runs(self) -> pd.DataFrame:
        """Each complete cross-validation, with folds weighted by their row counts."""
        return _pool_folds(self.records, [*CELL_KEYS, "repeat"]).query("folds == @self.fold_count")

    @functools.cached_property
    def main_runs(self) -> pd.DataFrame:
        """The runs of setups that finished on every data set, so that no table has gaps."""
        runs = self.runs.query("repeat < @self.repeat_count")
        dataset_counts = runs.groupby("setup")["dataset"].transform("nunique")
        return runs[dataset_counts == self.records["dataset"].nunique()]

    @functools.cached_property
    def medians(self) -> pd.DataFrame:
        """Each metric's median over the repeats, indexed by data set, setup and confidence."""
        medians = self.main_runs.groupby(CELL_KEYS)[METRICS].median()
        return medians.assign(rmse=np.sqrt(medians["squared_error"]))

    def filter_finished(self, setups: Sequence[str], level: float = DEFAULT_LEVEL) -> list[str]:
        present = set(self.main_runs.query("confidence == @level")["setup"])
        return [name for name in setups if name in present]

    def get_table(
        self, metric: str, setups: Sequence[str], level: float = DEFAULT_LEVEL
    ) -> pd.DataFrame:
        """Return `metric` with a row per data set and a column per finished setup."""
        cells = self.medians.query("confidence == @level")[metric].droplevel("confidence")
        return cells.unstack().reindex(columns=self.filter_finished(setups, level))

    def find_undercoverage(self, setups: Sequence[str]) -> pd.DataFrame:
        """Return error rates over three binomial standard errors above nominal, with reruns."""
        runs = self.main_runs.query("setup in @setups")
        cells = runs.groupby(CELL_KEYS)[["rows", "error_rate"]].mean()
        nominal = 1 - cells.index.get_level_values("confidence").to_numpy(float)
        cells["limit"] = nominal + 3 * np.sqrt(nominal * (1 - nominal) / cells.pop("rows"))
        reruns = self.runs[self.runs["repeat"].isin(RERUN_REPEATS)].groupby(CELL_KEYS)["error_rate"]
        rerun = reruns.mean().where(reruns.count() == len(RERUN_REPEATS)).reindex(cells.index)
        status = np.select(
            [rerun.isna(), rerun <= cells["limit"]], ["not rerun", "passes"], "fails"
        )
        return cells.assign(reruns=rerun, status=status).query("error_rate > limit")

    def compute_score_ratios(self, setup: str, baselines: Sequence[str]) -> pd.DataFrame:
        """Return the ratio of 95% interval scores of `setup` to each baseline, on common folds."""
        records = self.records.query("confidence == @DEFAULT_LEVEL and repeat < @self.repeat_count")
        totals = records.assign(total=records["interval_score"] * records["rows"])
        setup_totals = totals.query("setup == @setup")[["dataset", "repeat", "fold", "total"]]
        paired = totals.query("setup in @baselines").merge(
            setup_totals, on=["dataset", "repeat", "fold"]
        )
        groups = paired.groupby(["dataset", "setup"])
        ratios = groups["total_y"].sum() / groups["total_x"].sum()
        return pd.DataFrame({"ratio": ratios, "folds": groups.size()})


def _pool_folds(records: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Average the metrics weighted by row count, skipping undefined correlations."""
    values, rows, by = records[METRICS[1:]], records["rows"], [records[key] for key in keys]
    totals = values.mul(rows, axis=0).groupby(by).sum()
    means = totals / values.notna().mul(rows, axis=0).groupby(by).sum()
    return means.assign(rows=rows.groupby(by).sum(), folds=rows.groupby(by).size()).reset_index()
