"""Parses cells as numbers, dates and labels, and infers the format of each column."""
