"""Migrates a model file of version 1, as jaxcp 0.1.0 wrote it, to a document of version 2.

Version 1 stored no constants, so those of 0.1.0 are literals here. Never retune them.
"""

import numpy as np

from jaxcp.storage.container import Arrays, ContainerContents
from jaxcp.storage.specs import Document

STANDARDIZER_CLIP_LIMIT = 1e6
QUANTILE_GRID = [*(percent / 100 for percent in range(50, 100)), 0.975, 0.995, 0.999]
OFFSETS = {
    "squared_distance": 1e-6,
    "distance": 1e-3,
    "closeness": 0.1,
    "error": 0.05,
    "disagreement": 0.0,  # never read
    "spread": 0.1,
}


def migrate_document(contents: ContainerContents) -> Document:
    try:
        return _migrate_estimator(_decode_node(contents.model, contents.arrays))
    except (AttributeError, IndexError, KeyError, OverflowError, TypeError) as error:
        raise ValueError(f"its description of the model is malformed ({error!r})") from error


def _decode_node(node: Document, arrays: Arrays) -> Document:
    """Version 1 tagged each value with its Python type. A record keeps its tag."""
    match node:
        case list(items) | {"list": list(items)}:
            return [_decode_node(item, arrays) for item in items]
        case {"dict": dict(items)}:
            return {key: _decode_node(item, arrays) for key, item in items.items()}
        case {"record": name, "fields": fields}:
            return {"record": name} | _decode_node({"dict": fields}, arrays)
        case {"jax": name} | {"numpy": name}:
            return arrays[name]
        case {"scalar": array}:
            return _decode_node(array, arrays)
        case {"float": text}:
            return float(text)
        case {"strings": items}:
            return np.array(items, str)
        case {"objects": items}:
            return np.array(_decode_node(items, arrays), object)
    return node


def _migrate_estimator(old: Document) -> Document:
    fitted, parameters = old["fitted"], old["parameters"]
    predictor, columns = fitted["predictor_"], fitted["reader_"]["columns"]
    options = fitted.get("table_options_")
    casting_flags = "keeps_float64", "rounds_integer_arrays", "absent_is_missing"
    shared = {
        "kind": old["kind"],
        "model": _migrate_forest(predictor["forest"], fitted["drawn_units_"]),
        "columns": {
            "count": columns["count"],
            "named": [_migrate_column(column) for column in columns["named"]],
            "casting": dict.fromkeys(casting_flags, False),
        },
        "seen_rows": {"hashes": np.zeros(0, np.uint32)},
        "reference_rows": fitted["reference_rows_"],
        "table_options": None if options is None else [list(pair) for pair in options.items()],
        "oob_predictions": fitted.get("oob_predictions_"),
    }
    settings = _select_keys(parameters, "calibration", "n_jobs", "random_state") | {
        "bins": _migrate_setting(parameters["bins"], "count"),
        "categories": (options or {}).get("category"),
    }
    partition, bins = predictor["partition"], parameters["bins"] or 1
    bin_count = bins["count"] if isinstance(bins, dict) else bins
    categories = {
        "labels": partition["labels"],
        "binning": {
            "edges": partition["edges"],
            "bins": {"count": bin_count, "by": partition["by"]},
        },
        "kept": None,
        "weighting": None,
    }
    if old["kind"] == "classifier":
        classes = fitted["classes_"]
        return shared | {
            "predictor": categories
            | _select_keys(predictor, "columns", "class_conditional")
            | {"score": {"kind": predictor["score"]}, "evidence": None}
            | {"calibrator": _migrate_scores(predictor["calibration"], band_count=1)},
            "cutoff": None,
            "classes": {
                "dtype": "str" if classes.dtype.kind == "U" else classes.dtype.name,
                "values": classes.tolist(),
            },
            "parameters": settings
            | {
                "method": _migrate_setting(parameters["method"], "name"),
                "class_conditional": bool(parameters["class_conditional"]),
            },
        }
    method = _migrate_setting(parameters["method"], "name")
    return shared | {
        "predictor": categories | _migrate_regression(predictor, method.get("beta", 0.01)),
        "parameters": settings | {"method": method, "limits": _to_floats(parameters["limits"])},
    }


def _migrate_setting(old: Document, plain_kind: str) -> Document:
    """Migrate a parameter that is a scalar, a method or a `Bins`."""
    if not isinstance(old, dict):
        return None if old is None else {"kind": plain_kind, "value": old}
    fields = {
        key: _to_floats(value) if key in ("beta", "feature_weights") else value
        for key, value in old.items()
    }
    return {"kind": fields.pop("record").removesuffix(" method")} | fields


def _migrate_forest(old: Document, bootstrap_groups: np.ndarray | None) -> Document:
    target_scale = _select_keys(old["target_scale"], "origin", "unit") | {"warp": None}
    return (
        {"kind": "forest", "drawn_units": bootstrap_groups, "target_scale": target_scale}
        | _select_keys(old["trees"], "n_features", "nodes", "roots")
        | _select_keys(old, "leaf_values", "leaf_nodes", "leaf_sizes", "in_bag")
        | _select_keys(old, "feature_names", "is_classifier", "with_replacement")
    )


def _migrate_column(old: Document) -> Document:
    flags = {"was_empty": False, "is_ordered": False}
    return _select_keys(old, "name", "kind", "levels", "origin") | flags


