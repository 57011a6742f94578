"""Progress bars with the remaining time, displayed only on a terminal or in a notebook."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

ProgressCallback = Callable[[float], None]
"""Takes the completed fraction of the work, in [0, 1]."""

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def show_progress_bar(title: str) -> Iterator[ProgressCallback]:
    columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("left")
    if not ((console.is_terminal or console.is_jupyter) and os.environ.get("RANK", "0") == "0"):
        yield lambda progress: None
        return
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as display:
        task_id = display.add_task(title, total=1)
        yield lambda progress: display.update(task_id, completed=progress)
