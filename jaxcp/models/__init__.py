"""Fitted models as pytrees that map rows to outputs."""
