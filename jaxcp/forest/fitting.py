"""Fits a scikit-learn forest so that every row, with its group, is out of bag for some trees.

scikit-learn samples single rows with probability proportional to weight, so it splits groups and
puts a heavy row in every tree. In those cases the trees are refitted on other bootstrap samples.
"""

import math

import numpy as np
from jaxtyping import Float, Int, UInt
from numpy.random import RandomState
from sklearn import config_context
from sklearn.base import clone, is_classifier
from sklearn.utils import check_random_state, compute_sample_weight
from sklearn.utils.parallel import Parallel, delayed

from jaxcp.data.frames import Table
from jaxcp.forest.influence import is_weighted_bootstrap
from jaxcp.models import bootstrap_counts
from jaxcp.models.bootstrap_counts import BootstrapCounts, read_bootstrap_counts, uses_samplers
from jaxcp.models.external import Estimator
from jaxcp.trees.readers.forest_reader import FOREST_TYPES

# A row of average weight is out of bag for 37% of the trees. Under 2% is too few to predict it.
# Excluding it from a tenth of the trees preserves nine tenths of its weight.
MIN_OUT_OF_BAG_RATE = 0.02
EXCLUSION_RATE = 0.1
# Fewer trees give too coarse a score: with 2, a rare class lost 0.4 points of coverage at 95%.
MIN_EXCLUSION_COUNT = 10

Weights = Float[np.ndarray, " rows"]
Groups = Int[np.ndarray, " rows"]
Counts = UInt[np.ndarray, "trees rows"]


def has_out_of_bag_rows(model: Estimator) -> bool:
    """Whether each tree of the forest is fitted on only a sample of the rows."""
    if uses_samplers(model):
        draws_every_class = model.replacement and model.sampling_strategy == "all"
        return bool(isinstance(model, FOREST_TYPES) and draws_every_class and not model.bootstrap)
    if isinstance(model, FOREST_TYPES):
        return bool(model.bootstrap)
    return bool(model.bootstrap or model.max_samples not in (None, 1.0))


def fit_forest(
    model: Estimator, X: Table, y: np.ndarray, weights: Weights | None, groups: Groups
) -> None:
    """Fit the forest in place. Where possible, the result is identical to that of `model.fit`."""
    is_grouped = len(np.unique(groups)) < len(groups)
    class_weight = getattr(model, "class_weight", None)
    is_weighted = class_weight is not None or (weights is not None and np.ptp(weights) > 0)
    if uses_samplers(model) or not has_out_of_bag_rows(model) or not (is_grouped or is_weighted):
        return _fit_unmodified(model, X, y, weights)

    # A clone without splits cheaply yields the seeds, bootstrap samples and features of the fit.
    template = clone(model).set_params(oob_score=False)
    if isinstance(model, FOREST_TYPES):  # Bagging lacks this parameter, so it grows full trees.
        template.set_params(min_samples_split=len(y) + 1)
    _fit_unmodified(template, X, y, weights)
    counts = read_bootstrap_counts(template, weights).counts
    assert counts is not None
    generator = check_random_state(template.estimators_[0].random_state)
    min_tree_count = max(1, int(MIN_OUT_OF_BAG_RATE * len(counts)))
    if is_grouped:
        fraction = len(template.estimators_samples_[0]) / len(y)
        bootstrap = _sample_groups(groups, fraction, model, generator)
        row_weights = np.ones(len(y)) if weights is None else weights
        if class_weight not in (None, "balanced_subsample"):  # The latter differs for each tree.
            row_weights = row_weights * compute_sample_weight(class_weight, y)
    elif (counts == 0).sum(axis=0).min() < min_tree_count and _samples_by_weight(template, counts):
        bootstrap, row_weights = _exclude_heavy_rows(counts, generator), np.ones(len(y))
    else:
        _fit_unmodified(model, X, y, weights)
        bootstrap = read_bootstrap_counts(model, weights)
        return bootstrap_counts.record_bootstrap_counts(model.estimators_, bootstrap)
    _refit_trees(model, template, X, y, bootstrap, row_weights)


def _fit_unmodified(model: Estimator, X: Table, y: np.ndarray, weights: Weights | None) -> None:
    # With metadata routing enabled, Bagging requires its trees to request `sample_weight`.
    with config_context(enable_metadata_routing=False):
        model.fit(X, y, **({} if weights is None else {"sample_weight": weights}))


def _samples_by_weight(template: Estimator, counts: Counts) -> bool:
    """Whether weights were sampling probabilities. Before scikit-learn 1.9, the trees got them."""
    root_weight = template.estimators_[0].tree_.weighted_n_node_samples[0]
    balances_each_tree = getattr(template, "class_weight", None) == "balanced_subsample"
    is_balanced_by_sampling = balances_each_tree and is_weighted_bootstrap(counts)
    return bool(root_weight == counts[0].sum() or is_balanced_by_sampling)


def _sample_groups(
    groups: Groups, fraction: float, model: Estimator, generator: RandomState
) -> BootstrapCounts:
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_count = len(first_rows)
    sample_size, n_trees = max(1, round(fraction * group_count)), model.n_estimators
    samples = (generator.choice(group_count, sample_size, model.bootstrap) for _ in range(n_trees))
    counts = np.array([np.bincount(sample, minlength=group_count) for sample in samples])
    counts = counts.astype(np.min_scalar_type(counts.max()))
    return BootstrapCounts(counts[:, group_indices], first_rows)


def _exclude_heavy_rows(counts: Counts, generator: RandomState) -> BootstrapCounts:
    """Remove each row from random trees until it is out of bag for enough of them."""
    new_counts = counts.copy()
    typical_count = len(counts) / math.e
    required_count = max(EXCLUSION_RATE * len(counts), min(MIN_EXCLUSION_COUNT, typical_count))
    deficits = np.ceil(required_count).astype(int) - (counts == 0).sum(axis=0)
    for row in np.flatnonzero(deficits > 0):
        trees = generator.choice(np.flatnonzero(counts[:, row]), deficits[row], replace=False)
        new_counts[trees, row] = 0
    return BootstrapCounts(new_counts)


def _refit_trees(
    model: Estimator,
    template: Estimator,
    X: Table,
    y: np.ndarray,
    bootstrap: BootstrapCounts,
    row_weights: Weights,
) -> None:
    """Fit the trees of `template` on the `bootstrap` counts, and store them in `model`."""
    assert bootstrap.counts is not None
    counts = bootstrap.counts * (row_weights > 0)
    # Every tree needs at least one row.
    counts[~counts.any(axis=1)] = row_weights > 0
    targets = np.searchsorted(template.classes_, y) if is_classifier(model) else y
    columns = getattr(template, "estimators_features_", [slice(None)] * len(counts))

    def fit_tree(index: int) -> Estimator:
        weights = counts[index] * row_weights
        if getattr(model, "class_weight", None) == "balanced_subsample":
            sample = np.repeat(np.arange(len(y)), counts[index])
            weights *= compute_sample_weight("balanced", targets, indices=sample)
        tree = clone(template.estimators_[index])
        if isinstance(model, FOREST_TYPES):
            tree.set_params(min_samples_split=model.min_samples_split)
        return tree.fit(X[:, columns[index]], targets, sample_weight=weights)

    trees = Parallel(model.n_jobs, prefer="threads")(map(delayed(fit_tree), range(len(counts))))
    bootstrap_counts.record_bootstrap_counts(trees, bootstrap._replace(counts=counts))
    parameters = model.get_params()
    attributes = {name: value for name, value in vars(template).items() if name not in parameters}
    model.__dict__.update(attributes, estimators_=trees)
