"""Tests from a boosted model's leaves whether given rows are mostly its training rows.

A leaf's value solves an estimating equation: its training rows' scores sum to zero. Take n rows, of
which k are among the N training rows. Their sum has 1 + (n - 2k) / N times its sampling variance,
so sums too close to zero in many leaves imply k > 0. Distribution shift only enlarges the sums.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse
import scipy.special
from jaxtyping import Float, Int, Real

from jaxcp.data.row_hashes import FALSE_ALARM_RATE, ROW_SAMPLE_SIZE, count_continuous_features
from jaxcp.trees.booster import Booster
from jaxcp.trees.readers.training_record import TrainingRecord
from jaxcp.trees.table import NO_CHILD, TreeTable

MAX_TREE_COUNT = 48
MAX_LEAF_COUNT = 600
MAX_ROUTED_ROW_COUNT = 2**22  # rows times tested trees; eight times as many may precede them
MIN_LEAF_ROW_COUNT = 5
# In cumulative learning rate. Earlier residuals are mostly signal, which held-out rows share.
PREFERRED_PROGRESS = 2.5
MIN_PROGRESS = 1.4
MAX_SIZE_RATIO = 2.0  # n / N; beyond it, the variance for held-out rows is underestimated
MAX_DISPERSION = 0.8  # the variance of the leaf sums, relative to held-out rows
EXACT_DISPERSION = 0.01  # the rounding error of an exact match
# Ridge penalties for whitening the correlated leaf sums. The larger tolerates subsampling noise.
RIDGES = 1.0, 30.0
MAX_SCORE_EXCESS = 6.0  # relative to the covers' dispersion; held-out rows in a mixture exceed it
MIN_SIGN_AGREEMENT = 0.7
SUPPORTING_PROBABILITY = 1e-3  # score p-value that suffices if the covers also match

Features = Float[np.ndarray, "rows features"]
Targets = Real[np.ndarray, " rows"]
Margins = Float[np.ndarray, "rows sums"]
PerTree = Float[np.ndarray, "trees rows"]
PerLeaf = Float[np.ndarray, " leaves"]
PerRow = Float[np.ndarray, " rows"]


class _RowTerms(NamedTuple):
    """Each row's terms in the estimating equation of its leaf, for the tested trees."""

    leaves: Int[np.ndarray, "trees rows"]
    """Leaf indices, unique across trees."""
    covers: PerTree
    """The cover of the row's leaf, or 0 if the leaf is not to be tested."""
    weights: PerTree
    """The row's contribution to that cover."""
    gradients: PerTree
    scores: PerTree
    """The gradient after the leaf's step; for an unknown loss, the gradient times the step."""


class _TestedLeaves(NamedTuple):
    terms: _RowTerms
    indices: Int[np.ndarray, " leaves"]

    def sum_rows(self, values: PerTree) -> PerLeaf:
        return np.bincount(self.terms.leaves.ravel(), values.ravel())[self.indices]

    def get_covers(self) -> PerLeaf:
        return self.sum_rows(self.terms.covers) / self.sum_rows(np.ones(self.terms.leaves.shape))


class _LeafSums(NamedTuple):
    """A sum over each leaf's rows, minus its value for the training rows."""

    standardized: PerLeaf
    summands: scipy.sparse.csr_array
    """The terms of the sums, shape (leaves, rows), on the same scale."""

    @classmethod
    def from_values(cls, leaves: _TestedLeaves, values: PerTree, sums: PerLeaf) -> Self:
        # Averaged with the pooled variance, since all the values in a pure leaf are tiny.
        variances = leaves.sum_rows(values**2 + np.mean(values**2)) / 2
        row_indices = np.broadcast_to(np.arange(values.shape[1]), values.shape)
        entries = values.ravel(), (leaves.terms.leaves.ravel(), row_indices.ravel())
        summands = scipy.sparse.csr_array(entries)[leaves.indices]
        return cls(sums * variances**-0.5, scipy.sparse.diags_array(variances**-0.5) @ summands)

    @property
    def dispersion(self) -> float:
        """The variance of the sums, relative to their sampling variance."""
        return float(np.sum(self.standardized**2) / np.sum(self.summands.data**2))

    def bound_probability(self, variance: float = 1.0, fitted_count: int = 1) -> float:
        """Bound the probability of sums this small, under the null dispersion `variance`."""
        eigenvalues, axes = np.linalg.eigh((self.summands @ self.summands.T).toarray())
        eigenvalues, squares = eigenvalues.clip(0), (self.standardized @ axes) ** 2 / variance
        rates, log_bounds = np.geomspace(0.01, 100, 100), []
        for ridge in RIDGES:
            expected = (eigenvalues / (eigenvalues + ridge))[:-fitted_count]
            statistic = np.sum(squares / (eigenvalues + ridge))
            statistic = max(statistic, EXACT_DISPERSION * expected.sum())  # Discrete sums can be 0.
            # Chernoff's bound on the lower tail of a weighted sum of chi-squared variables.
            cumulants = np.log1p(2 * np.outer(rates, expected)).sum(axis=1) / 2
            log_bounds.append(np.min(rates * statistic - cumulants))
        return len(RIDGES) * float(np.exp(min(log_bounds)))


