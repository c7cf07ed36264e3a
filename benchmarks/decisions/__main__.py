"""Check the decision guarantees by simulation, and compare power and speed with MAPIE.

python -m benchmarks.decisions simulate [--draws 200] [--world NAME] [--task classify]
python -m benchmarks.decisions accept DIRECTORY [--seeds 3]  # with spambase.csv and nsl_kdd.csv
python -m benchmarks.decisions speed DIRECTORY
"""

import argparse
import itertools
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import train_test_split

import jaxcp
from benchmarks.decisions.scenarios import (
    ASSURANCE,
    SCENARIOS,
    Setting,
    run_classification_trial,
    run_regression_trial,
    run_trials,
)
from benchmarks.timing import format_duration, measure_seconds

TASKS = {"classify": run_classification_trial, "regress": run_regression_trial}
MAX_ERRORS = {"spambase": (0.05, 0.02, 0.01), "nsl_kdd": (0.01, 0.002, 0.001)}
CALIBRATION_FRACTIONS = 0.25, 0.5  # The fractions of the rows that MAPIE calibrates on.
MAPIE_PROCEDURES = {  # The FWER procedure, and the maximum threshold in percent.
    "Holm": ("bonferroni_holm", 99),
    "sequence from 0.99": ("fixed_sequence", 99),
    "sequence from 0.95": ("fixed_sequence", 95),
}
TIMED_ROW_COUNT = 65_536
TEST_ROW_COUNT = 16_384  # Per simulated model.


class Dataset(NamedTuple):
    X: np.ndarray
    y: np.ndarray

    def split(self, fraction: float, seed: int) -> tuple["Dataset", "Dataset"]:
        train, held_out = train_test_split(
            np.arange(len(self.y)), test_size=fraction, random_state=seed
        )
        return Dataset(self.X[train], self.y[train]), Dataset(self.X[held_out], self.y[held_out])


def read_dataset(directory: Path, name: str) -> Dataset:
    """Load binary labels and integer-encoded text, so both libraries get identical input."""
    frame = pd.read_csv(directory / f"{name}.csv")
    y = frame.pop("spam") if name == "spambase" else frame.pop("label") != "normal"
    for column in frame.select_dtypes(exclude="number"):
        frame[column] = pd.factorize(frame[column])[0]
    return Dataset(frame.to_numpy(np.float32), y.to_numpy(int))


def make_forest(tree_count: int, seed: int) -> RandomForestClassifier:
    return RandomForestClassifier(tree_count, n_jobs=-1, random_state=seed)


def compute_mapie_threshold(
    probabilities: np.ndarray, y: np.ndarray, max_error: float, procedure_name: str
) -> float:
    """Return the minimum top-class probability that MAPIE's controller accepts as valid.

    Accuracy on the accepted rows is the precision of the event that the prediction is correct.
    """
    from mapie.risk_control import BinaryClassificationController

    procedure, max_percent = MAPIE_PROCEDURES[procedure_name]
    controller = BinaryClassificationController(
        lambda probabilities: np.sort(probabilities, axis=1),
        "precision",
        1 - max_error,
        ASSURANCE,
        list_predict_params=np.arange(50, max_percent + 1) / 100,
        fwer_method=procedure,
    )
    controller.calibrate(probabilities, probabilities.argmax(axis=1) == y)
    return np.min(controller.valid_predict_params, initial=np.inf)


def measure_acceptance(
    dataset: Dataset, max_errors: tuple[float, ...], tree_count: int, seed: int
) -> list[dict]:
    """Give both libraries the same 75% of the rows, and evaluate on the remainder."""
    available, test = dataset.split(0.25, seed)
    results = []

    def record_result(
        setup: str, max_error: float, labels: np.ndarray, accepted: np.ndarray
    ) -> None:
        error = np.mean(labels[accepted] != test.y[accepted]) if accepted.any() else np.nan
        results.append(
            {"max_error": max_error, "setup": setup, "accepted": accepted.mean(), "error": error}
        )

    model = jaxcp.ConformalClassifier(make_forest(tree_count, seed), random_state=seed)
    model.fit(*available)
    for max_error in max_errors:
        record_result("jaxcp", max_error, *model.decide(test.X, max_error, assurance=ASSURANCE))
    for fraction in CALIBRATION_FRACTIONS:
        training, held_out = available.split(fraction, seed)
        forest = make_forest(tree_count, seed).fit(*training)
        held_out_proba, test_proba = forest.predict_proba(held_out.X), forest.predict_proba(test.X)
        for max_error, procedure in itertools.product(max_errors, MAPIE_PROCEDURES):
            threshold = compute_mapie_threshold(held_out_proba, held_out.y, max_error, procedure)
            setup = f"MAPIE, {procedure}, {fraction:.0%} held out"
            accepted = test_proba.max(axis=1) >= threshold
            record_result(setup, max_error, test_proba.argmax(axis=1), accepted)
    return results


