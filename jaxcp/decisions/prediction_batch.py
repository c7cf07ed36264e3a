"""A batch of validated test rows on which prediction ops can run."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int, PyTree

from jaxcp.data.arrays import RowIndices
from jaxcp.predictors.base import PredictionOp, PreparedOp
from jaxcp.runtime.arrays import Tensor
from jaxcp.runtime.batching.batches import LazyRows
from jaxcp.runtime.threads import limit_threads


class PredictionBatch(NamedTuple):
    rows: LazyRows
    codes: Int[Tensor, " rows"] | None
    n_jobs: int | None

    @property
    def row_count(self) -> int:
        return self.rows.shape[0]

    @property
    def categories(self) -> RowIndices:
        """Each row's category index in `CalibrationOutputs`."""
        return np.zeros(self.row_count, int) if self.codes is None else np.asarray(self.codes)

    def run_op(self, op: PredictionOp | PreparedOp, candidates: PyTree = None) -> PyTree:
        with limit_threads(self.n_jobs):
            return op.run_on_host(self.rows, self.codes, candidates)
