"""Every release must open the files in tests/data/version-1. Never regenerate them."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import jaxcp
from tests import version_1
from tests.support.storage_fixtures import NAMES, ROWS, VERSION_1_DIRECTORY, collect_outputs


@pytest.mark.filterwarnings("ignore:Column 'colour' has values")
@pytest.mark.parametrize("name", NAMES)
def test_version_1_file_matches_recorded_table_outputs(name):
    recorded = json.loads((VERSION_1_DIRECTORY / "answers.json").read_text())[name]
    actual = collect_outputs(jaxcp.load(VERSION_1_DIRECTORY / f"{name}.jaxcp"))
    assert actual.keys() == recorded.keys()
    for column, values in actual.items():
        if values.dtype == float:  # Other processors round differently.
            np.testing.assert_allclose(values, recorded[column], rtol=0, atol=1e-3)
        else:
            assert values.tolist() == recorded[column]


@pytest.mark.slow_except("knn", "lac")
@pytest.mark.parametrize("name", version_1.NAMES)
def test_version_1_file_matches_all_recorded_outputs_and_round_trips(name, tmp_path):
    recorded = json.loads((VERSION_1_DIRECTORY / "every-answer.json").read_text())[name]
    migrated = jaxcp.load(VERSION_1_DIRECTORY / f"{name}.jaxcp")
    actual = version_1.every_answer(migrated)
    assert actual.keys() == recorded.keys()
    if name == "with-exact-absolute":
        # 0.1.0 put this target above 93% of the distribution, and yet below its median.
        assert recorded["distribution function"][6] > 0.9
        assert (
            recorded["quantile"][6][2] > version_1.make_candidate_targets(actual["prediction"])[6]
        )
        recorded["distribution function"][6] = 0.5
    for key, values in actual.items():
        if values.dtype.kind == "f":  # Other processors round differently.
            np.testing.assert_allclose(values, recorded[key], 0, 1e-3, err_msg=key)
        else:
            assert values.tolist() == recorded[key], key

    migrated.save(tmp_path / "model")
    reloaded = jaxcp.load(tmp_path / "model")
    assert reloaded.get_params() == migrated.get_params()
    np.testing.assert_equal(version_1.every_answer(reloaded), actual)


def test_cli_category_column_migrates_to_categories_parameter():
    model = jaxcp.load(VERSION_1_DIRECTORY / "linear.jaxcp")
    rows, regions = version_1.sales(12, seed=1)
    np.testing.assert_array_equal(
        model.predict_interval(rows.assign(region=regions)),
        model.predict_interval(rows, 0.9, categories=regions),
    )


@pytest.mark.slow
def test_new_process_reproduces_outputs_bitwise(tmp_path):
    rows = ROWS.sample(120, replace=True, random_state=0).assign(size=np.linspace(0, 1, 120))
    model = jaxcp.ConformalRegressor(random_state=0).set_params(estimator__n_estimators=30)
    model.fit(rows, 1e6 + np.sin(9 * rows["size"]) + rows["new"]).save(tmp_path / "model")
    script = (
        "import pickle, sys, jaxcp; from tests.support.storage_fixtures import collect_outputs; "
        "pickle.dump(collect_outputs(jaxcp.load(sys.argv[1])), sys.stdout.buffer)"
    )
    command = [sys.executable, "-c", script, tmp_path / "model"]
    result = subprocess.run(
        command, cwd=VERSION_1_DIRECTORY.parents[2], check=True, stdout=subprocess.PIPE
    )
    for column, values in pickle.loads(result.stdout).items():
        assert values.tobytes() == collect_outputs(model)[column].tobytes()
