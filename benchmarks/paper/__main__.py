"""Replicate the study of Johansson et al. (2014). Rerun the command to resume after a stop."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import joblib

from benchmarks.paper import data
from benchmarks.paper.journal import Journal
from benchmarks.paper.protocol import Dataset, Protocol, Setup
from benchmarks.paper.report import write_report
from benchmarks.paper.results import RERUN_REPEATS, Results
from benchmarks.paper.setups import FAMILIES, resolve_setups
from benchmarks.paper.study import run_study
from benchmarks.paper.tables import list_audited_setups


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _make_parser()
    options = parser.parse_args(arguments)
    try:
        setups = resolve_setups(options.setups)
        if options.data:
            datasets = data.read_datasets(options.data, options.datasets)
        else:
            datasets = data.download_datasets(
                options.cache / "data", options.datasets, options.source
            )
    except ValueError as error:
        parser.error(str(error))
    if too_small := [dataset.name for dataset in datasets if len(dataset.y) < options.folds]:
        parser.error(f"{too_small[0]} has fewer rows than folds. Reduce --folds.")
    protocol = Protocol(options.folds, options.trees, options.leaf_size, options.seed)
    if options.experiment == 2:
        protocol = protocol.as_experiment_2()

    journal = Journal(options.cache / "journal.sqlite", protocol)
    if options.redo:
        journal.delete_records(datasets, setups)
    if not options.report_only:
        run_study(
            journal, datasets, setups, range(options.repeats), options.first_folds, options.jobs
        )
        rerun_undercovering_setups(journal, datasets, setups, options.repeats, options.jobs)
    results = Results(journal.read_records(datasets), protocol.folds, options.repeats)
    if results.main_runs.empty:
        print("No setup has finished every fold of every data set, so no report was written.")
        return
    write_report(options.output, results, datasets, protocol)
    print(f"Wrote paper.csv, paper_tables.md and the diagrams to {options.output}.")


def rerun_undercovering_setups(
    journal: Journal,
    datasets: Sequence[Dataset],
    setups: dict[str, Setup],
    repeat_count: int,
    n_jobs: int,
) -> None:
    """Rerun each setup with five new seeds on each data set where it undercovered."""
    results = Results(journal.read_records(datasets), journal.protocol.folds, repeat_count)
    undercovering = set(
        results.find_undercoverage(list_audited_setups(results)).index.droplevel("confidence")
    )
    for dataset in datasets:
        selected = {
            name: setup for name, setup in setups.items() if (dataset.name, name) in undercovering
        }
        run_study(journal, [dataset], selected, RERUN_REPEATS, n_jobs=n_jobs)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.paper",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add, defaults, positive_int = parser.add_argument, Protocol(), _make_int_parser(1)
    add("--data", type=Path, help="directory of NAME.csv, target last; omit to download")
    add("--source", default=data.SOURCE_URL, help="base URL of the paper's data sets")
    add("--datasets", nargs="+", default=[], metavar="NAME", help="only these data sets")
    add(
        "--setups",
        nargs="+",
        default=["published", "sweep", "library"],
        metavar="NAME",
        help=f"setups, setup families ({', '.join(FAMILIES)}), or module:function",
    )
    add("--repeats", type=positive_int, default=10, help="cross-validations of each data set")
    add("--folds", type=_make_int_parser(2), default=defaults.folds, help="folds per repeat")
    add("--first-folds", type=positive_int, help="maximum folds to run, for slow setups")
    add("--trees", type=positive_int, default=defaults.trees, help="trees in a forest")
    add("--leaf-size", type=positive_int, default=defaults.leaf_size, help="MATLAB's default is 5")
    add("--experiment", type=int, choices=[1, 2], default=1, help="2: raw targets, parameters 0.5")
    add("--seed", type=_make_int_parser(0), default=defaults.seed, help="seed of folds and models")
    add("--jobs", type=positive_int, default=joblib.cpu_count(), help="worker processes")
    add("--cache", type=Path, default="build/paper", help="directory of downloads and results")
    add("--output", type=Path, default="build/paper", help="directory of the report")
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--redo", action="store_true", help="delete the selected setups' results first")
    add_mode("--report-only", action="store_true", help="only report the finished folds")
    return parser


def _make_int_parser(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}")
        return int(text)

    return integer


if __name__ == "__main__":
    main()
