"""Out-of-fold predictions of `cross_fit`."""

import numpy as np

from jaxcp.methods.cross_fitting import cross_fit, map_parallel


def test_cross_fit_scores_each_row_out_of_fold():
    folds, values = np.array([2, 0, 2, 3, 0, 3]), np.array([1.0, 2, 4, 8, 16, 32])
    total = map_parallel(lambda mask: values[mask].sum())
    fitted = cross_fit(folds, 4, total, lambda total, rows: np.full(len(rows), total))
    assert fitted.model == 63
    assert fitted.held_out.tolist() == [58, 45, 58, 23, 45, 23]
