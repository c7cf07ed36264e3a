"""Exports the fitted steps of a scikit-learn pipeline to arrays, and applies those arrays."""
