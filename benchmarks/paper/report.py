"""Write a study's results: paper.csv, paper_tables.md and the critical-difference diagrams."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.paper.diagrams import plot_rank_diagrams
from benchmarks.paper.protocol import LEVELS, Dataset, Protocol
from benchmarks.paper.published import NORMALISED, PLAIN, SWEEP
from benchmarks.paper.results import Results
from benchmarks.paper.setups import LIBRARY
from benchmarks.paper.tables import BASELINE, make_library_tables, make_paper_tables


def write_report(
    directory: Path, results: Results, datasets: Sequence[Dataset], protocol: Protocol
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    per_dataset = results.medians[["error_rate", "mean_width", "interval_score"]]
    per_dataset = per_dataset.drop(list(SWEEP), level="setup", errors="ignore")
    per_dataset.to_csv(directory / "paper.csv", float_format="%.6g")

    repeats = results.main_runs.groupby(["dataset", "setup"])["repeat"].nunique()
    counts = " to ".join(map(str, sorted({repeats.min(), repeats.max()})))
    sections = ["# Results of the study", f"Repeats: {counts}. Settings: `{protocol}`."]
    for title, table in (*make_paper_tables(results, datasets), *make_library_tables(results)):
        sections += [f"## {title}", "None." if table.empty else format_markdown(table)]
    (directory / "paper_tables.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")

    widths = {
        f"Width at {level:.0%}, {kind}": results.get_table("mean_width", setups, level)
        for kind, setups in (("plain", PLAIN), ("normalised", NORMALISED))
        for level in LEVELS
    }
    scores = {"Interval score at 95%": results.get_table("interval_score", [BASELINE, *LIBRARY])}
    for name, tables in (("widths", widths), ("scores", scores)):
        path = directory / f"paper_{name}.png"
        path.unlink(missing_ok=True)
        if tables := {title: table for title, table in tables.items() if table.shape[1] > 1}:
            figure = plot_rank_diagrams(tables, column_count=-(-len(tables) // len(LEVELS)))
            figure.savefig(path, dpi=90)


def format_markdown(table: pd.DataFrame) -> str:
    table = table.reset_index(names=[name or " " for name in table.index.names])
    lines = [table.columns, ["---"] * table.shape[1], *table.itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(_format_cell, line))} |" for line in lines)


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if pd.isna(value) else f"{value:.3g}"
    return str(value).replace("|", r"\|").replace("<", "&lt;")
