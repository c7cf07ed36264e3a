"""Batch scoring of table files, on one machine or on a Dask cluster."""

from jaxcp.batch.predict import predict_file
from jaxcp.tables.table_options import TextFormat

__all__ = ["TextFormat", "predict_file"]
