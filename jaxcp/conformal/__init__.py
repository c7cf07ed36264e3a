"""Ranks, scorers, calibrators and Mondrian partitions. Independent of the model type."""
