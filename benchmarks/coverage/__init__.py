"""The coverage audit: every method and calibration on hard data, by seeded simulation."""
