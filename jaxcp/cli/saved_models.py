"""Evaluates a saved jaxcp model on a table, without fitting it again."""

import dataclasses
from typing import Any

from jaxcp.estimators.multioutput import check_single_target
from jaxcp.evaluation.reports.held_out import evaluate_model
from jaxcp.evaluation.reports.results import EvaluationResult
from jaxcp.tables.new_table import load_new_table
from jaxcp.tables.paths import resolve_local_path
from jaxcp.tables.table_options import TableOptions, TextFormat

SAFETENSORS_HEADER = b'{"__metadata__"'  # It follows the header's length, of 8 bytes.


def is_saved_model(name: str) -> bool:
    """Whether `name` is a jaxcp model file, with any suffix, instead of a booster's file."""
    path = resolve_local_path(name)
    if path.suffix == ".jaxcp":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(64)[8:].startswith(SAFETENSORS_HEADER)


def resolve_target(model: Any, target: str | None) -> str:
    check_single_target(model, "evaluate")
    if target := target or TableOptions.from_model(model).target:
        return target
    raise ValueError("The model does not store the name of its target. Pass it as --target.")


def evaluate_saved_model(
    model: Any, source: str, text_format: TextFormat, confidence: float, **columns: str | None
) -> EvaluationResult:
    table = load_new_table(model, source, text_format, **columns)
    table = table.drop_unlabeled_rows("They are left out.")
    results = evaluate_model(model, table.X, table.y, confidence, **table.metadata)
    return dataclasses.replace(results, times=table.times)
