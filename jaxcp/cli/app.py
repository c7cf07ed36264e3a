"""The commands `fit`, `predict`, `evaluate` and `monitor`.

Modules that import JAX or pandas are imported inside the commands, so that --help is fast.
"""

import contextlib
import dataclasses
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from tqdm import tqdm

from jaxcp.cli import options as o
from jaxcp.runtime.cleanup import run_pending_cleanups
from jaxcp.tables.paths import resolve_local_path, resolve_output_path
from jaxcp.tables.table_options import TextFormat

if TYPE_CHECKING:
    from jaxcp.cli.training import ModelOptions
    from jaxcp.evaluation.reports.diagnostics import Diagnostics
    from jaxcp.tables.training_table import TrainingTable

TABLE_HELP = "A CSV, TSV, Excel or Parquet file, or a directory of Parquet files."
REPORTED_OPTIONS = "target", "weight", "group", "category", "time", "folds"
NEW_TABLE_OPTIONS = "target", "time", "category", "group"
ALARM_EXIT_STATUS = 3  # 1 is for invalid input, and 2 for an invalid option.
SHUTDOWN_TIMEOUT_SECONDS = 5
MAX_WARNING_COUNT = 20

app = typer.Typer(
    help="Prediction intervals and sets from tree models, for tables of any size.",
    epilog="Start with: jaxcp fit past.csv --target price --output price.jaxcp",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
            signal.signal(signal_number, _exit_on_signal)
    app(prog_name="jaxcp")


@app.command()
@o.add_options(*o.COLUMN_OPTIONS, *o.MODEL_OPTIONS, *o.FORMAT_OPTIONS)
def fit(
    context: typer.Context,
    train: Annotated[str, typer.Argument(metavar="TRAIN", help=TABLE_HELP)],
    target: o.Target,
    output: Annotated[str, o.create_option("MODEL", "The model file to write.")],
    **_: Any,
) -> None:
    """Train and calibrate a model on a table with known targets."""
    from jaxcp.cli.training import ModelOptions, describe_support

    with _handle_errors():
        options = _collect_options(ModelOptions, context)
        if options.is_saved_model:
            hint = "To test it, run `jaxcp evaluate`. To fit, pass forest, boosting or a booster."
            raise ValueError(f"--model is a jaxcp model, which is already calibrated. {hint}")
        path = resolve_output_path(output, [train, *options.files])
        table = _load_training_table(train, context, options)
        _print_message("Calibrating." if options.files else f"Fitting {options.trees} trees.")
        fitted = options.fit_model(table)
        for line in describe_support(fitted):
            _print_message(line)
        fitted.table_options_ = table.table_options.to_dict()
        fitted.save(path)
        _print_message(f"Wrote {output}.")


@app.command(cls=o.QuantilesCommand)
@o.add_options(*o.FORMAT_OPTIONS)
def predict(
    context: typer.Context,
    model: o.ModelFile,
    source: Annotated[str, typer.Argument(metavar="INPUT", help=TABLE_HELP)],
    output: Annotated[str, o.create_option("FILE", "The .csv, .tsv or .parquet file to write.")],
    confidence: o.Confidence = 0.9,
    probabilities: o.Probabilities = False,
    quantiles: o.Quantiles = None,
    keep: o.Keep = None,
    category: o.NewCategory = None,
    scheduler: o.Scheduler = None,
    **_: Any,
) -> None:
    """Write each new row's prediction, with its lower and upper bound or its set of classes."""
    from jaxcp.batch import predict_file
    from jaxcp.estimators.persistence import load

    with _handle_errors():
        resolve_output_path(output, [model, source])
        row_count = predict_file(
            load(resolve_local_path(model)),
            source,
            output,
            confidence=confidence,
            probabilities=probabilities,
            quantiles=quantiles or (),
            keep=keep or (),
            category=category,
            text_format=_collect_options(TextFormat, context),
            scheduler=scheduler,
        )
        _print_message(
            f"Wrote {row_count:,} rows to {output}, at {100 * confidence:g}% confidence."
        )


@app.command()
@o.add_options(*o.COLUMN_OPTIONS, *o.MODEL_OPTIONS, *o.FORMAT_OPTIONS)
def evaluate(
    context: typer.Context,
    data: Annotated[str, typer.Argument(metavar="DATA", help=TABLE_HELP)],
    target: o.StoredTarget = None,
    report: o.Report = None,
    confidence: o.Confidence = 0.9,
    folds: Annotated[int, o.create_option("N", "Folds of cross-validation.", min=2)] = 5,
    **_: Any,
) -> None:
    """Cross-validate or test a saved model, and print the coverage and the width or set size."""
    from jaxcp.cli.training import ModelOptions
    from jaxcp.evaluation.reports.formatting import format_text_table
    from jaxcp.evaluation.reports.page import import_figure_class
    from jaxcp.evaluation.reports.sections import write_evaluation_page

    with _handle_errors():
        options = _collect_options(ModelOptions, context)
        if report is not None:
            import_figure_class()
            resolve_output_path(report, [data, *options.files])
        run_evaluation = _evaluate_saved_model if options.is_saved_model else _cross_validate
        diagnostics, settings = run_evaluation(data, context, options)
        print(format_text_table(diagnostics.results.summarize_levels()))
        if diagnostics.results.classes is not None:
            print(f"\n{format_text_table(diagnostics.results.summarize_classes())}")
        _print_message(diagnostics.describe_outcome())
        for problem in diagnostics.find_problems():
            _print_message(f"  {problem.message} {problem.hint}")
        if report is not None:
            write_evaluation_page(report, diagnostics, {"data": Path(data).name} | settings)
            _print_message(f"Wrote {report}.")


@app.command()
@o.add_options(o.TIME_OPTION, o.GROUP_OPTION, *o.FORMAT_OPTIONS)
def monitor(
    context: typer.Context,
    model: o.ModelFile,
    data: Annotated[str, typer.Argument(metavar="DATA", help=TABLE_HELP)],
    target: o.OptionalTarget = None,
    report: o.Report = None,
    confidence: o.Confidence = 0.9,
    false_alarm_rate: o.FalseAlarmRate = 0.01,
    category: o.NewCategory = None,
    **_: Any,
) -> None:
    """Print a model's coverage and drift on newer rows. The exit status is 3 on an alarm."""
    from jaxcp.cli.monitor_report import write_monitor_report
    from jaxcp.cli.monitoring import monitor_model
    from jaxcp.estimators.persistence import load
    from jaxcp.evaluation.reports.formatting import format_text_table
    from jaxcp.evaluation.reports.page import import_figure_class
    from jaxcp.tables.new_table import load_new_table

    with _handle_errors():
        if report is not None:
            import_figure_class()
            resolve_output_path(report, [model, data])
        fitted = load(resolve_local_path(model))
        columns = {name: context.params[name] for name in NEW_TABLE_OPTIONS}
        table = load_new_table(fitted, data, _collect_options(TextFormat, context), **columns)
        result = monitor_model(fitted, table, confidence, false_alarm_rate)
        print(format_text_table(result.summarize_periods()))
        print(result.describe_outcome())
        print(result.describe_statistics())
        for problem in result.find_problems():
            print(f"  {problem.message} {problem.hint}")
        if report is not None:
            files = {"model": Path(model).name, "data": Path(data).name}
            rates = {"confidence": confidence, "false_alarm_rate": false_alarm_rate}
            write_monitor_report(report, result, files | columns | rates)
            _print_message(f"Wrote {report}.")
    if result.has_alarm:
        raise typer.Exit(ALARM_EXIT_STATUS)


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    """Remove partial files and any model on a cluster, and exit.

    An exception would be lost if the signal arrived during garbage collection or a kernel.
    """
    cleanup_thread = threading.Thread(target=run_pending_cleanups, daemon=True)
    cleanup_thread.start()
    cleanup_thread.join(SHUTDOWN_TIMEOUT_SECONDS)
    os._exit(128 + signal_number)


def _cross_validate(
    source: str, context: typer.Context, options: "ModelOptions"
) -> tuple["Diagnostics", dict[str, object]]:
    """Return the diagnostics, and the settings for the report."""
    from jaxcp.cli.cross_validation import cross_validate
    from jaxcp.evaluation.reports.diagnostics import Diagnostics
    from jaxcp.evaluation.reports.hints import Hints, format_cli_option

    if context.params["target"] is None:
        context.fail("Missing option '--target'. Only a saved model in --model can supply it.")
    table = _load_training_table(source, context, options)
    results = cross_validate(table, options, context.params["confidence"], context.params["folds"])
    settings = {name: context.params[name] for name in REPORTED_OPTIONS} | vars(options)
    settings["method"] = options.create_model(table).method
    hints = Hints(format_cli_option, requires_refit=False)
    return Diagnostics(results, hints, table.date_columns), settings


def _evaluate_saved_model(
    source: str, context: typer.Context, options: "ModelOptions"
) -> tuple["Diagnostics", dict[str, object]]:
    """Return the diagnostics, and the settings for the report."""
    from jaxcp.cli.saved_models import evaluate_saved_model, resolve_target
    from jaxcp.estimators.persistence import load
    from jaxcp.evaluation.reports.diagnostics import Diagnostics
    from jaxcp.evaluation.reports.held_out import get_model_settings
    from jaxcp.evaluation.reports.hints import Hints, format_cli_option

    names = "folds", *(option.name for option in (*o.COLUMN_OPTIONS, *o.MODEL_OPTIONS))
    fit_names = [name for name in names if name not in ("model", *NEW_TABLE_OPTIONS)]
    if flags := o.find_passed_flags(context, fit_names):
        raise ValueError(
            f"--model is a saved model, which is not fitted again. Omit {', '.join(flags)}, "
            "or omit --model to cross-validate a new model."
        )
    model, text_format = (
        load(resolve_local_path(options.model)),
        _collect_options(TextFormat, context),
    )
    columns = {name: context.params[name] for name in NEW_TABLE_OPTIONS}
    columns["target"] = resolve_target(model, columns["target"])
    results = evaluate_saved_model(
        model, source, text_format, context.params["confidence"], **columns
    )
    settings = {"model": Path(options.model).name} | columns | get_model_settings(model)
    return Diagnostics(results, Hints(format_cli_option, requires_refit=True)), settings


def _load_training_table(
    source: str, context: typer.Context, options: "ModelOptions"
) -> "TrainingTable":
    from jaxcp.cli.training import describe_table
    from jaxcp.tables.training_table import ColumnRoles, TrainingTable

    roles, task = _collect_options(ColumnRoles, context), context.params["task"] or options.task
    table = TrainingTable.from_file(source, roles, _collect_options(TextFormat, context), task)
    _print_message(describe_table(table, roles.target, is_task_inferred=task is None))
    options.check_target(table)
    return table


def _collect_options(options_class: Any, context: typer.Context) -> Any:
    """Create a dataclass from the command-line options that have its fields' names."""
    values = {field.name: context.params[field.name] for field in dataclasses.fields(options_class)}
    return options_class(**{name: value for name, value in values.items() if value is not None})


def _print_message(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


@contextlib.contextmanager
def _handle_errors() -> Iterator[None]:
    """Print each distinct warning once, and exit with status 1 on an error."""
    printed: set[str] = set()

    def show_warning(message: Any, *_: Any, **__: Any) -> None:
        if str(message) not in printed and len(printed) <= MAX_WARNING_COUNT:
            printed.add(str(message))
            is_last = len(printed) > MAX_WARNING_COUNT
            _print_message("Further warnings are not shown." if is_last else f"Warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show_warning
        try:
            yield
        except (ValueError, OSError, ImportError) as error:
            _print_message(f"Error: {error}")
            raise typer.Exit(1) from error
        except MemoryError as error:
            _print_message("Error: Out of memory. Train on fewer rows, or with fewer --trees.")
            raise typer.Exit(1) from error
