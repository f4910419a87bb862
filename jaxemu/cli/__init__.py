"""The `jaxemu` command. Each subcommand imports the library only when it runs, so help is quick."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from jaxemu.cli import demo, design, fit, info, plan, predict, run, validate
from jaxemu.cli.common import say

_INTERRUPTED = 130  # the status that Typer gives for Ctrl-C

app = typer.Typer(
    help="Build, check and use fast emulators of simulations.\n\n"
    "From parameter ranges to a validated model: design, run, fit, validate, predict.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (demo, design, run, fit, validate, predict, plan, info):
    app.command(module.__name__.removeprefix("jaxemu.cli."))(module.main)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input gives one line on standard error."""
    given = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = app(given or ["--help"], prog_name="jaxemu", standalone_mode=False) or 0
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} See --help.", status=2)
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("JAXEMU_TRACEBACK"):
            raise
        return _fail(str(error) or type(error).__name__, status=1)
    if status == _INTERRUPTED:
        say("Interrupted.")
    return status


def _fail(message: str, status: int) -> int:
    say(f"Error: {' '.join(message.split())}")
    return status


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"Warning: {message}")
