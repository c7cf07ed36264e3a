"""Decisions from a calibrated predictor: selection, risk control and Venn-Abers probabilities."""
