"""Correctness checks and timings of the public calls on a GPU."""
