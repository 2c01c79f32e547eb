"""Fitting a law to a table of losses that was dropped on the page."""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePath
from typing import Any

from pydantic import Field

from meshplan.charts import laws as pictures
from meshplan.charts.page import Table
from meshplan.errors import InputError, NoAnswerError
from meshplan.laws.fit import fit_law
from meshplan.readers.losses import parse_losses
from meshplan.readers.table_numbers import cell_number
from meshplan.readers.tables import TITLE_ROWS, Row, sheets
from meshplan.search.cancelling import stop_if_cancelled
from meshplan.web.budget import Card
from meshplan.web.labels import worded
from meshplan.web.uploads import Upload

_MOST_HEADERS = 200


class LossUpload(Upload):
    columns: dict[str, str] = Field(default_factory=dict)  # the header of each role that the user named


@dataclass(frozen=True)
class Fitted:
    """With a `problem` there is no law, but the headers let the user name the columns."""

    headers: list[str]
    problem: str | None = None
    law: dict[str, Any] | None = None
    runs: int = 0
    cards: list[Card] = field(default_factory=list)


def _headers(upload: Upload) -> list[str]:
    """Of each sheet, the row near the top that has most text."""

    def texts(row: Row) -> list[str]:
        cells = (" ".join(cell.split()) for cell in row.cells if isinstance(cell, str))
        return [cell for cell in cells if cell and cell_number(cell, mark=".") is None]

    tops = (islice(sheet.rows, TITLE_ROWS + 1) for sheet in sheets(upload.data, upload.name))
    found = (header for top in tops for header in max(map(texts, top), key=len, default=list[str]()))
    return list(dict.fromkeys(found))[:_MOST_HEADERS]


def fit(upload: LossUpload) -> Fitted:
    headers = _headers(upload)
    try:
        table = parse_losses(upload.data, upload.name, upload.columns)
        fitted = fit_law(table, progress=lambda _: stop_if_cancelled())
    except (InputError, NoAnswerError) as error:
        return Fitted(headers, worded(error, "budget"))
    figures = pictures.fit_figures(fitted)
    cards = [
        Card("Your runs and their frontier", pictures.columns_read(fitted), figures["frontier"]),
        Card("Residuals", " ".join(pictures.findings(fitted)), figures["residuals"]),
        Card("Iso-FLOP curves of the fit", "Loss against size at equal FLOPs.", figures["iso_flop"]),
        Card("Constants", " ".join(fitted.notes), table=pictures.constants_table(fitted)),
    ]
    if fitted.skipped:
        rows = [(str(row.line), row.reason) for row in fitted.skipped]
        cards.append(
            Card("Rows left out", "The fit does not use these.", table=Table(("Line", "Why"), rows, 2))
        )
    law = fitted.law.to_file() | {"name": PurePath(upload.name).stem}
    return Fitted(headers, None, law, len(fitted.runs), cards)
