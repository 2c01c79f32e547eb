"""How every command prints. Users' text is never read as markup."""

import json
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from meshplan.files import write_text
from meshplan.formatting import unpacked

if TYPE_CHECKING:
    from rich.progress import Progress

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace files that already exist.")]
ReportOption = Annotated[
    Path | None, typer.Option("--report", metavar="FILE", help="Write a self-contained HTML report.")
]


def console() -> Console:
    """Piped output is laid out 120 columns wide."""
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 120)


def say(*paragraphs: str, style: str | None = None) -> None:
    """Prose: wrapped between words in a terminal, and one line each in a pipe. A URL is never cut."""
    out = console()
    for text in paragraphs:
        lines = text.split("\n")
        if sys.stdout.isatty():
            wrap = textwrap.TextWrapper(out.width, break_long_words=False, break_on_hyphens=False)
            lines = [wrap.fill(line) for line in lines]
        out.print("\n".join(lines), style=style, soft_wrap=True)


def table(*headers: str, left: int = 1) -> Table:
    """A table whose first `left` columns hold words, and the rest numbers."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(headers):
        justify: Literal["left", "right"] = "left" if index < left else "right"
        result.add_column(header, justify=justify, overflow="fold")
    return result


def progress_bar(*, shown: bool) -> "Progress":
    """On standard error, and only where that is a terminal."""
    from rich.progress import Progress

    errors = Console(stderr=True)
    return Progress(console=errors, transient=True, disable=not (shown and errors.is_terminal))


def print_json(result: object) -> None:
    print(json.dumps(result, default=unpacked, allow_nan=False))


def save_json(path: Path, data: object, *, force: bool) -> None:
    """As JSON, unless the file's name says YAML or TOML."""
    from meshplan.readers.documents import document_text

    write_text(path, document_text(data, str(path)), force=force)


def warn(message: str) -> None:
    print(f"meshplan: {message}", file=sys.stderr)
