"""The `dist-ckpt` command. Its modules parse and print; torch is imported only by the calls that need it."""

from __future__ import annotations

import importlib
import io
import logging
import sys
import traceback
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from dist_ckpt.cli.exits import Exit, exit_for
from dist_ckpt.cli.output import complain, say
from dist_ckpt.errors import CheckpointError
from dist_ckpt.events import log
from dist_ckpt.version import VERSION

# Each command, and the name of both its module and its function.
_COMMANDS = {name: name for name in ("resume", "list", "inspect", "verify", "diff", "backup", "prune", "pin", "export")}
_COMMANDS["list"] = "listing"


def _show_version(asked: bool) -> None:
    if asked:
        say(f"dist-ckpt {VERSION}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Resume, check, copy and export dist_ckpt checkpoints, in folders or at URLs such as s3://bucket/run."""


def build_app(first_word: str = "") -> typer.Typer:
    """With only the command that `first_word` names, if it names one: the others would slow its start."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_options)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(getattr(module, _COMMANDS[name]))
    return app


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(f"warning: {record.getMessage()}")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command, and exit with its code."""
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that its encoding lacks is escaped, as on stderr
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings = _Warnings(logging.WARNING)
    log.addHandler(warnings)
    try:
        build_app(arguments[0] if arguments else "")(arguments, prog_name="dist-ckpt")
    except (CheckpointError, OSError) as error:
        complain(f"error: {error}")
        sys.exit(exit_for(error))
    except Exception:  # Python would exit with 1, which scripts read as "diff found differences"
        complain(*traceback.format_exc().splitlines())
        sys.exit(Exit.FAILED)
    finally:
        log.removeHandler(warnings)
    sys.exit(Exit.OK)
