"""Progress bars and notes, always on standard error."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Under torchrun only the first process speaks.
_console = Console(stderr=True, markup=False, highlight=False, quiet=os.environ.get("RANK", "0") != "0")


def note(message: str) -> None:
    _console.print(message, soft_wrap=True)


@contextmanager
def progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Shows a bar with the time left, and yields the function that advances it."""
    label = TextColumn("{task.description}", markup=False)
    columns = label, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(
        *columns, console=_console, disable=total == 0, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total)
        yield partial(bar.advance, task)
        bar.update(task, total=bar.tasks[0].completed)  # a text file's total was an estimate
