"""The entry point. Only the module of the command that is asked for is imported."""

import codecs
import gc
import io
import os
import sys
import unicodedata
from importlib import import_module
from typing import Annotated

import typer

from meshplan import __version__
from meshplan.cli.help import Command
from meshplan.cli.wording import error_text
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
    "diagnose",
    "validate",
    "calibrate",
    "run",
    "rehearse",
)
_STAND_INS = str.maketrans("×·−–µ█▏“”’", 'x*--u#|""\'')


def _show_version(asked: bool) -> None:
    if asked:
        print(f"meshplan {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Decide what transformer to train, and how to spread it over a cluster."""


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        rich_markup_mode=None,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"]},
        epilog="Try: meshplan plan gpt2 --hardware h100 --chips 8 --seq-len 1024 --batch 512",
    )
    app.callback()(_root)
    for name in names:
        app.command(name, cls=Command)(import_module(f"meshplan.cli.{name}").command)
    return app


def _closed_pipe() -> int:
    """Send what is still buffered nowhere, or Python would complain of it on the way out."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 141


def main(arguments: list[str] | None = None) -> int:
    """Exit status: 0 done, 1 no answer exists, 2 bad input."""
    arguments = sys.argv[1:] if arguments is None else arguments
    names = (arguments[0],) if arguments and arguments[0] in COMMANDS else COMMANDS
    try:
        build_app(names)(arguments, prog_name="meshplan")
    except SystemExit as done:
        return int(done.code or 0)
    except (InputError, NoAnswerError) as error:
        print(f"meshplan: {error_text(error, arguments)}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        return _closed_pipe()
    return 0


def _in_ascii(error: UnicodeError) -> tuple[str, int]:
    """A console that lacks × or █ should not stop the command."""
    assert isinstance(error, UnicodeEncodeError)
    letters = unicodedata.normalize("NFKD", error.object[error.start : error.end].translate(_STAND_INS))
    plain = "".join(letter for letter in letters if not unicodedata.combining(letter))
    return plain.encode("ascii", "replace").decode(), error.end


def start() -> None:
    """The process's entry point, with the settings that suit a short life."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and our matrices are small
    gc.set_threshold(200_000)
    codecs.register_error("in_ascii", _in_ascii)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="in_ascii")
    status = main()
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        status = _closed_pipe()
    gc.freeze()  # spares a last collection over all that was imported
    sys.exit(status)
