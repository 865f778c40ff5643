"""The `eingrad` command."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import typer

from .. import _interrupts
from ..base.errors import Error
from .check import check
from .info import info
from .models import loaded_files
from .sample import sample
from .train import train
from .tune import tune

app = typer.Typer(
    help="Train, sample and tune models whose operators are written in index notation.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train, sample, tune, check, info):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> int:
    """Every mistake of the user's ends in one line on standard error, and a status that is not 0."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    try:
        _interrupts.raise_from_now_on()
        command = typer.main.get_command(app)
        with command.make_context("eingrad", given or ["--help"]) as context:
            return int(command.invoke(context) or 0)
    except typer.Exit as done:
        return done.exit_code
    except KeyboardInterrupt:
        message, status = _interrupts.MESSAGE, _interrupts.STATUS
    except typer.TyperException as error:
        message, status = error.format_message(), 2
    except Error as error:
        # A line is worth quoting if it is in the user's model, but not if it only starts the command.
        is_users = error.origin.file in loaded_files
        message, status = str(error) if is_users else error.message, 1
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, MemoryError) as error:
        message, status = str(error) or "out of memory", 1
    print(f"eingrad: {message}", file=sys.stderr)
    return status
