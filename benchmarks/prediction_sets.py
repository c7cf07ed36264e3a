"""Compare coverage, size and speed of prediction sets with crepes and MAPIE on the same rows.

python -m benchmarks.prediction_sets TABLE.csv TARGET [--folds N]
"""

import argparse
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
from crepes import WrapClassifier
from mapie.classification import SplitConformalClassifier
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import KFold, train_test_split

import jaxcp
from benchmarks.timing import format_duration, format_table, measure_seconds

LEVELS = [0.9, 0.95, 0.99]


def fit_setups(X: np.ndarray, y: np.ndarray) -> dict[str, tuple[np.ndarray, Callable]]:
    """Return each setup's classes and its function from `X` and a confidence to sets."""
    forest = RandomForestClassifier(500, oob_score=True, n_jobs=-1, random_state=0).fit(X, y)
    classifier = jaxcp.ConformalClassifier(FrozenEstimator(forest)).fit(X, y)
    crepes = WrapClassifier(forest).calibrate(X, y, oob=True)
    X_fit, X_calibration, y_fit, y_calibration = train_test_split(X, y, random_state=0)
    split_forest = clone(forest).set_params(oob_score=False).fit(X_fit, y_fit)
    is_seen = np.isin(y_calibration, split_forest.classes_)  # MAPIE rejects unseen classes.
    calibration_data = X_calibration[is_seen], y_calibration[is_seen]
    mapie = {
        level: SplitConformalClassifier(split_forest, level).conformalize(*calibration_data)
        for level in LEVELS
    }

    def make_crepes_predict(smoothing: bool) -> Callable:
        options = {"labels": False, "smoothing": smoothing, "seed": 0}
        return lambda rows, level: crepes.predict_set(rows, confidence=level, **options)

    return {
        "jaxcp": (classifier.classes_, classifier.predict_set),
        "crepes, out of bag": (forest.classes_, make_crepes_predict(False)),
        "crepes, smoothed": (forest.classes_, make_crepes_predict(True)),
        "MAPIE, split": (
            split_forest.classes_,
            lambda X, level: mapie[level].predict_set(X)[1][..., 0],
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("target")
    parser.add_argument("--folds", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    frame = pd.read_csv(options.table)
    y = pd.factorize(frame.pop(options.target))[0]
    X = pd.get_dummies(frame).to_numpy(np.float32)
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((len(LEVELS), 2)))
    for train, test in KFold(options.folds, shuffle=True, random_state=0).split(X):
        setups = fit_setups(X[train], y[train])
        for name, (classes, predict) in setups.items():
            for level_index, level in enumerate(LEVELS):
                sets = predict(X[test], level)
                totals[name][level_index] += sets[classes == y[test, None]].sum(), sets.sum()
    table_rows = []
    for name, (_, predict) in setups.items():
        cells = [
            f"{coverage:.1%}, {mean_size:.3f}" for coverage, mean_size in totals[name] / len(y)
        ]
        seconds = measure_seconds(partial(predict, X, 0.9), budget_seconds=0.5)
        table_rows.append([name, *cells, format_duration(seconds)])
    header = [f"Coverage and size at {level:.0%}" for level in LEVELS]
    print(format_table(["Setup", *header, f"Time for {len(y):,} rows"], table_rows))


if __name__ == "__main__":
    main()