def overlaps_booster_training_rows(
    booster: Booster, record: TrainingRecord, features: Features, y: Targets
) -> bool:
    """Whether the rows overlap the training set. A classifier's `y` contains class indices."""
    if not (booster.tables and record.learning_rate > 0):
        return False
    round_size = int(booster.groups.max()) + 1
    round_count, tree_budget = len(booster.tables) // round_size, MAX_ROUTED_ROW_COUNT // len(y)
    start = min(PREFERRED_PROGRESS / record.learning_rate, round_count / 2)
    start = max(1, int(min(start, 8 * tree_budget / round_size)))  # Round 0 may hold the bias.
    stop = min(start + max(min(MAX_TREE_COUNT, tree_budget) // round_size, 2), round_count)
    if start >= stop:
        return False
    needs_exact_match = bool(start * record.learning_rate < MIN_PROGRESS)

    def detects_overlap(leaves: _TestedLeaves) -> bool:
        if record.loss is None:
            return _matches_covers(leaves, features)
        return any(
            _matches_scores(leaves, record, row_weights, needs_exact_match)
            for row_weights in _propose_row_weights(leaves, y, bool(booster.classes))
        )

    with np.errstate(all="ignore"):
        trees = range(start * round_size, stop * round_size)
        terms = _compute_terms(booster, record, features, y, trees)
        # A regressor's trees alternate between its targets or quantiles, so test each separately.
        stride = 1 if booster.classes else round_size
        by_output = (_RowTerms(*(field[i::stride] for field in terms)) for i in range(stride))
        selections = map(_select_leaves, by_output)
        return any(detects_overlap(leaves) for leaves in selections if len(leaves.indices))


def _matches_covers(leaves: _TestedLeaves, features: Features) -> bool:
    """Test for an unknown loss: the rows must match the covers, and not be a repeated design."""
    weights = leaves.terms.weights
    gaps = leaves.sum_rows(weights) - leaves.get_covers()
    if np.abs(gaps).max() > 0.5 or count_continuous_features(features[:ROW_SAMPLE_SIZE]) < 2:
        return False
    # Under any usual loss, a leaf's value has the sign of its training rows' mean residual.
    agreement = np.mean(leaves.sum_rows(leaves.terms.scores) > 0)
    probability = _LeafSums.from_values(leaves, weights, gaps).bound_probability()
    return bool(agreement > MIN_SIGN_AGREEMENT and probability < FALSE_ALARM_RATE)


def _matches_scores(
    leaves: _TestedLeaves, record: TrainingRecord, row_weights: PerRow, needs_exact_match: bool
) -> bool:
    terms, covers = leaves.terms, leaves.get_covers()
    size_ratio = float(len(row_weights) / record.row_count)
    weights, scores = terms.weights * row_weights, terms.scores * row_weights
    totals, null_variance = leaves.sum_rows(weights), 1 + min(size_ratio, MAX_SIZE_RATIO)
    cover_gaps = totals - covers * totals.sum() / covers.sum()
    cover_sums = _LeafSums.from_values(leaves, weights, cover_gaps)
    # New targets for the training features match the covers better than they match the scores.
    excess = 0 if needs_exact_match else MAX_SCORE_EXCESS * cover_sums.dispersion
    limit = EXACT_DISPERSION + excess
    if record.loss == "quantile":  # A quantile balances its leaf only to within one row.
        scores = scores - scores.mean()
        limit += np.mean(2 / leaves.sum_rows(np.full(scores.shape, scores.var())))
    candidates = [(_LeafSums.from_values(leaves, scores, leaves.sum_rows(scores)), null_variance)]
    if size_ratio > 1:
        # If all training rows are among the given rows, their gradients alone sum to the step.
        gradients = terms.gradients * row_weights
        gradients = gradients - gradients.mean()
        steps = leaves.sum_rows(gradients - scores) * covers / totals
        gaps = leaves.sum_rows(gradients) - steps
        candidates.append((_LeafSums.from_values(leaves, gradients, gaps), 1.0))
    if not cover_sums.dispersion < MAX_DISPERSION * null_variance:
        return False
    for score_sums, variance in candidates:
        if score_sums.dispersion < min(limit, MAX_DISPERSION * variance):
            probability = score_sums.bound_probability(variance, len(np.unique(row_weights)))
            if probability < FALSE_ALARM_RATE:
                return True
            if probability < SUPPORTING_PROBABILITY:
                cover_probability = cover_sums.bound_probability(null_variance)
                if cover_probability < FALSE_ALARM_RATE / probability / 100:
                    return True
    return False


def _propose_row_weights(
    leaves: _TestedLeaves, y: Targets, is_classifier: bool
) -> Iterator[PerRow]:
    """Yield equal weights, then the class weights that best solve the leaves' equations."""
    yield np.ones(len(y))
    labels, codes = np.unique(y, return_inverse=True)
    if is_classifier and 1 < len(labels) <= MAX_TREE_COUNT:
        scores = leaves.terms.scores
        sums = np.column_stack([leaves.sum_rows(scores * (y == label)) for label in labels])
        if np.isfinite(sums).all():
            class_weights = np.append(1, np.linalg.lstsq(sums[:, 1:], -sums[:, 0])[0])
            if (class_weights > 0).all():
                yield class_weights[codes]


def _select_leaves(terms: _RowTerms) -> _TestedLeaves:
    row_counts = np.bincount(terms.leaves.ravel(), terms.covers.ravel() > 0)
    indices = np.flatnonzero(row_counts >= MIN_LEAF_ROW_COUNT)
    return _TestedLeaves(terms, indices[:MAX_LEAF_COUNT])


def _compute_terms(
    booster: Booster, record: TrainingRecord, features: Features, y: Targets, trees: range
) -> _RowTerms:
    margins, round_size = np.tile(booster.bias, (len(y), 1)), int(booster.groups.max()) + 1
    first_index, per_tree = 0, []
    for tree, table in enumerate(booster.tables[: trees.stop]):
        if tree % round_size == 0:
            round_margins = margins.copy()
        nodes, group = _route_rows(table, features), int(booster.groups[tree])
        updates = table.value[nodes]
        margins[:, group : group + updates.shape[1]] += updates
        if tree in trees:
            equation = _LeafEquation(booster.link, record, round_margins, y, group)
            steps = updates / record.learning_rate
            fields = equation.evaluate(steps, record.get_covers(tree), nodes)
            per_tree.append((first_index + nodes, *fields))
            first_index += table.n_nodes
    return _RowTerms(*map(np.stack, zip(*per_tree, strict=True)))


class _LeafEquation(NamedTuple):
    """The estimating equation of one tree's leaves, at the margins of the earlier rounds."""

    link: str
    record: TrainingRecord
    margins: Margins
    y: Targets
    output: int

    def evaluate(
        self, steps: Float[np.ndarray, "rows width"], covers: np.ndarray, nodes: np.ndarray
    ) -> tuple[PerRow, ...]:
        """The last four fields of `_RowTerms`. `steps` are leaf values before the learning rate."""
        record, step, row_covers = self.record, steps[:, 0], covers[nodes]
        if record.loss == "quantile":
            residuals = self.y - self.margins[:, self.output]
            return row_covers, np.ones(len(step)), np.sign(residuals), np.sign(residuals - step)
        gradients, hessians = self._differentiate(self.margins)
        if record.loss is None:
            return row_covers, np.ones(len(step)), gradients, gradients * step
        weights = hessians if record.covers_are_hessians else np.ones(len(step))
        if record.is_converged:
            scores, hessians = self._differentiate(self.margins + steps)
            # The penalty only slows the steps, which converge where the Hessian dominates it.
            has_converged = np.bincount(nodes, hessians)[nodes] > record.l2_penalty / 2
            return row_covers * has_converged, weights, gradients, scores
        explained = hessians * step
        if self.link == "softmax" and steps.shape[1] > 1:  # One step moves all the classes.
            probabilities = scipy.special.softmax(self.margins, axis=1)
            explained = probabilities[:, 0] * (step - (probabilities * steps).sum(axis=1))
        penalty = record.l2_penalty * step + record.l1_penalty * np.sign(step)
        explained += np.where(row_covers > 0, penalty * weights / row_covers, 0)
        return row_covers, weights, gradients, gradients - explained

    def _differentiate(self, margins: Margins) -> tuple[PerRow, PerRow]:
        """Return the negative gradient of the loss, and the library's Hessian."""
        y, margin, scale = self.y, margins[:, self.output], self.record.hessian_scale
        if self.link not in ("exp", "softmax", "sigmoid", "binary"):
            return y - margin, np.ones(len(y))
        if self.link == "exp":
            mean, power = np.exp(margin), self.record.variance_power
            factor = mean ** (1 - power)
            return factor * (y - mean), scale * factor * ((power - 1) * y + (2 - power) * mean)
        if self.link == "softmax":
            y, mean = y == self.output, scipy.special.softmax(margins, axis=1)[:, self.output]
        else:
            mean = scipy.special.expit(margin)
        return y - mean, scale * mean * (1 - mean)


def _route_rows(table: TreeTable, features: Features) -> Int[np.ndarray, " rows"]:
    nodes, rows = np.zeros(len(features), int), np.arange(len(features))
    boundaries = table.category_boundaries
    while len(rows := rows[table.left[nodes[rows]] != NO_CHILD]):
        splits = nodes[rows]
        values = features[rows, table.feature[splits]].astype(float)
        goes_left = values <= table.threshold[splits]
        for split in boundaries.keys() & np.unique(splits).tolist() if boundaries else ():
            is_here = splits == split
            goes_left[is_here] = np.searchsorted(boundaries[split], values[is_here]) % 2 == 0
        goes_left = np.where(np.isnan(values), table.nan_goes_left[splits], goes_left)
        nodes[rows] = np.where(goes_left, table.left[splits], table.right[splits])
    return nodes
