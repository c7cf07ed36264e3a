"""The public import path of `SetPredictor`."""

from jaxcp.predictors.set_predictor import SetPredictor

__all__ = ["SetPredictor"]
