"""The entry point. Only the module of the command that is asked for is imported."""

import os
import sys
from importlib import import_module

import typer

from meshplan.errors import InputError, NoAnswerError

COMMANDS = (
    "plan",
    "estimate",
    "budget",
    "fit",
    "serve",
    "model",
    "hardware",
    "roofline",
    "export",
    "check",
    "validate",
    "calibrate",
    "run",
    "rehearse",
)


def _root() -> None:
    """Decide what transformer to train, and how to spread it over a cluster."""


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in names:
        app.command(name)(import_module(f"meshplan.cli.{name}").command)
    return app


def main(arguments: list[str] | None = None) -> int:
    """Exit status: 0 done, 1 no answer exists, 2 bad input."""
    arguments = sys.argv[1:] if arguments is None else arguments
    names = (arguments[0],) if arguments and arguments[0] in COMMANDS else COMMANDS
    try:
        build_app(names)(arguments, prog_name="meshplan")
    except SystemExit as done:
        return int(done.code or 0)
    except (InputError, NoAnswerError) as error:
        print(f"meshplan: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
