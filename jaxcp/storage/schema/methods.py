"""The schema of the fitted methods, with every constant that their predictions use."""

from typing import Any

import jax
import numpy as np

from jaxcp.kernels.neighbors import MAX_NEIGHBORS, NeighborIndex
from jaxcp.kernels.order_statistics import LeafContents
from jaxcp.methods.absolute import AbsoluteRule
from jaxcp.methods.adaptive.correction_variance import CorrectionVariance
from jaxcp.methods.adaptive.covariates import CovariateOffsets, Covariates
from jaxcp.methods.adaptive.extrapolation import TrainingRange
from jaxcp.methods.adaptive.kernel_ridge import KernelRidge
from jaxcp.methods.adaptive.meta_features import MetaFeatureModel, ResidualBooster
from jaxcp.methods.adaptive.method import AdaptiveRule
from jaxcp.methods.adaptive.mixture_regression import MixtureRegression
from jaxcp.methods.base import Rule
from jaxcp.methods.fitting.column_subset import ColumnSubsetRule
from jaxcp.methods.fitting.neighborhood import Neighborhood
from jaxcp.methods.fitting.standardizer import Standardizer
from jaxcp.methods.knn import KNNRule
from jaxcp.methods.linear import LinearRule
from jaxcp.methods.model_quantiles import ModelQuantilesRule
from jaxcp.methods.quantile import QuantileRule, QuantileSmoothing
from jaxcp.methods.spread import SpreadRule
from jaxcp.storage.migration.version_1_rules import (
    Version1Covariates,
    Version1Margins,
    Version1MetaFeatureModel,
    Version1Smoothing,
    make_unbounded_range,
)
from jaxcp.storage.schema.models import BOOSTED
from jaxcp.storage.specs import (
    MAX_STORED_VALUE,
    SCALAR,
    ArraySpec,
    FloatArray,
    ListOf,
    OneOf,
    OptionalSpec,
    Record,
    ScalarSpec,
    Scoped,
    Spec,
    require,
)

CONSTANT = ScalarSpec(float, 0, MAX_STORED_VALUE)
NEIGHBOR_COUNT = ScalarSpec(int, 1, MAX_NEIGHBORS)


def _make_standardizer_record(axis: str) -> Record:
    # A feature may have any finite float32 value, since `limit` clips the standardized result.
    unbounded = FloatArray(axis, finite=False)

    def build(mean: np.ndarray, weight: np.ndarray, limit: float) -> Standardizer:
        require(np.isfinite([mean, weight]).all(), "a feature's scale is not finite")
        return Standardizer(mean, weight, limit)

    return Record({"mean": unbounded, "weight": unbounded, "limit": CONSTANT}, build)


def _build_neighborhood(
    standardizer: Standardizer, axes: np.ndarray | None, references: np.ndarray
) -> Neighborhood:
    has_all_features = references.shape[1] == len(standardizer.mean)
    require(axes is not None or has_all_features, "the references have the wrong feature count")
    return Neighborhood(standardizer, axes, NeighborIndex.build(references))


def _strip_padding(table: Any, neighborhood: Neighborhood) -> np.ndarray:
    return np.asarray(table)[: int(neighborhood.index.size)]


def _serialize_neighborhood(neighborhood: Neighborhood) -> dict[str, np.ndarray]:
    on_host = jax.tree.map(np.asarray, neighborhood.index)
    return {"references": _strip_padding(on_host.restore_order().references, neighborhood)}


def _build_knn(neighborhood: Neighborhood, errors: np.ndarray, **fields: Any) -> KNNRule:
    require(1 <= fields["k"] <= fields["max_k"], "k is out of range")
    return KNNRule(neighborhood, neighborhood.pad_to_capacity(errors), **fields)


def _build_meta_feature_model(**fields: Any) -> MetaFeatureModel:
    has_booster = fields["residual_booster"] is not None
    model = (MetaFeatureModel if has_booster else Version1MetaFeatureModel)(**fields)
    require(model.ridge.centres.size, "the smooth model is empty")
    require(len(model.ridge.offset) == 1 + has_booster, "the smooth model has the wrong outputs")
    return model.map_reference_arrays(model.neighborhood.pad_to_capacity)


def _serialize_meta_feature_model(model: MetaFeatureModel) -> dict[str, Any]:
    return vars(model.map_reference_arrays(lambda table: _strip_padding(table, model.neighborhood)))


