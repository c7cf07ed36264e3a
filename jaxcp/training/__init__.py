"""Trains a user's estimator, holds out rows, and calibrates a predictor on them."""
