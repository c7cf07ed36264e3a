"""Validates user input (arrays, data frames, labels, targets) and encodes it as numbers."""
