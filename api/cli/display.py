"""Progress on the terminal. Users' words are printed as they are, never as markup."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..codegen.cache import compile_progress


def console(quiet: bool = False) -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=quiet)


@contextmanager
def progress_bars(quiet: bool = False) -> Iterator[Progress]:
    """Bars for the caller to add, and one that shows whenever kernels are being compiled."""
    columns = (
        TextColumn("{task.description}"),
        BarColumn(20),
        MofNCompleteColumn(),
        TextColumn("{task.fields[note]}"),
    )
    terminal = console(quiet)
    with Progress(
        *columns,
        TimeRemainingColumn(),
        console=terminal,
        transient=True,
        refresh_per_second=4,
        disable=not terminal.is_terminal,
    ) as progress:
        compiling = progress.add_task("compiling", note="kernels", visible=False)

        def report(done: int, total: int) -> None:
            progress.update(compiling, completed=done, total=total, visible=done < total)

        with compile_progress(report):
            yield progress
