"""Changing a tuned constant must not change the outputs of a released file.

A subprocess imports a copy of the package in which every numeric constant has another value. If
this fails for a new constant, store the constant in the file, with its released value as the
schema's default. Add it to `EXCLUDED_CONSTANTS` only if no release could change it.
"""

import ast
import fnmatch
import inspect
import numbers
import os
import pickle
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import jaxcp
from tests.version_1 import sales

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = ROOT / "tests" / "data" / "version-2"

# For each reason, glob patterns of "module:NAME".
EXCLUDED_CONSTANTS = {
    "literals of a file format": ["storage.*", "online.schema:*", "trees.readers.*"],
    "sentinels and hash parameters": [
        "*[:_]NO_*",
        "*:UNKNOWN_INDEX",
        "preprocessing.*_ROW",
        "*:HASH_MULTIPLIER",
    ],
    "bit layouts and hardware sizes": [
        "kernels.*cuda*",
        "kernels.simd:*",
        "kernels.boosting.layout:*",
        "kernels.boosting.cpu:BLOCK",
        "kernels.routing.nodes:*",
        "kernels.*_BIT*",
        "kernels.*:KEY_OF_*",
        "kernels.*LANES",
        "*:CHECKSUM_SIZE",
    ],
    "limits and rounding errors of a number type": [
        "conformal.ranks:MAX_SCORE_COUNT",
        "kernels.*:MAX_DRAWS",
        "conformal.calibrators.pooling:DENOMINATOR",
        "kernels.neighbors.cpu_scan:QUANTIZED_NORM",
        "predictors.support_scope:MARGIN_FACTOR",
    ],
    "definitions of an output": [
        "conformal.calibrators.weighted:PERCENTILES",
        "methods.adaptive.method:EXPLAINED_LOGIT",
        "methods.adaptive.mixture_regression:PATH_POINT_COUNT",
        "predictors.regression_ops:HALF_WIDTH_IN_SCALES",
        "online.*:SIDE_SIGNS",
        "forest.*:MAX_PROBABILITY_VARIANCE",
        "forest.influence:MIN_TREE_COUNT",
    ],
}

SUBPROCESS_SCRIPT = """
import builtins, numbers, os, pathlib, pickle, sys
import numpy as np
builtins.retune = retune
import jaxcp, pytest
assert os.path.samefile(jaxcp.__path__[0], "jaxcp")
options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-k", "recorded"]
status = pytest.main([*options, *sys.argv[1:]])
from tests.storage.test_constants import collect_unrecorded_outputs
pathlib.Path("outputs.pickle").write_bytes(pickle.dumps(collect_unrecorded_outputs()))
sys.exit(status)
"""


def retune(value):
    """Change each number in `value`. Integers are doubled, and other numbers shrink by 20%."""
    if type(value) in (tuple, list):
        return type(value)(map(retune, value))
    if isinstance(value, bool) or not isinstance(value, numbers.Real | np.ndarray):
        return value
    return value * 2 if np.asarray(value).dtype.kind in "iu" else value / 5 * 4


def is_tuned(module, name):
    patterns = (pattern for group in EXCLUDED_CONSTANTS.values() for pattern in group)
    return not any(fnmatch.fnmatchcase(f"{module}:{name}", pattern) for pattern in patterns)


def retune_source(source, module):
    """Apply `retune` to the module's constants, and to the defaults of its settings classes."""
    lines = []
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.ClassDef) and statement.name.endswith(("Settings", "Offsets")):
            for field in statement.body:
                if isinstance(field, ast.AnnAssign) and field.value:
                    field.value = ast.Call(ast.Name("retune"), [field.value], [])
        lines.append(ast.unparse(statement))
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            names = [
                node.id
                for node in ast.walk(statement)
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            ]
            tuned_names = [name for name in names if name.isupper() and is_tuned(module, name)]
            lines += [f"{name} = retune({name})" for name in tuned_names]
    return "\n".join(lines)


def write_retuned_package(directory):
    for path in (ROOT / "jaxcp").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT / "jaxcp").with_suffix("").parts)
        copy = directory / path.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(retune_source(path.read_text(encoding="utf-8"), module), encoding="utf-8")


def collect_unrecorded_outputs():
    """Compute the outputs that were not recorded: samples, explanations and online updates."""
    rows, outputs = sales(12, seed=1)[0], {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unbounded")
        for name in ("adaptive", "pooled", "transformed"):
            model = jaxcp.load(DATA_DIRECTORY / f"{name}.jaxcp")
            outputs[f"{name} samples"] = model.predict_samples(rows, 20, random_state=0)
        model = jaxcp.load(DATA_DIRECTORY / "adaptive.jaxcp")
        outputs["width factors"] = model.explain_width(rows).to_numpy()
        model = jaxcp.load(DATA_DIRECTORY / "raps.jaxcp")
        outputs["randomized sets"] = model.predict_set(rows, 0.8, random_state=0)
        for path in sorted(DATA_DIRECTORY.rglob("*.online")):
            outputs[path.name] = predict_after_update(path)
    return outputs


def predict_after_update(state_path):
    model = jaxcp.load(state_path.with_suffix(".jaxcp"))
    online, rows = jaxcp.Online.load(state_path, model), sales(200, seed=7)[0]
    if hasattr(model, "classes_"):
        return online.update(rows, np.resize(model.classes_, len(rows))).predict_set(rows)
    targets = model.predict(rows) + np.linspace(0, 2, len(rows)) * np.resize([2, -1], len(rows))
    return online.update(rows, targets.clip(*model.predictor_.limits)).predict_interval(rows)


def test_constants_and_settings_are_discovered():
    source = """
from typing import NamedTuple
RATE: float = 0.5
LOW, HIGH = 1, 4
WINDOWS = (5.0, (LOW,))
NO_INDEX, LABEL = -1, "label"
class TrackerSettings(NamedTuple):
    step_size: float = 10.0
values = RATE, LOW, HIGH, WINDOWS, NO_INDEX, LABEL, TrackerSettings().step_size
"""
    namespace = {"retune": retune}
    exec(retune_source(source, "example"), namespace)
    assert namespace["values"] == (0.4, 2, 8, (4.0, (4,)), -1, "label", 8.0)


def test_retuned_constants_do_not_change_the_outputs_of_released_files(tmp_path):
    write_retuned_package(tmp_path)
    test_files = [Path(__file__).with_name(f"test_version_{version}.py") for version in (1, 2)]
    # Kernels and stored programs embed constants, so the copy needs an empty cache.
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", inspect.getsource(retune) + SUBPROCESS_SCRIPT, *test_files]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    actual = pickle.loads((tmp_path / "outputs.pickle").read_bytes())
    for name, expected in collect_unrecorded_outputs().items():
        np.testing.assert_allclose(actual[name], expected, rtol=1e-4, atol=1e-4, err_msg=name)
