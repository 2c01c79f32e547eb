"""How every command prints. Users' text is never read as markup."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from meshplan.files import write_text
from meshplan.formatting import unpacked

JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ForceFlag = Annotated[bool, typer.Option("--force", help="Replace files that already exist.")]
ReportOption = Annotated[
    Path | None, typer.Option("--report", metavar="FILE", help="Write a self-contained HTML report.")
]


def console() -> Console:
    """Piped output is laid out 120 columns wide."""
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 120)


def table(*headers: str, left: int = 1) -> Table:
    """A table whose first `left` columns hold words, and the rest numbers."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, header in enumerate(headers):
        result.add_column(header, justify="left" if index < left else "right", overflow="fold")
    return result


def print_json(result: object) -> None:
    print(json.dumps(result, default=unpacked, allow_nan=False))


def save_json(path: Path, data: object, *, force: bool) -> None:
    write_text(path, json.dumps(data, indent=2) + "\n", force=force)


def warn(message: str) -> None:
    print(f"meshplan: {message}", file=sys.stderr)
