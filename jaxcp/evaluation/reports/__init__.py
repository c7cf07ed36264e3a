"""Diagnostics of a model on held-out rows, and their HTML report."""
