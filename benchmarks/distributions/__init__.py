"""Accuracy of the intervals and predictive distributions of the default method."""
