"""The schema of the models, and of the standard errors' reference rows."""

from typing import Any

import numpy as np

from jaxcp.data.columns import Columns
from jaxcp.data.labels import DecisionThreshold
from jaxcp.data.target_scale import PiecewiseLinearTransform, TargetScale
from jaxcp.forest.standard_errors import PriorSettings, ReferenceSummary, VarianceRatioPrior
from jaxcp.models.base import Model
from jaxcp.models.boosted import LINKS, BoostedTrees
from jaxcp.models.ensembles import FoldEnsemble, QuantileEnsemble
from jaxcp.models.external import ExternalModel, StoredPredictionModel
from jaxcp.models.forest import Forest
from jaxcp.runtime.arrays import pad_rows
from jaxcp.storage.schema.inputs import (
    CASTING,
    ENCODER_FIELDS,
    FEATURE_COUNT,
    FEATURE_COUNT_ERROR,
    build_encoder,
    serialize_encoder,
)
from jaxcp.storage.specs import (
    SCALAR,
    ArraySpec,
    Axes,
    Document,
    FloatArray,
    LabelSpec,
    ListOf,
    MapOf,
    OneOf,
    OptionalSpec,
    Record,
    ScalarSpec,
    Scoped,
    Spec,
    require,
)
from jaxcp.training.wrappers.input_encoder import InputEncoder, ModelWithEncoder
from jaxcp.trees.boosted_packing import UnpaddedBinEdges, UnpaddedEnsemble
from jaxcp.trees.booster import CategoricalFeature, InputSignature
from jaxcp.trees.packing import (
    count_leaves,
    get_padded_leaf_count,
    get_unpadded_nodes,
    make_trees_from_nodes,
    validate_trees,
)


def _is_increasing(transform: PiecewiseLinearTransform) -> bool:
    steps = np.diff([transform.targets, transform.transformed])
    return bool(steps.size and (steps >= 0).all() and (transform.slopes > 0).all())


def _build_forest(n_features: int, nodes: np.ndarray, roots: np.ndarray, **fields: Any) -> Forest:
    values = fields["leaf_values"]
    validate_trees(nodes, roots, n_features, len(values))
    require(values.size, "the leaves have no values")
    for name, fill in (("leaf_values", values[0]), ("leaf_nodes", 0), ("leaf_sizes", 0)):
        fields[name] = pad_rows(fields[name], get_padded_leaf_count(len(values)), fill)
    draw_counts, group_rows = fields["in_bag"], fields["bootstrap_groups"]
    if group_rows is not None:
        row_count = 0 if draw_counts is None else draw_counts.shape[1]
        is_in_range = ((group_rows >= 0) & (group_rows < row_count)).all()
        require(draw_counts is not None and is_in_range, "a group's first row does not exist")
    return Forest(trees=make_trees_from_nodes(nodes, roots, n_features), **fields)


def _serialize_forest(forest: Forest) -> dict[str, Any]:
    leaf_count = count_leaves(forest.trees)
    names = "leaf_values", "leaf_nodes", "leaf_sizes"
    leaves = {name: np.asarray(getattr(forest, name))[:leaf_count] for name in names}
    return leaves | {"nodes": get_unpadded_nodes(forest.trees)}


def _build_boosted(
    bin_edges: UnpaddedBinEdges, ensemble: UnpaddedEnsemble, **fields: Any
) -> BoostedTrees:
    bin_edges.validate(fields["signature"].n_features)
    ensemble.validate(bin_edges)
    trees = BoostedTrees(bin_edges=bin_edges.pad(), ensemble=ensemble.pad(bin_edges), **fields)
    require(trees.link in LINKS, "the link is unknown")
    require(len(trees.bias) == trees.ensemble.n_sums, "the trees do not match the outputs")
    require(trees.link != "binary" or len(trees.bias) == 1, "the trees do not match the classes")
    return trees


def _build_signature(**fields: Any) -> InputSignature:
    features = [column.feature or 0 for column in fields["categorical_features"]]
    require(max(features, default=0) < fields["n_features"], "a column is malformed")
    return InputSignature(**fields)


def _build_stored(**fields: Any) -> StoredPredictionModel:
    indices = fields["column_indices"]
    is_in_range = indices and max(indices) < fields["n_features"]
    require(is_in_range, "a stored prediction's column does not exist")
    return StoredPredictionModel(**fields)


def _build_quantiles(members: tuple[Model, ...], target_scale: TargetScale) -> QuantileEnsemble:
    require(members, "the model has no members")
    return QuantileEnsemble.from_members(members, target_scale)