def _build_adaptive(**fields: Any) -> AdaptiveRule:
    model = fields["meta_feature_model"]
    if isinstance(model, Version1MetaFeatureModel):
        fields["covariates"] = Version1Covariates(**vars(fields["covariates"]))
    if fields["training_range"] is None:
        fields["training_range"] = make_unbounded_range(len(model.neighborhood.standardizer.mean))
    rule = AdaptiveRule(**fields)
    covariates, distribution = rule.covariates, rule.distribution
    input_count = covariates.count_distribution_inputs(model.neighborhood.index.n_features)
    input_axis = 0 if isinstance(distribution, Version1Margins) else 1
    require(
        len(covariates.knots) > 1
        and len(rule.correction_weights) == covariates.count_correction_inputs()
        and len(distribution.standardizer.mean) == input_count
        and distribution.weights.shape[input_axis] == input_count + 1,
        "the adaptive method's weights do not match its signals",
    )
    return rule


def _build_mixture_regression(**fields: Any) -> MixtureRegression:
    component_count, remainder = divmod(len(fields["weights"]) - 2, 3)
    is_valid = component_count > 0 and not remainder
    require(is_valid, "the mixture's weights do not match its components")
    require(fields["unit"] > 0 and fields["min_scale"] > 0, "a scale is not positive")
    return MixtureRegression(**fields)


def _build_column_subset(rule: Rule, columns: np.ndarray) -> ColumnSubsetRule:
    if isinstance(rule, AdaptiveRule):
        feature_count = len(rule.meta_feature_model.neighborhood.standardizer.mean)
        require(len(columns) == feature_count, "the method reads other columns than it is given")
    return ColumnSubsetRule(rule, columns)


def _build_quantile(
    sorted_targets: np.ndarray, grid: tuple, smoothing: QuantileSmoothing | None, **fields: Any
) -> QuantileRule:
    require(grid, "the quantile method has no levels")
    smoothing = smoothing or Version1Smoothing.create()
    contents = LeafContents.from_ranks(n_ranks=len(sorted_targets), **fields)
    return QuantileRule.from_leaf_contents(contents, sorted_targets, grid, smoothing)


def _serialize_quantile(rule: QuantileRule) -> dict[str, Any]:
    contents = rule.contents.remove_padding()
    return contents._asdict() | {
        "sorted_targets": np.asarray(rule.sorted_targets)[: contents.n_ranks],
        "smoothing": None if isinstance(rule.smoothing, Version1Smoothing) else rule.smoothing,
    }


NEIGHBORHOOD = Record(
    {
        "standardizer": _make_standardizer_record("features"),
        "axes": OptionalSpec(FloatArray("features coordinates")),
        "references": FloatArray("references coordinates"),
    },
    _build_neighborhood,
    _serialize_neighborhood,
)

_BETA_FIELDS: dict[str, Spec] = {"beta": SCALAR, "target_range": SCALAR}

LINEAR = Record(
    {
        "standardizer": _make_standardizer_record("features"),
        "weights": FloatArray("features"),
        "bias": SCALAR,
        "ceiling as max_log_error": SCALAR,
        **_BETA_FIELDS,
    },
    LinearRule,
)

KNN = Record(
    {
        "neighborhood": NEIGHBORHOOD,
        "errors": FloatArray("references", finite=False),
        **_BETA_FIELDS,
        "factor": SCALAR,
        "k": ArraySpec(np.int32, ""),
        "largest_k as max_k": NEIGHBOR_COUNT,
        "distance_offset": CONSTANT,
    },
    _build_knn,
    lambda rule: {"errors": _strip_padding(rule.errors, rule.neighborhood)},
)

SMOOTHING = Record(
    {
        "narrowest as min_scale": SCALAR,
        "censored as censoring_bounds": FloatArray("2", finite=False),
        "levels": ListOf(ScalarSpec(float, 0, 1)),
        "share as gap_fraction": CONSTANT,
        "beyond as censored_offset": CONSTANT,
    },
    QuantileSmoothing,
    checks={
        "the distribution has no shape": lambda value: len(value.levels) > 1 and value.min_scale > 0
    },
)

QUANTILE = Record(
    {
        "ranks": ArraySpec(np.int32, "draws"),
        "starts": ArraySpec(np.int32, "leaves_and_one"),
        "weights": OptionalSpec(FloatArray("ranks")),
        "sorted_targets": FloatArray("ranks"),
        "grid": ListOf(ScalarSpec(float, 0, 1)),
        "smoothing": OptionalSpec(SMOOTHING),
    },
    _build_quantile,
    _serialize_quantile,
)

