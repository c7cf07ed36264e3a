"""Inference of the target's bounds and grid."""

import numpy as np
import pytest

from jaxcp.data.support import Support


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ([0.5, 1.7, 2.25], (0, np.inf, 0)),
        ([-0.5, -1.7, 2.25], (-np.inf, np.inf, 0)),
        ([0, 0, 0], (0, np.inf, 0)),
        ([-3, -4, 17], (-np.inf, np.inf, 1)),
        ([10, 10, 15, 15, 25, 25, 30, 30], (0, np.inf, 5)),
        ([-0.3, -0.3, -0.2, -0.2, -0.1, -0.1], (-np.inf, np.inf, 0.1)),
        ([1.5] * 8 + [*np.geomspace(2.1, 7.2, 10)] + [9.25] * 8, (1.5, 9.25, 0)),
        ([1.5] * 5 + [1.2, 2.1, 3.3, 4.9, 5.3, 6.7], (0, np.inf, 0)),
    ],
)
def test_inferred_support_contains_all_targets(targets, expected):
    targets = np.array(targets, float)
    support = Support.infer_from_targets(targets, np.arange(len(targets))).relax_to_include(targets)
    np.testing.assert_allclose([support.minimum, support.maximum, support.step], expected)
    lower, upper = support.snap(targets, -1), support.snap(targets, 1)
    assert ((lower <= targets) & (targets <= upper) & (upper - lower < 1e-3)).all()


def test_targets_outside_leave_group_out_support_are_flagged():
    targets, groups = np.array([-1.0, -2, 3, 4.5, 5]), np.array([0, 0, 1, 2, 3])
    is_out_of_support = Support.infer_from_targets(targets, groups).find_out_of_support(
        targets, groups
    )
    assert is_out_of_support.tolist() == [True, True, False, True, False]
    singleton_groups = np.arange(5)
    assert np.flatnonzero(
        Support.infer_from_targets(targets, singleton_groups).find_out_of_support(
            targets, singleton_groups
        )
    ) == [3]