def _build_folds(
    members: tuple[Model, ...], target_scale: TargetScale, columns: np.ndarray | None
) -> FoldEnsemble:
    output_counts = np.array([member.n_outputs for member in members])
    require(members, "the model has no members")
    if columns is None:
        require(np.ptp(output_counts) == 0, "the folds have different outputs")
    else:
        is_in_range = (columns >= 0) & (columns <= output_counts[:, None])
        require(columns.size and is_in_range.all(), "the classes do not match the folds' outputs")
    return FoldEnsemble.from_members(members, target_scale, columns=columns)


def build_model_encoder(model: Model, columns: Columns, conversion: dict | None) -> InputEncoder:
    encoder = build_encoder(columns, conversion)
    if model.fallback_reason:  # Its members read the user's columns.
        require(conversion and encoder.preprocessor is None, FEATURE_COUNT_ERROR)
    else:
        count, expected = encoder.feature_count, model.n_features
        message = f"the columns give {count} features, where {expected} are expected"
        require(encoder.encoding and count == expected, message)
    return encoder


def _build_bound_model(model: Model, target_scale: TargetScale, **fields: Any) -> Model:
    return ModelWithEncoder(build_model_encoder(model, **fields), model).to_external(target_scale)


def _serialize_bound_model(external: ExternalModel) -> dict[str, Any]:
    assert isinstance(external.predict, ModelWithEncoder)
    return serialize_encoder(external.predict.encoder) | {"model": external.predict.model}


PIECEWISE_TRANSFORM = Record(
    {
        "targets": ArraySpec(np.float64, "warp_knots"),
        "warped as transformed": ArraySpec(np.float64, "warp_knots"),
        "slopes": ArraySpec(np.float64, "2"),
    },
    PiecewiseLinearTransform,
    checks={"the target's transformation is not increasing": _is_increasing},
)

TARGET_SCALE = Record(
    {
        "origin": ArraySpec(np.float64, ""),
        "unit": ArraySpec(np.float64, ""),
        "warp as transform": OptionalSpec(PIECEWISE_TRANSFORM),
    },
    TargetScale,
    checks={"the target's unit is not positive": lambda scale: scale.unit > 0},
)

DECISION_THRESHOLD = Record(
    {"label": LabelSpec(), "least as threshold": ScalarSpec(float)}, DecisionThreshold
)

FOREST = Record(
    {
        "n_features": FEATURE_COUNT,
        "nodes": ArraySpec(np.uint32, "nodes 2"),
        "roots as trees.roots": ArraySpec(np.uint32, "members"),
        "leaf_values": FloatArray("leaves outputs"),
        "leaf_nodes": ArraySpec(np.int32, "leaves"),
        "leaf_sizes": ArraySpec(np.int32, "leaves"),
        "in_bag": OptionalSpec(ArraySpec(np.unsignedinteger, "members training_rows")),
        "drawn_units as bootstrap_groups": OptionalSpec(ArraySpec(np.int64, "groups")),
        "target_scale": TARGET_SCALE,
        "feature_names": OptionalSpec(ListOf(ScalarSpec(str), axis="features")),
        "is_classifier": ScalarSpec(bool),
        "with_replacement": ScalarSpec(bool),
    },
    _build_forest,
    _serialize_forest,
)

BIN_EDGES = Record(
    {
        "features": ArraySpec(np.int32, "used"),
        "starts": ArraySpec(np.int32, "used_and_one"),
        "edges": ArraySpec(np.float64, "cells", finite=False),
    },
    UnpaddedBinEdges,
)

PACKED_ENSEMBLE = Record(
    {
        "splits": ArraySpec(np.int32, "splits 6"),
        "tree_starts": ArraySpec(np.int32, "trees_and_one"),
        "leaf_values": FloatArray("width leaves"),
        "flips as category_boundaries": ArraySpec(np.int32, "flips"),
        "set_starts": ArraySpec(np.int32, "sets_and_one"),
        "groups as group_count": ScalarSpec(int, 1),
    },
    UnpaddedEnsemble,
)

CATEGORICAL_FEATURE = Record(
    {
        "feature": OptionalSpec(ScalarSpec(int, 0)),
        "levels": OptionalSpec(ListOf(ScalarSpec(str))),
        "is_inferred": ScalarSpec(bool),
        "may_be_truncated": ScalarSpec(bool),
    },
    CategoricalFeature,
    defaults={"is_inferred": False, "may_be_truncated": False},
)

