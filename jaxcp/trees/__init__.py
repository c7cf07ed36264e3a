"""Converts each library's trees to a common table format, and packs that for the kernels."""
