"""The public import path of `Predictor`."""

from jaxcp.predictors.predictor import Predictor

__all__ = ["Predictor"]
