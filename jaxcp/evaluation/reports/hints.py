"""Suggests a fix for each problem, with the options of the command line or of Python."""

import dataclasses
import shlex
from collections.abc import Callable

DRIFT_HINT = "Fit again more often, or adapt to the drift with `jaxcp.Online` in Python."
PYTHON_NAMES = {"category": "categories", "group": "groups"}


def format_cli_option(name: str, value: object = None) -> str:
    arguments = [f"--{name.replace('_', '-')}"]
    if value is not None and value is not True:
        arguments += map(str, value if isinstance(value, tuple) else [value])
    return f"`{shlex.join(arguments)}`"


def format_python_option(name: str, value: object = None) -> str:
    return f"`{PYTHON_NAMES.get(name, name)}={'' if value is None else repr(value)}`"


@dataclasses.dataclass(frozen=True)
class Hints:
    format_option: Callable[..., str]
    requires_refit: bool
    """Whether the evaluated model is already fitted, so that a new option needs a new fit."""

    def suggest_option(self, name: str, value: object = None) -> str:
        verb = "Fit again with" if self.requires_refit else "Pass"
        return f"{verb} {self.format_option(name, value)}."

    def suggest_category_column(self, purpose: str) -> str:
        action = "fit again with it" if self.requires_refit else "pass it"
        return f"Add a column that {purpose}, and {action} as {self.format_option('category')}."

    def suggest_for_unbounded_intervals(self) -> str:
        confidence, bins, category = map(self.format_option, ["confidence", "bins", "category"])
        return f"Lower {confidence}, or fit fewer subgroups with {bins} and {category}."

    def suggest_for_empty_sets(self) -> str:
        return (
            f"{self.suggest_option('method', 'aps')} Or raise {self.format_option('confidence')}."
        )

    def suggest_for_undercoverage(self) -> str:
        group, split = self.format_option("group"), self.format_option("calibration", "split")
        if self.requires_refit:
            return (
                "If these rows differ from the training rows, fit again on similar rows. If rows "
                f"depend on one another, fit again with the column that links them as {group}."
            )
        return (
            f"If rows depend on one another, pass the column that links them as {group}. "
            f"For the exact guarantee, pass {split}."
        )
