"""Pictures, drawn with matplotlib and with no display."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from .errors import FileError
from .forks import delaying_forks

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@contextmanager
def saved_figure(path: str | os.PathLike[str], inches: tuple[float, float]) -> Iterator[Axes]:
    """Axes to draw on, which are then saved in the format that the path's suffix names."""
    with delaying_forks():
        from matplotlib.figure import Figure

    figure = Figure(inches, layout="constrained")
    yield figure.subplots()
    try:
        figure.savefig(os.fspath(path))
    except (OSError, ValueError) as error:
        raise FileError(f"cannot write the picture {path}: {error}") from error
