"""Wrote the model files here, and `every-answer.json` for all of them.

It ran under jaxcp 0.2.0, with the repository's root on `PYTHONPATH`.
It replaces no file, since later releases must read these as they are.
"""

import json

import numpy as np
from lightgbm import LGBMRegressor
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)

import jaxcp
from jaxcp.storage.container import VERSION
from tests.version_1 import sales
from tests.version_2 import FOLDER, every_answer

ROWS = 120
X, LATER = sales(ROWS, seed=0)[0], sales(ROWS, seed=3)[0]


def targets_of(rows):
    noise = np.random.default_rng(2).normal(size=len(rows))
    signal = 3 * rows["size"].fillna(0.5) + (rows["colour"] == "red") + rows["new"]
    return np.asarray(signal + 0.4 * noise)


def labels_of(rows):
    return np.array(["low", "mid", "high"])[np.digitize(targets_of(rows), [1.8, 3])]


def regressor(method, estimator=None, **settings):
    estimator = RandomForestRegressor(24, max_features=0.6) if estimator is None else estimator
    return jaxcp.ConformalRegressor(estimator, method=method, random_state=0, **settings)


def booster(**settings):
    return LGBMRegressor(n_estimators=8, learning_rate=0.4, verbose=-1, **settings)


def models():
    y, labels = targets_of(X), labels_of(X)
    counts = np.round(y - 1.5).clip(0)
    logged = TransformedTargetRegressor(booster(), func=np.log, inverse_func=np.exp)
    quantiles = [booster(objective="quantile", alpha=level) for level in (0.1, 0.5, 0.9)]
    stored = regressor("absolute", jaxcp.StoredPredictions("size"), calibration="split")
    boosted_classes = HistGradientBoostingClassifier(max_iter=8)
    return {
        "adaptive": regressor("adaptive").fit(X, y - 2),
        "adaptive-counts": regressor("adaptive", bins=2).fit(X, counts),
        "quantile-capped": regressor("quantile").fit(X, y.clip(1, 4)),
        "folds": regressor("jackknife+", booster()).fit(X, y),
        "transformed": regressor("absolute", logged, calibration="split").fit(X, np.exp(y / 4)),
        "own-quantiles": regressor("quantile", quantiles).fit(X, y),
        "stored": stored.fit(X[["size"]].fillna(0.5), y),
        "pooled": regressor("spread", categories="waited").fit(X, y),
        "targets": regressor("absolute").fit(X, np.column_stack([y, counts])),
        "reweighted": regressor("knn").fit(X, y).reweight(LATER.assign(size=LATER["size"] ** 0.7)),
        "moved": regressor("linear").fit(X, y).recalibrate(LATER, targets_of(LATER) + 3),
        "raps": jaxcp.ConformalClassifier(
            RandomForestClassifier(24), method="raps", random_state=0
        ).fit(X, labels),
        "boosted-classes": jaxcp.ConformalClassifier(boosted_classes, random_state=0).fit(
            X, labels
        ),
    }


def main():
    answers_file = FOLDER / "every-answer.json"
    if VERSION != 2 or answers_file.exists():
        raise SystemExit("These files are written once, by the release that has format version 2.")
    fitted = models()
    for name, model in fitted.items():
        model.save(FOLDER / f"{name}.jaxcp")
    for name, y in (("adaptive", targets_of(LATER) - 1), ("raps", labels_of(LATER))):
        jaxcp.Online(fitted[name]).update(LATER, y).save(FOLDER / f"{name}.online")
    lines = []
    for name in sorted(fitted):
        answers = {key: array.tolist() for key, array in every_answer(name).items()}
        lines.append(f"{json.dumps(name)}: {json.dumps(answers)}")
    answers_file.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
