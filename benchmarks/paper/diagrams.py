"""Critical-difference diagrams: mean ranks, with bars joining setups that do not differ."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from benchmarks.paper.ranking import (
    compute_mean_ranks,
    compute_pairwise_p_values,
    find_equivalent_groups,
)

BAR_SPACING = 0.45  # in lines of text


def plot_rank_diagrams(tables: dict[str, pd.DataFrame], column_count: int = 1) -> Figure:
    """Plot one titled diagram per table of data sets by setups, in column-major order."""
    row_count = -(-len(tables) // column_count)
    max_setup_count = max(table.shape[1] for table in tables.values())
    figure = Figure(
        (5.5 * column_count, (1.2 + 0.13 * max_setup_count) * row_count), layout="constrained"
    )
    axes = figure.subplots(row_count, column_count, squeeze=False).T.ravel()
    for ax, (title, table) in zip(axes, tables.items(), strict=False):
        ax.set_title(title, fontsize=10)
        _draw_diagram(ax, table)
    return figure


def _draw_diagram(ax: Any, table: pd.DataFrame) -> None:
    ranks, setup_count = compute_mean_ranks(table).sort_values(), table.shape[1]
    bars = find_equivalent_groups(ranks, compute_pairwise_p_values(ranks, len(table)))
    for bar_number, bar in enumerate(bars, 1):
        ends = ranks[bar[0]] - 0.03, ranks[bar[-1]] + 0.03
        ax.plot(ends, [BAR_SPACING * bar_number] * 2, color="#d95f02", linewidth=3, zorder=3)
    top, margin = BAR_SPACING * len(bars) + 0.8, 0.05 * setup_count
    for index, (name, rank) in enumerate(ranks.items()):
        is_left = index < setup_count / 2
        x, y = (
            (1 - margin, top + index)
            if is_left
            else (setup_count + margin, top + setup_count - 1 - index)
        )
        ax.plot([rank, rank, x], [0, y, y], color="0.3", linewidth=0.8)
        alignment = "right" if is_left else "left"
        ax.text(
            x, y, f" {name} {rank:.2f} ", ha=alignment, va="center", fontsize=9, parse_math=False
        )
    ax.set(
        xlim=(1 - 7 * margin, setup_count + 7 * margin),
        ylim=(top + (setup_count - 0.5) / 2, 0),
        yticks=[],
    )
    ax.set_xticks(range(1, setup_count + 1))
    ax.xaxis.tick_top()
    ax.spines[["left", "right", "bottom"]].set_visible(False)
    ax.spines["top"].set_bounds(1, setup_count)
