"""The options that several commands have."""

import enum
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


class Task(enum.StrEnum):
    regression = enum.auto()
    classification = enum.auto()


class QuantilesCommand(TyperCommand):
    """Accepts several numbers after one --quantiles. Typer needs the flag before each of them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        for argument in args:
            if expanded[-2:-1] == ["--quantiles"] and re.fullmatch(r"[\d.]+(e-?\d+)?", argument):
                expanded.append("--quantiles")
            expanded.append(argument)
        return super().parse_args(ctx, expanded)


def add_options(*options: inspect.Parameter) -> Callable[[Any], Any]:
    """Replace a command's `**kwargs` by `options` in the signature, from which Typer reads them."""

    def decorate(command: Any) -> Any:
        *parameters, _ = inspect.signature(command).parameters.values()
        command.__signature__ = inspect.Signature([*parameters, *options])
        return command

    return decorate


def find_passed_flags(context: typer.Context, names: Iterable[str]) -> list[str]:
    """Return the flags of those of `names` that the user passed, even with the default value."""
    sources = {name: context.get_parameter_source(name) for name in names}
    passed = [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]
    return [f"--{name.replace('_', '-')}" for name in passed]


def create_option(metavar: str, help: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=help, **settings)


def _declare_option(
    panel: str, name: str, dtype: Any, metavar: Any, help: str, default: Any = None, **settings: Any
) -> inspect.Parameter:
    """Declare an option in the section `panel` of --help."""
    flag, kind = f"--{name.replace('_', '-')}", inspect.Parameter.KEYWORD_ONLY
    option = typer.Option(flag, metavar=metavar, help=help, rich_help_panel=panel, **settings)
    annotation: Any = Annotated[dtype, option]
    return inspect.Parameter(name, kind, default=default, annotation=annotation)


def _create_fraction(help: str, example: float) -> Any:
    def check_fraction(value: float) -> float:
        if not 0 < value < 1:
            hint = f"For {example:.0%}, pass {example}."
            raise typer.BadParameter(f"it must be between 0 and 1. {hint}")
        return value

    return create_option("FRACTION", help, callback=check_fraction)


def _parse_tab(value: str | None) -> str | None:
    return "\t" if value in ("tab", r"\t") else value


Target = Annotated[str, create_option("COLUMN", "The column to predict.")]
StoredTarget = Annotated[
    str | None, create_option("COLUMN", "The column to predict. Optional for a saved model.")
]
Confidence = Annotated[float, _create_fraction("The target coverage of intervals or sets.", 0.9)]
FalseAlarmRate = Annotated[float, _create_fraction("The chance of an alarm without drift.", 0.01)]
ModelFile = Annotated[str, typer.Argument(metavar="MODEL", help="A model file.")]
Keep = Annotated[list[str] | None, create_option("COLUMN", "Copy it to the output. Repeatable.")]
Probabilities = Annotated[
    bool, typer.Option("--probabilities", help="Also write each class's probability.")
]
Quantiles = Annotated[
    list[float] | None, create_option("LEVEL...", "Also write these quantiles, such as 0.5 0.95.")
]
Scheduler = Annotated[
    str | None, create_option("ADDRESS", "Score Parquet input on this Dask cluster.")
]
OptionalTarget = Annotated[
    str | None, create_option("COLUMN", "The true values. Otherwise only columns are tested.")
]
Report = Annotated[str | None, create_option("FILE.html", "Also write a self-contained report.")]
NewCategory = Annotated[
    str | None, create_option("COLUMN", "The categories, if not the column passed to fit.")
]

_TEXT_HELP = "Read it as case-sensitive labels, even numbers and NA. Repeatable."
_declare = functools.partial(_declare_option, "Columns")
GROUP_OPTION = _declare("group", str, "COLUMN", "Rows with equal values in it are dependent.")
TIME_OPTION = _declare("time", str, "COLUMN", "Dates or numbers that order the rows in time.")
COLUMN_OPTIONS = (
    _declare("drop", list[str], "COLUMN", "Ignore it, such as an id. Repeatable."),
    _declare("text", list[str], "COLUMN", _TEXT_HELP),
    _declare("date", list[str], "COLUMN", "Read it as dates, even 45322 and 20240131. Repeatable."),
    _declare("weight", str, "COLUMN", "Each row's weight in training."),
    GROUP_OPTION,
    _declare("category", str, "COLUMN", "Guarantee coverage for each of its values."),
    TIME_OPTION,
)

_TASK_HELP = (
    "regression or classification. The default is classification for a target of text or of at "
    "most 10 distinct integers."
)
_MODEL_HELP = (
    "forest, boosting, or the file of a trained XGBoost, LightGBM or CatBoost model. That model "
    "must not have been trained on the table's rows. evaluate also takes a saved jaxcp model."
)
_METHOD_HELP = (
    "adaptive (the default), absolute, linear, knn, spread, quantile or jackknife+. For classes, "
    "lac (the default), aps or raps."
)
_CALIBRATION_HELP = (
    "auto uses every row: out of bag (oob) for a forest, and by folds (cross) for boosting. split "
    "holds some rows out, for the exact guarantee."
)
_LIMITS_HELP = "The target's possible range, such as 0 100, 0 inf or -inf inf."
_declare = functools.partial(_declare_option, "Model")
MODEL_OPTIONS = (
    _declare("task", Task, "TASK", _TASK_HELP),
    _declare("model", str, "KIND|FILE", _MODEL_HELP, "forest"),
    _declare("method", str, "NAME", _METHOD_HELP),
    _declare("calibration", str, "KIND", _CALIBRATION_HELP, "auto"),
    _declare("bins", int, "N", "Guarantee coverage in N bins of the prediction.", min=1),
    _declare("limits", tuple[float, float], "LOW HIGH", _LIMITS_HELP),
    _declare("log_target", bool, None, "Fit on the logarithm of a positive target.", False),
    _declare("class_conditional", bool, None, "Guarantee coverage for each class.", False),
    _declare("trees", int, "N", "The number of trees.", 500, min=1),
    _declare("seed", int, "N", "The random seed.", 0, min=0, max=2**31 - 1),
)

_declare = functools.partial(_declare_option, "Reading the table")
FORMAT_OPTIONS = (
    _declare("delimiter", str, "CHAR", "A character or 'tab'. Inferred.", callback=_parse_tab),
    _declare("skip", int, "N", "Lines to skip before the header.", 0, min=0),
    _declare("encoding", str, "NAME", "Such as cp1252 or utf-16.", "utf-8"),
    _declare("decimal", str, "CHAR", "The decimal mark, if it is ambiguous."),
    _declare("thousands", str, "CHAR", "The thousands separator."),
    _declare("date_format", str, "FORMAT", "Such as %d/%m/%Y, if it is ambiguous."),
    _declare("missing", list[str], "VALUE", "Treat it as missing, like NA and ?. Repeatable."),
    _declare("sheet", str, "NAME", "The sheet, if several match."),
    _declare("max_year", int, "YEAR", "The latest year that a two-digit year can mean."),
)
