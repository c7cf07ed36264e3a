"""scikit-learn's estimator checks."""

import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxcp import ConformalClassifier, ConformalRegressor

# scikit-learn's forests fail these too: a weighted bootstrap differs from one of repeated rows.
EXPECTED_FAILED_CHECKS = dict.fromkeys(
    [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")], "bootstrap"
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*drawn by every tree"),
    pytest.mark.usefixtures("unchecked"),  # some checks pass parameters of the wrong type
]


@pytest.mark.slow
@parametrize_with_checks(
    [ConformalRegressor(RandomForestRegressor(10))],
    expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS,
)
def test_regressor_passes_sklearn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [ConformalClassifier(RandomForestClassifier(10))],
    expected_failed_checks=lambda _: EXPECTED_FAILED_CHECKS,
)
def test_classifier_passes_sklearn_estimator_checks(estimator, check):
    check(estimator)
