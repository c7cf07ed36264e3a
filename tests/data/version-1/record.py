"""Wrote the files named `with-*.jaxcp` here, and `every-answer.json` for all the files.

It ran under jaxcp 0.1.0, with the repository's root on `PYTHONPATH`.
It replaces no file, since later releases must read these as they are.
"""

import json

import numpy as np
from sklearn.ensemble import BaggingRegressor, RandomForestClassifier, RandomForestRegressor
from sklearn.frozen import FrozenEstimator

import jaxcp
from jaxcp.methods import KNN, Adaptive
from jaxcp.storage.container import VERSION
from tests.version_1 import FOLDER, every_answer, sales, wide_rows

ROWS = 120
X, REGIONS = sales(ROWS, seed=0)
NOISE = np.random.default_rng(2).normal(size=ROWS)
SIGNAL = 3 * X["size"].fillna(0.5) + (X["colour"] == "red") + X["new"]
TARGETS = np.asarray(SIGNAL + 0.4 * NOISE)
LABELS = np.array(["low", "mid", "high"])[np.digitize(TARGETS, [1.8, 3])]
EXACT_TARGETS = np.asarray(2.0 * X["new"] + (X["colour"] == "red"))
GROUPS = np.minimum(np.arange(ROWS) // 2, 50)
WIDE = wide_rows(ROWS, seed=0)
WIDE_TARGETS = 2 * WIDE[:, 0] + 0.4 * NOISE


def regressor(method, estimator=None, **settings):
    estimator = RandomForestRegressor(24, max_features=0.6) if estimator is None else estimator
    return jaxcp.ConformalRegressor(estimator, method=method, random_state=0, **settings)


def classifier(method, **settings):
    forest = RandomForestClassifier(24)
    return jaxcp.ConformalClassifier(forest, method=method, random_state=0, **settings)


def models():
    by_difficulty = jaxcp.Bins(2, by="difficulty")
    frozen = FrozenEstimator(RandomForestRegressor(24, random_state=0).fit(WIDE, WIDE_TARGETS))
    bagging = BaggingRegressor(n_estimators=24, bootstrap=False, max_samples=0.5)
    weighted_knn = KNN(4, beta=0.05, feature_weights=[2, 1, 0, 1, 1])
    return {
        "wide-adaptive": regressor("adaptive").fit(WIDE, WIDE_TARGETS),
        "frozen-adaptive": regressor(Adaptive(), frozen).fit(WIDE, WIDE_TARGETS),
        "split-adaptive": regressor("adaptive", calibration="split", bins=2).fit(X, TARGETS),
        "groups": regressor("adaptive").fit(X, TARGETS, groups=GROUPS),
        "exact-absolute": regressor("absolute").fit(X, EXACT_TARGETS),
        "exact-adaptive": regressor("adaptive").fit(X, EXACT_TARGETS),
        "limits": regressor("linear", limits=(0, 5)).fit(X, TARGETS.clip(0, 5)),
        "large-targets": regressor("spread").fit(X, 1e6 + TARGETS),
        "weights": regressor(weighted_knn).fit(X, TARGETS, sample_weight=np.arange(ROWS) % 3),
        "quantile-bins": regressor("quantile", bins=by_difficulty).fit(
            X, TARGETS, categories=REGIONS
        ),
        "jackknife-categories": regressor("jackknife+").fit(X, TARGETS, categories=REGIONS),
        "bagging": regressor("spread", bagging, bins=by_difficulty).fit(X, TARGETS),
        "recalibration": regressor("jackknife+")
        .fit(X[:70], TARGETS[:70])
        .recalibrate(X[70:], TARGETS[70:]),
        "class-conditional": classifier("lac", class_conditional=True).fit(
            X, LABELS, categories=REGIONS
        ),
        "split-aps": classifier("aps", calibration="split", bins=2).fit(X, LABELS),
        "exact-classes": classifier("lac").fit(X, np.int64(EXACT_TARGETS), groups=GROUPS),
    }


def main():
    answers_file = FOLDER / "every-answer.json"
    if VERSION != 1 or answers_file.exists():
        raise SystemExit("These files are written once, by the release that has format version 1.")
    for name, model in models().items():
        model.save(FOLDER / f"with-{name}.jaxcp")
    lines = []
    for path in sorted(FOLDER.glob("*.jaxcp")):
        answers = {key: array.tolist() for key, array in every_answer(jaxcp.load(path)).items()}
        lines.append(f"{json.dumps(path.stem)}: {json.dumps(answers)}")
    answers_file.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