def _migrate_regression(old: Document, beta: float) -> Document:
    rule, is_quantile = old["rule"], old["rule"]["record"] == "quantile rule"
    band_count = len(QUANTILE_GRID) if is_quantile else 1
    calibrator = {"kind": "ranked"} | _migrate_scores(old["calibration"], band_count)
    if rule["record"] == "jackknife+ rule":
        calibrator = {
            "kind": "plus",
            "unseen_by": rule["out_of_bag"],
            "n_categories": len(calibrator["counts"]),
            "pools": None,
        } | _select_keys(rule, "errors", "categories")
    return {
        "rule": _migrate_rule(rule, beta),
        "dissent": {
            "reach": _to_float32(old["narrowest"]),
            "least_spread": _to_float32(0 if old["narrowest"] else np.inf),
        },
        "central_band": QUANTILE_GRID.index(0.9) if is_quantile else 0,
        "calibrator": calibrator,
        "distribution": _migrate_scores(old["signed_calibration"], band_count=1),
        "shift": _to_float32(0),
        "limits": old["limits"],
        "support": {"lowest": np.array(-np.inf), "highest": np.array(np.inf)}
        | {key: np.zeros(()) for key in ("origin", "step", "slack")},
        "evidence": None,
    }


def _migrate_scores(old: Document, band_count: int) -> Document:
    """Version 1 stored each (band, category) as a run of scores between -inf and +inf."""
    counts = np.array(old["counts"], np.int64)
    parts = np.split(old["scores"], np.cumsum(counts + 2)[:-1])
    scores = np.concatenate([part[1:-1] for part in parts]).reshape(band_count, -1)
    return {
        "scores": scores,
        "weights": None,
        "counts": counts[: len(counts) // band_count],
        "unit": 1,
        "cross_fitted": True,  # conservative, since version 1 does not record it
        "pools": None,
    }


def _migrate_rule(old: Document, beta: float) -> Document:
    kind = old["record"].removesuffix(" rule")
    new = {"kind": "absolute" if kind == "jackknife+" else kind}
    if "beta" in old:
        new |= {"beta": old["beta"], "target_range": _to_float32(old["beta"] / max(beta, 1e-7))}
    if kind == "linear":
        new |= _select_keys(old, "weights", "bias", "ceiling")
        new["standardizer"] = _migrate_standardizer(old["standardizer"], STANDARDIZER_CLIP_LIMIT)
    if kind == "knn":
        new |= _select_keys(old, "errors", "factor") | {
            "neighborhood": _migrate_neighborhood(old["neighborhood"], STANDARDIZER_CLIP_LIMIT),
            "k": np.asarray(old["k"]).astype(np.int32),
            "largest_k": old["k"],
            "distance_offset": 1e-6,
        }
    if kind == "quantile":
        new |= _select_keys(old["contents"], "ranks", "starts") | _select_keys(
            old, "sorted_targets"
        )
        new |= {"weights": None, "grid": QUANTILE_GRID, "smoothing": None}
    return new | _migrate_adaptive(old) if kind == "adaptive" else new


def _migrate_adaptive(old: Document) -> Document:
    meta_model, margins, ridge = old["surveyor"], old["margins"], old["surveyor"]["smooth"]
    return _select_keys(old, "largest_correction", "recenter") | {
        "signal_model": _select_keys(meta_model, "targets", "residuals")
        | {
            "neighborhood": _migrate_neighborhood(meta_model, limit=6.0),
            "smooth": _select_keys(ridge, "projection", "centres")
            | {name: ridge[name][..., None] for name in ("weights", "slopes", "offset")},
            "remainder": None,
            "k": 20,
            "negligible_spread": 1e-5,
        },
        "covariates": _select_keys(old["columns"], "knots", "typical_spread", "typical_error")
        | {"nearest_few": 5, "offsets": OFFSETS},
        "correction_weights": old["stack"],
        "stability": None,
        "shape": _select_keys(margins, "weights", "unit")
        | {
            "kind": "margins",
            "standardizer": _migrate_standardizer(margins["standardizer"], limit=4.0),
            "narrowest": 0.02,
            "largest_exponent": 5.0,
        },
    }


def _migrate_neighborhood(old: Document, limit: float) -> Document:
    """Version 1 stored the rows in feature-major blocks of 32, with their indices in `ids`."""
    index = old["index"]
    rows = index["blocks"].swapaxes(1, 2).reshape(index["ids"].size, -1)
    references = rows[np.argsort(index["ids"].ravel())][: index["size"]]
    return {
        "standardizer": _migrate_standardizer(old["standardizer"], limit),
        "axes": old.get("axes"),
        "references": references,
    }


def _migrate_standardizer(old: Document, limit: float) -> Document:
    return _select_keys(old, "mean", "weight") | {"limit": limit}


def _select_keys(old: Document, *names: str) -> Document:
    return {name: old[name] for name in names}


def _to_float32(value: Document) -> np.ndarray:
    return np.asarray(value, np.float32)


def _to_floats(value: Document) -> Document:
    """Convert a number, or a nested list or array, to Python floats. None is preserved."""
    if isinstance(value, list) or np.ndim(value):
        return [_to_floats(item) for item in value]
    return None if value is None else float(value)
