"""The elements of an HTML page without scripts or external resources. All text is escaped."""

from __future__ import annotations

import base64
import functools
import html
import io
import os
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import pandas as pd

from jaxcp.evaluation.reports.diagnostics import Problem
from jaxcp.evaluation.reports.formatting import format_html_table
from jaxcp.runtime.atomic_write import open_atomic

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

HTML_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 46rem;
         margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
  h1 { font-size: 1.6rem; line-height: 1.25; }
  h2 { margin: 2rem 0 .5rem; font-size: 1.2rem; }
  header { border-left: .3rem solid #2e7d32; background: #f5f5f5; padding: .1rem 1rem; }
  header.problems { border-color: #d95f02; }
  header > p:first-child { font-size: 1.2rem; font-weight: 600; }
  li { margin: .5rem 0; }
  code { background: #e6e6e6; padding: 0 .2rem; display: inline-block; }
  img { display: block; width: 100%; max-width: 36rem; margin: 1rem auto; }
  table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums;
          overflow-wrap: normal; }
  th, td { padding: .25rem .3rem; border-bottom: 1px solid #ddd; text-align: right; }
  th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere; min-width: 7em; }
  @media (max-width: 30rem) { table { font-size: .8rem; } }
</style>"""


def import_figure_class() -> type[Figure]:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        hint = "Install jaxcp with its plot extra: pip install 'jaxcp[plot]'"
        raise ImportError(f"An HTML report requires matplotlib. {hint}") from error
    return Figure


def write_page(path: str | os.PathLike, title: str, body: Iterable[str]) -> None:
    parts = HTML_HEAD, render_element("title", title), render_element("h1", title), *body
    with open_atomic(path) as file:
        file.write("\n".join([*parts, "</html>\n"]).encode(errors="replace"))


def render_element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(text)}</{tag}>"


render_heading = functools.partial(render_element, "h2")
render_paragraph = functools.partial(render_element, "p")


def render_header(outcome: str, statistics: str, has_problems: bool) -> str:
    opening = '<header class="problems">' if has_problems else "<header>"
    return "\n".join([opening, *map(render_paragraph, (outcome, statistics)), "</header>"])


def render_problems(problems: Iterable[Problem]) -> str:
    items = []
    for problem in problems:
        hint = re.sub(r"`((?:--|jaxcp|\w+=)[^`]*)`", r"<code>\1</code>", html.escape(problem.hint))
        items.append(f"<li>{html.escape(problem.message)} {hint}</li>")
    return "\n".join(["<ul>", *items, "</ul>"])


def render_settings(settings: dict[str, object]) -> str:
    shown = {name: value for name, value in settings.items() if value is not None}
    rows = [(name.replace("_", "-"), str(v)) for name, v in shown.items() if v is not False]
    frame = pd.DataFrame(rows, columns=["setting", "value"])
    return render_heading("Settings") + format_html_table(frame)


def render_axes(description: str, draw: Callable[[Axes], object]) -> str:
    return render_figure(description, lambda figure: draw(figure.subplots()), height=3.2)


def render_figure(description: str, draw: Callable[[Figure], object], height: float) -> str:
    figure, png = import_figure_class()((5.5, height), dpi=200, layout="constrained"), io.BytesIO()
    draw(figure)
    figure.savefig(png, format="png")
    encoded = base64.b64encode(png.getvalue()).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{encoded}">'