KERNEL_RIDGE = Record(
    {
        "projection": FloatArray("features directions"),
        "centres": FloatArray("directions centres"),
        "weights": FloatArray("centres smooth_outputs"),
        "slopes": FloatArray("directions smooth_outputs"),
        "offset": FloatArray("smooth_outputs"),
    },
    KernelRidge,
)

RESIDUAL_BOOSTER = Record(
    {"boosted": Scoped(BOOSTED, shared=("features",)), "at_references": FloatArray("references")},
    ResidualBooster,
)

META_FEATURE_MODEL = Record(
    {
        "neighborhood": NEIGHBORHOOD,
        "smooth as ridge": KERNEL_RIDGE,
        "remainder as residual_booster": OptionalSpec(RESIDUAL_BOOSTER),
        "targets": FloatArray("references"),
        "residuals": FloatArray("references"),
        "k": NEIGHBOR_COUNT,
        "negligible_spread as spread_tolerance": CONSTANT,
    },
    _build_meta_feature_model,
    _serialize_meta_feature_model,
)

_OFFSET_KEYS = "squared_distance", "distance", "closeness", "error", "disagreement", "spread"
OFFSETS = Record(dict.fromkeys(_OFFSET_KEYS, CONSTANT), CovariateOffsets)

COVARIATES = Record(
    {
        "knots": FloatArray("knots"),
        "typical_spread": SCALAR,
        "typical_error": SCALAR,
        "nearest_few as near_neighbor_count": NEIGHBOR_COUNT,
        "offsets": OFFSETS,
    },
    Covariates,
)

_DISTRIBUTION_FIELDS: dict[str, Spec] = {
    "standardizer": _make_standardizer_record("signals"),
    "unit": SCALAR,
    "narrowest as min_scale": CONSTANT,
    "largest_exponent as max_exponent": CONSTANT,
}
MARGINS = Record(
    _DISTRIBUTION_FIELDS | {"weights": FloatArray("signals_and_one 2")}, Version1Margins
)
MIXTURE_REGRESSION = Record(
    _DISTRIBUTION_FIELDS | {"weights": FloatArray("parameters signals_and_one"), "floor": SCALAR},
    _build_mixture_regression,
)

DISTRIBUTION = OneOf(
    {"mixture": (MixtureRegression, MIXTURE_REGRESSION), "margins": (Version1Margins, MARGINS)}
)

CORRECTION_VARIANCE = Record(
    dict.fromkeys(
        ("forest_share as forest_sensitivity", "scale_share as scale_fraction", "correlation"),
        SCALAR,
    ),
    CorrectionVariance,
)

TRAINING_RANGE = Record(
    {
        "standardizer": _make_standardizer_record("features"),
        "bounds": FloatArray("2 features"),
        "fade_rates": FloatArray("2 features"),
        "slopes": FloatArray("features"),
        "intercept": SCALAR,
        "model_error": SCALAR,
    },
    TrainingRange,
)

ADAPTIVE = Record(
    {
        "signal_model as meta_feature_model": META_FEATURE_MODEL,
        "covariates": COVARIATES,
        "correction_weights": FloatArray("corrections"),
        "largest_correction as max_correction": SCALAR,
        "shape as distribution": DISTRIBUTION,
        "stability as correction_variance": OptionalSpec(CORRECTION_VARIANCE),
        "recenter": ScalarSpec(bool),
        "training_range": OptionalSpec(TRAINING_RANGE),
    },
    _build_adaptive,
    defaults={"training_range": None},
)

COLUMN_SUBSET_METHODS: dict[str, tuple[type, Record]] = {
    "absolute": (AbsoluteRule, Record({}, AbsoluteRule)),
    "adaptive": (AdaptiveRule, ADAPTIVE),
}

COLUMN_SUBSET = Record(
    {"rule": Scoped(OneOf(COLUMN_SUBSET_METHODS)), "columns": ArraySpec(np.int32, "read_features")},
    _build_column_subset,
)

FITTED_METHOD = OneOf(
    {
        **COLUMN_SUBSET_METHODS,
        "knn": (KNNRule, KNN),
        "linear": (LinearRule, LINEAR),
        "quantile": (QuantileRule, QUANTILE),
        "spread": (SpreadRule, Record(_BETA_FIELDS, SpreadRule)),
        "own quantiles": (ModelQuantilesRule, Record({}, ModelQuantilesRule)),
        "on columns": (ColumnSubsetRule, COLUMN_SUBSET),
    }
)