SIGNATURE = Record(
    {
        "n_features": FEATURE_COUNT,
        "names": OptionalSpec(ListOf(ScalarSpec(str), axis="features")),
        "casting": CASTING,
        "labels as categorical_features": ListOf(CATEGORICAL_FEATURE),
    },
    _build_signature,
)

BOOSTED = Record(
    {
        "signature": SIGNATURE,
        "grid as bin_edges": BIN_EDGES,
        "rounds as ensemble": PACKED_ENSEMBLE,
        "step as sum_scale": SCALAR,
        "bias": FloatArray("sums"),
        "target_scale": TARGET_SCALE,
        "link": ScalarSpec(str),
        "classes": OptionalSpec(ListOf(LabelSpec())),
        "gives_quantiles": ScalarSpec(bool),
    },
    _build_boosted,
    lambda trees: {
        "bin_edges": UnpaddedBinEdges.from_padded(trees.bin_edges),
        "ensemble": UnpaddedEnsemble.from_padded(trees.ensemble),
    },
)

STORED = Record(
    {
        "n_features": FEATURE_COUNT,
        "places as column_indices": ListOf(ScalarSpec(int, 0)),
        "target_scale": TARGET_SCALE,
        "is_classifier": ScalarSpec(bool),
    },
    _build_stored,
)

SINGLE_MODELS: dict[str, tuple[type, Record]] = {
    "forest": (Forest, FOREST),
    "boosted": (BoostedTrees, BOOSTED),
    "stored": (StoredPredictionModel, STORED),
}


def _make_members_spec(kinds: dict[str, tuple[type, Record]], axis: str | None = None) -> ListOf:
    """Return the spec of an ensemble's members, which share only the axis "features"."""
    return ListOf(Scoped(OneOf(kinds), shared=("features",)), axis)


def _add_quantiles(kinds: dict[str, tuple[type, Record]]) -> dict[str, tuple[type, Record]]:
    fields = {"members": _make_members_spec(kinds), "target_scale": TARGET_SCALE}
    return kinds | {"quantiles": (QuantileEnsemble, Record(fields, _build_quantiles))}


# A member of an ensemble that has its own pipeline steps or target transformer.
BOUND_MODEL = Record(
    {key: Scoped(spec) for key, spec in ENCODER_FIELDS.items()}
    | {"model": Scoped(OneOf(_add_quantiles(SINGLE_MODELS))), "target_scale": TARGET_SCALE},
    _build_bound_model,
    _serialize_bound_model,
)

FOLD_MODELS = _add_quantiles(SINGLE_MODELS | {"bound": (ExternalModel, BOUND_MODEL)})

FOLDS = Record(
    {
        "members": _make_members_spec(FOLD_MODELS, axis="members"),
        "target_scale": TARGET_SCALE,
        "columns": OptionalSpec(ArraySpec(np.int32, "members outputs")),
    },
    _build_folds,
)

MODEL = OneOf(FOLD_MODELS | {"folds": (FoldEnsemble, FOLDS)})

REFERENCE_ROWS = FloatArray("reference_rows features", finite=False)
RATIO_PRIOR = Record(
    dict.fromkeys(("ratio", "pair_noise", "noise_per_ratio", "shape"), SCALAR),
    VarianceRatioPrior,
    checks={"a prior of the standard errors is negative": lambda prior: min(prior) >= 0},
)
RELEASED_PRIOR_SETTINGS = {
    "shape": 3.0,
    "default_fraction": 0.05,
    "min_row_count": 16,
    "max_row_count": 1024,
    "max_value_count": 2**23,
    "neighbor_count": 10,
    "tree_count": 16,
}
PRIOR_SETTINGS = Record(
    {key: ScalarSpec(type(value), 1e-6, 2**30) for key, value in RELEASED_PRIOR_SETTINGS.items()},
    PriorSettings,
)
REFERENCE_SUMMARY = Record({"priors": MapOf(RATIO_PRIOR)}, ReferenceSummary)


class ReferenceSpec(Spec):
    """An array of rows or a `ReferenceSummary`. Released files store the array without a `kind`."""

    def write(self, value: Any) -> Document:
        is_summary = isinstance(value, ReferenceSummary)
        return (REFERENCE_SUMMARY if is_summary else REFERENCE_ROWS).write(value)

    def read(self, document: Document, path: str, axes: Axes) -> Any:
        spec = REFERENCE_SUMMARY if isinstance(document, dict) else REFERENCE_ROWS
        return spec.read(document, path, axes)