def time_venn_abers(dataset: Dataset, tree_count: int) -> dict[str, float]:
    """Time both libraries on one forest, and MAPIE on the five it needs to use every row."""
    from mapie.calibration import VennAbersCalibrator

    training, held_out = dataset.split(0.25, 0)
    forest = make_forest(tree_count, 0).fit(*training)
    classifier = jaxcp.ConformalClassifier(FrozenEstimator(forest), calibration="split")
    classifier.fit(*held_out)
    prefit = VennAbersCalibrator(forest, cv="prefit").fit(*held_out)
    cross_fitted = VennAbersCalibrator(make_forest(tree_count, 0), inductive=False, n_splits=5)
    cross_fitted.fit(*dataset)
    X = dataset.X[np.random.default_rng(0).integers(len(dataset.y), size=TIMED_ROW_COUNT)]
    functions = {
        "jaxcp": classifier.predict_calibrated_proba,
        "jaxcp's forest alone": classifier.predict_proba,
        "MAPIE, the same forest": prefit.predict_proba,
        "MAPIE, five folds": cross_fitted.predict_proba,
    }
    return {
        name: measure_seconds(partial(run, X), budget_seconds=3) for name, run in functions.items()
    }


def print_simulations(options: argparse.Namespace) -> None:
    for task in options.task or TASKS:
        means = {}
        for name, calibration in itertools.product(
            options.scenario or SCENARIOS, options.calibration
        ):
            setting = Setting(
                calibration, options.rows, options.trees, TEST_ROW_COUNT, options.method
            )
            trials = run_trials(TASKS[task], SCENARIOS[name], setting, options.draws)
            means[name, calibration] = trials.mean()
            means[name, calibration]["select FDR, standard error"] = trials["select FDR"].sem()
        print(f"{task}, {options.draws} trials", pd.DataFrame(means).round(3).to_string(), sep="\n")


def print_acceptance(options: argparse.Namespace) -> None:
    for name in options.table or MAX_ERRORS:
        dataset = read_dataset(options.directory, name)
        with warnings.catch_warnings(action="ignore"):  # Some error targets are unattainable.
            runs = [
                pd.DataFrame(measure_acceptance(dataset, MAX_ERRORS[name], options.trees, seed))
                for seed in range(options.seeds)
            ]
        means = pd.concat(runs).groupby(["max_error", "setup"], sort=False).mean()
        print(name, means.sort_index(level=0, sort_remaining=False).round(4).to_string(), sep="\n")


def print_speed(options: argparse.Namespace) -> None:
    for name in options.table or MAX_ERRORS:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # From MAPIE.
            times = time_venn_abers(read_dataset(options.directory, name), options.trees)
        jaxcp_seconds = times.pop("jaxcp")
        print(f"{name}, {TIMED_ROW_COUNT} rows: jaxcp {format_duration(jaxcp_seconds)}")
        for setup, seconds in times.items():
            print(f"  {setup}: {format_duration(seconds)}, {seconds / jaxcp_seconds:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    simulation = commands.add_parser("simulate")
    simulation.set_defaults(run=print_simulations)
    simulation.add_argument("--task", choices=TASKS, action="append")
    simulation.add_argument("--world", dest="scenario", choices=SCENARIOS, action="append")
    simulation.add_argument("--calibration", nargs="+", default=["oob", "split"])
    simulation.add_argument("--method", default="spread")
    for name, default in {"draws": 200, "rows": 2000, "trees": 100}.items():
        simulation.add_argument(f"--{name}", type=int, default=default)
    for name, run in {"accept": print_acceptance, "speed": print_speed}.items():
        command = commands.add_parser(name)
        command.set_defaults(run=run)
        command.add_argument("directory", type=Path)
        command.add_argument("--table", choices=MAX_ERRORS, action="append")
        command.add_argument("--trees", type=int, default=500)
        command.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    options.run(options)


if __name__ == "__main__":
    main()
