"""A report's tables and facts, printed in the terminal."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import rich.table

from meshplan.cli.output import console, table

if TYPE_CHECKING:
    from meshplan.charts.page import Fact, Table


def print_table(part: "Table", title: str = "") -> None:
    result, out = table(*part.headers, left=part.left), console()
    for row in part.rows:
        result.add_row(*row)
    if title:
        out.print(title, style="bold")
    out.print(result)
    out.print()


def print_facts(facts: Iterable["Fact"]) -> None:
    grid = rich.table.Table.grid("", "", rich.table.Column(style="dim"), padding=(0, 2))
    for fact in facts:
        grid.add_row(fact.label, fact.value, fact.detail)
    console().print(grid)
    console().print()
