"""Calibrators, which convert calibration scores into thresholds and p-values."""
