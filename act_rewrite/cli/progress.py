"""Show progress on stderr: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from act_rewrite.cli.streams import say
from act_rewrite.progress import Progress, silent
from act_rewrite.report.text import printable

_LOG_EVERY_SECONDS = 2


@contextmanager
def showing_progress(quiet: bool) -> Iterator[Progress]:
    if quiet:
        yield silent
    elif sys.stderr.isatty():
        with _bar() as progress:
            yield progress
    else:
        yield _Log()


@contextmanager
def _bar() -> Iterator[Progress]:
    from rich import progress as rich

    from act_rewrite.report.terminal import console_for

    columns = (
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
    )
    # It is redrawn only between timings. A thread that redrew it would disturb them.
    with rich.Progress(
        *columns, console=console_for(sys.stderr), transient=True, auto_refresh=False, redirect_stdout=False
    ) as bar:
        shown, drawn = None, 0.0

        def progress(task: str, done: float = 0, total: float | None = None) -> None:
            nonlocal shown, drawn
            if task != shown or time.monotonic() - drawn > 0.2:
                for old in bar.task_ids:
                    bar.remove_task(old)
                bar.add_task(printable(task), completed=int(1000 * done / (total or 1)), total=total and 1000)
                shown, drawn = task, time.monotonic()

        yield progress


class _Log:
    def __init__(self) -> None:
        self._written = time.monotonic()

    def __call__(self, task: str, done: float = 0, total: float | None = None) -> None:
        if time.monotonic() - self._written > _LOG_EVERY_SECONDS:
            say(f"{printable(task)}: {done / total:.0%}" if total else printable(task))
            self._written = time.monotonic()
