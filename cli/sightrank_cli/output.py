"""What commands print on standard output: JSON, a sentence or a table."""

import json
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def show(as_json: bool, result: object, sentence: str) -> None:
    print(json.dumps(result, indent=2) if as_json else sentence)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        grid.add_column(column, overflow="fold")
    for row in rows:
        grid.add_row(*map(_cell, row))
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 240)
    with console.capture() as captured:
        console.print(grid)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else _printable(value)


def _printable(value: object) -> str:
    """Escapes control characters, which in a user's text could drive the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(value))


def date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(moment))


def with_margin(metrics: Mapping[str, Any], name: str) -> str:
    """A metric with its 95% margin, which a model stored without one lacks."""
    margin = metrics.get(f"{name}_margin")
    return _cell(metrics[name]) + ("" if margin is None else f" ±{margin:.4f}")


def metrics_table(metrics: Mapping[str, Any], title: str = "ads") -> str:
    columns = (title, "rows", "clicks", "AUC", "grouped AUC", "log loss", "predicted / observed")
    measures = ("auc", "gauc", "logloss", "calibration")
    rows = (
        [name, group["rows"], group["clicks"], *(with_margin(group, measure) for measure in measures)]
        for name, group in metrics.items()
    )
    return table(columns, rows)
