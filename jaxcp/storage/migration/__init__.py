"""Migrations of model files from earlier format versions."""
