"""Unwraps a user's estimator: pipelines, target transformers, fit parameters and input encoding."""
