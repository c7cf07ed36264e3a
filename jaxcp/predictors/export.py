"""Exports a predictor as a program that runs without jaxcp."""

import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import PyTree

from jaxcp.conformal.ranks import Confidence
from jaxcp.predictors.base import CalibratedPredictor
from jaxcp.predictors.joint_predictor import JointPredictor
from jaxcp.runtime.batching.sharding import disable_user_mesh
from jaxcp.runtime.devices import check_not_forked
from jaxcp.runtime.dispatch import backend


def export(
    predictor: object,
    confidence: Confidence = 0.9,
    platforms: Sequence[str] = ("cpu", "cuda"),
    *,
    answer: str | None = None,
) -> jax.export.Exported:
    """Export one method of a `predictor_` with a compiled model as a `jax.export` program.

    Args:
        predictor: the `predictor_` of a fitted estimator.
        confidence: the level of the intervals or sets; for `"quantiles"`, their levels.
        platforms: the platforms that the program is lowered for.
        answer: the name of one of the predictor's methods. None is `"interval"`, or
            `"predict_set"` for a classifier.

    Returns:
        A program for any number of rows. It takes float32 rows; then, for a regressor's `"cdf"`
        and `"p_values"`, float32 candidate targets; then int32 labels, if the output depends on
        categories. Its `serialize()` gives bytes for `jax.export.deserialize`.

    Example:
        >>> import jaxcp
        >>> from sklearn.datasets import make_friedman1
        >>> from sklearn.ensemble import RandomForestRegressor
        >>> X, y = make_friedman1(200, random_state=0)
        >>> model = jaxcp.ConformalRegressor(RandomForestRegressor(30), method="absolute").fit(X, y)
        >>> program = export(model.predictor_, [0.1, 0.5, 0.9], answer="quantiles")
        >>> program.call(np.float32(X[:5])).shape
        (5, 3)
    """
    if isinstance(predictor, JointPredictor):
        raise TypeError(
            "A program predicts one target. Export the predictor_ of each of model.regressors_, at "
            "the confidence that model.confidence_for_each_target gives."
        )
    if not isinstance(predictor, CalibratedPredictor):
        raise TypeError("Only the predictor_ of a fitted estimator can be exported. Pass that.")
    name = predictor.exportable_methods[0] if answer is None else answer
    if name not in predictor.exportable_methods:
        raise ValueError(f"answer is {answer!r}. Pass one of {list(predictor.exportable_methods)}.")
    method = getattr(predictor, name)
    parameters = inspect.signature(method).parameters
    static_arguments = {key: confidence for key in ("confidence", "levels") if key in parameters}
    feature_count = predictor.forest.require_feature_count()
    row_specs = {"X": jax.ShapeDtypeStruct((feature_count,), jnp.float32)}
    if "y" in parameters:
        row_specs["y"] = jax.ShapeDtypeStruct((), jnp.float32)
    if "categories" in parameters and predictor.labels:
        row_specs["categories"] = jax.ShapeDtypeStruct((), jnp.int32)

    def call_method(*arrays: jax.Array) -> jax.Array:
        return method(**dict(zip(row_specs, arrays, strict=True)), **static_arguments)

    row_axis = np.ndim(confidence) if "confidence" in parameters else 0
    return export_rowwise(call_method, list(row_specs.values()), platforms, row_axis)


def export_rowwise(
    function: Callable[..., PyTree],
    row_specs: Sequence[jax.ShapeDtypeStruct],
    platforms: Sequence[str],
    axis: int = 0,
) -> "jax.export.Exported":
    """Export `function(*arrays)` for any number of rows, with or without 64-bit mode.

    `row_specs` describe one row of each array, and `axis` is the row axis of the results.
    """

    def call_with_padding_row(*arrays: jax.Array) -> PyTree:
        padded = [jnp.pad(array, [(0, 1)] + [(0, 0)] * (array.ndim - 1)) for array in arrays]
        results = function(*padded)
        return jax.tree.map(lambda array: lax.slice_in_dim(array, 0, -1, axis=axis), results)

    check_not_forked()
    # A symbolic dimension is at least 1, so it includes a padding row to allow empty inputs.
    (row_count,) = jax.export.symbolic_shape("padded_rows - 1")
    arrays = [jax.ShapeDtypeStruct((row_count, *spec.shape), spec.dtype) for spec in row_specs]
    with backend("jax"), jax.enable_x64(False), disable_user_mesh():
        return jax.export.export(jax.jit(call_with_padding_row), platforms=platforms)(*arrays)
