"""Predictors combine a model, a rule, a scorer and a calibrator in one pytree."""
