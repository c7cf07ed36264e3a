"""The paper's Tables 1 to 9, and tables that compare jaxcp's methods with its setups."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from benchmarks.paper import ranking
from benchmarks.paper.data import HASHES
from benchmarks.paper.peers import PEERS
from benchmarks.paper.protocol import LEVELS, Dataset, count_calibration_rows
from benchmarks.paper.published import NORMALISED, PLAIN, SWEEP
from benchmarks.paper.results import Results
from benchmarks.paper.setups import LIBRARY, SETUPS
from benchmarks.timing import compute_geometric_mean

Tables = Iterator[tuple[str, pd.DataFrame]]

BASELINE, DEFAULT = "RFok", "adaptive"
DATASET_HALVES = {"development": sorted(HASHES)[1::2], "untouched": sorted(HASHES)[::2]}


def make_paper_tables(results: Results, datasets: Sequence[Dataset]) -> Tables:
    sizes = {
        name: (*X.shape, count_calibration_rows(len(X) - -(-len(X) // results.fold_count)))
        for name, X, _ in datasets
    }
    yield "Table 1. Data sets", pd.DataFrame(sizes, ["rows", "features", "calibration rows"]).T
    for number, kind, setups in ((2, "plain", PLAIN), (5, "normalised", NORMALISED)):
        widths = {level: results.get_table("mean_width", setups, level) for level in LEVELS}
        error_rates = _tabulate_by_level(results, "error_rate", setups)
        yield f"Table {number}. Error rates, {kind}", error_rates
        ranks = _concat_levels(
            {level: ranking.compute_mean_ranks(t) for level, t in widths.items()}, 0
        )
        table = _tabulate_by_level(results, "mean_width", setups)
        yield f"Table {number + 1}. Mean widths, {kind}", _append_row(table, "mean rank", ranks)
        if len(results.filter_finished(setups)) > 2:
            tests = pd.DataFrame(
                {f"{level:.0%}": _run_rank_tests(t) for level, t in widths.items()}
            )
            yield f"Table {number + 2}. Friedman and adjusted p-values of the widths, {kind}", tests
    for title, metric, setups, sign in (
        ("Table 8a. Root mean squared error", "rmse", [*PLAIN, DEFAULT], 1),
        ("Table 8b. Correlation of sigma with the test error", "correlation", NORMALISED, -1),
    ):
        table = results.get_table(metric, setups)
        mean_ranks = ranking.compute_mean_ranks(sign * table)
        yield title, _append_row(_append_averages(table), "mean rank", mean_ranks)
    yield "Table 9. Widths for other beta, gamma and rho", _tabulate_sweep(results)


def make_library_tables(results: Results) -> Tables:
    setups = [*list_audited_setups(results), *results.filter_finished(list(PEERS))]
    means = {
        f"{label} {level:.0%}": results.get_table(metric, setups, level).mean()
        for label, metric in (
            ("error", "error_rate"),
            ("width", "mean_width"),
            ("score", "interval_score"),
        )
        for level in LEVELS
    }
    means["RMSE"] = results.get_table("rmse", setups).mean()
    yield "Means over the data sets", pd.DataFrame(means, setups)
    undercoverage = results.find_undercoverage(list_audited_setups(results))
    yield "Error rates over three standard errors above nominal", undercoverage
    if results.filter_finished([BASELINE]):
        scores, widths = (
            table.div(table[BASELINE], axis=0)
            for table in (
                results.get_table(name, setups) for name in ("interval_score", "mean_width")
            )
        )
        yield f"Geometric mean ratios to {BASELINE} at 95%", _tabulate_ratios(scores, widths)
        yield f"Interval score relative to {BASELINE} at 95%", scores.filter(list(LIBRARY))
    comparison = results.compute_score_ratios(DEFAULT, list(PEERS))
    if len(comparison):
        ratios = comparison["ratio"].unstack()
        ratios = ratios.assign(**{"best peer": ratios.max(axis=1)})
        summary = {"geometric mean": _average_ratios(ratios), "sets won": (ratios < 1).sum()}
        title = f"Interval score of {DEFAULT} relative to each peer at 95%"
        yield title, pd.concat([ratios, pd.DataFrame(summary).T])
        yield "Fold counts of those ratios", comparison["folds"].unstack()


def list_audited_setups(results: Results) -> list[str]:
    """List the published, jaxcp and custom setups: all except the sweep and other libraries."""
    custom = sorted(set(results.records["setup"]) - set(SETUPS))
    return results.filter_finished([*PLAIN, *NORMALISED, *LIBRARY, *custom])


def _tabulate_by_level(results: Results, metric: str, setups: list[str]) -> pd.DataFrame:
    tables = {level: results.get_table(metric, setups, level) for level in LEVELS}
    return _append_averages(_concat_levels(tables, 1))


def _concat_levels(by_level: dict, axis: int) -> pd.DataFrame:
    parts = [part.add_suffix(f" {level:.0%}", axis=axis) for level, part in by_level.items()]
    return pd.concat(parts, axis=axis)


def _append_averages(table: pd.DataFrame) -> pd.DataFrame:
    """Append the mean and the median, since an exponential sigma can produce extreme outliers."""
    return pd.concat([table, table.agg(["mean", "median"])]) if table.size else table


def _append_row(table: pd.DataFrame, name: str, row: pd.Series) -> pd.DataFrame:
    return pd.concat([table, row.to_frame(name).T])


def _run_rank_tests(widths: pd.DataFrame) -> dict[str, float]:
    adjusted = ranking.compute_pairwise_p_values(ranking.compute_mean_ranks(widths), len(widths))
    pairs = {f"{first} against {second}": p for (first, second), p in adjusted.items()}
    return {"Friedman": ranking.compute_friedman_p_value(widths)} | pairs


def _tabulate_sweep(results: Results) -> pd.DataFrame:
    """Rank the parameter values within each setup."""
    widths = {level: results.get_table("mean_width", list(SWEEP), level) for level in LEVELS}
    columns = {f"median width {level:.0%}": table.median() for level, table in widths.items()}
    for level, table in widths.items():
        ranks = table.T.groupby(lambda name: name.split()[0]).rank()
        columns[f"rank {level:.0%}"] = ranks.mean(axis=1)
    return pd.DataFrame(columns)


def _tabulate_ratios(scores: pd.DataFrame, widths: pd.DataFrame) -> pd.DataFrame:
    columns = {}
    for label, ratios in (("score", scores), ("width", widths)):
        columns[label] = _average_ratios(ratios)
        for half, names in DATASET_HALVES.items():
            columns[f"{label}, {half} half"] = _average_ratios(ratios.filter(names, axis=0))
    return pd.DataFrame(columns | {"worst score": scores.max()}).dropna(axis=1, how="all")


def _average_ratios(ratios: pd.DataFrame) -> pd.Series:
    with np.errstate(divide="ignore"):
        return compute_geometric_mean(ratios)
