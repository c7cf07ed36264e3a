"""Caches compiled XLA programs and numba kernels, in memory and on disk."""
