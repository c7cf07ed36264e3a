"""Reads and writes CSV, workbook and Parquet files, and converts them to model inputs."""
