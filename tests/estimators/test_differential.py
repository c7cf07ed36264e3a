"""Differential tests against the wrapped model; see `tests.support.differential`."""

import pytest

from tests.support.differential import Combination, check_frozen, check_unfitted

pytestmark = [pytest.mark.usefixtures("unchecked"), pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("seed", range(7))
def test_frozen_model_matches_wrapped_predict(seed):
    check_frozen(Combination.draw(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [*range(7, 14), 173])
def test_unfitted_model_matches_accuracy_of_direct_fit(seed):
    check_unfitted(Combination.draw(seed))
