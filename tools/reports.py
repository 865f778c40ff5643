"""What the reports share, so that each prints well in a terminal, a log or a notebook."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich import box
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

_WIDEST_LINE = 200


class Report:
    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def __repr__(self) -> str:
        console = Console(width=_WIDEST_LINE, color_system=None, force_jupyter=False)
        with console.capture() as captured:
            console.print(self)
        return "\n".join(line.rstrip() for line in captured.get().splitlines())


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]], caption: str) -> Table:
    """`Text` cells, which hold users' words and are never read as markup, align left."""
    rows = list(rows)
    result = Table(
        box=box.SIMPLE_HEAD, show_edge=False, caption=Text(caption), caption_justify="left"
    )
    for column, heading in enumerate(headings):
        result.add_column(
            heading, justify="left" if rows and isinstance(rows[0][column], Text) else "right"
        )
    for row in rows:
        result.add_row(*row)
    return result


def duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.{2 if seconds * scale < 100 else 0}f} {unit}"


@contextmanager
def timed_progress(title: str, seconds: float) -> Iterator[Callable[[str], None]]:
    """A bar that fills as time passes, on a terminal only. Yields a function that sets its note."""
    console, start, notes = Console(stderr=True), time.monotonic(), [""]

    def line() -> Table:
        spent, grid = time.monotonic() - start, Table.grid(padding=(0, 1))
        left = f"{max(seconds - spent, 0):.0f} s left"
        grid.add_row(title, ProgressBar(seconds, spent, width=30), left, Text(notes[-1]))
        return grid

    # It redraws seldom, since drawing takes a core from whatever is being timed.
    live = Live(console=console, get_renderable=line, refresh_per_second=1, transient=True)
    with live if console.is_terminal else nullcontext():
        yield notes.append
