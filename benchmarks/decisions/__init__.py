"""Validity, power and speed of the decision methods."""
