"""Every release must open the files in tests/data/version-2. Never regenerate them."""

import json

import numpy as np
import pytest

from tests.version_2 import FOLDER, every_answer
from tests.version_2_kinds import DIRECTORY, collect_outputs

RECORDED = json.loads((FOLDER / "every-answer.json").read_text(encoding="utf-8"))
RECORDED_KINDS = json.loads((DIRECTORY / "answers.json").read_text(encoding="utf-8"))


def assert_outputs_match(actual, expected):
    assert actual.keys() == expected.keys()
    for key, values in actual.items():
        if values.dtype.kind == "f":  # Other processors round differently.
            np.testing.assert_allclose(values, expected[key], 0, 1e-3, err_msg=key)
        else:
            assert values.tolist() == expected[key], key


@pytest.mark.slow_except("adaptive")
@pytest.mark.parametrize("name", RECORDED)
def test_version_2_file_matches_recorded_outputs(name):
    assert_outputs_match(every_answer(name), RECORDED[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORDED_KINDS)
def test_every_kind_of_version_2_file_matches_recorded_outputs(name):
    actual, expected = collect_outputs(DIRECTORY / f"{name}.jaxcp"), dict(RECORDED_KINDS[name])
    if (key := "calibrated probability") in expected:
        # A Venn-Abers bound moves by one step where another compiler's rounding breaks a tie.
        is_close = np.isclose(actual.pop(key), expected.pop(key), 0, 1e-3)
        assert is_close.mean() > 0.8
    assert_outputs_match(actual, expected)
