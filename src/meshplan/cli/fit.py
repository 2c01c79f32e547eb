"""`meshplan fit`: a scaling law from a table of runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from meshplan.cli.options import count_of, given, text_option
from meshplan.cli.output import (
    ForceFlag,
    JsonFlag,
    ReportOption,
    print_json,
    progress_bar,
    save_json,
    say,
    warn,
)
from meshplan.cli.tables import print_table
from meshplan.files import check_writable, write_text

if TYPE_CHECKING:
    from meshplan.laws.result import Fit
    from meshplan.readers.losses import LossTable


def _column(role: str, what: str) -> Any:
    return text_option(
        f"--{role}-column", "HEADER", f"The column of {what}.", "Columns, if not found by name"
    )


def command(
    losses: Annotated[
        Path, typer.Argument(metavar="LOSSES", help="One run a row: CSV, TSV, JSON Lines or xlsx.")
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="FILE", help="Save the law for `budget --law`.")
    ] = None,
    resamples: Annotated[
        str, typer.Option("--resamples", metavar="N", help="Bootstrap resamples; 0 for no intervals.")
    ] = "1000",
    params_column: Annotated[str | None, _column("params", "parameter counts")] = None,
    tokens_column: Annotated[str | None, _column("tokens", "training tokens")] = None,
    flops_column: Annotated[str | None, _column("flops", "training FLOPs, in place of tokens")] = None,
    loss_column: Annotated[str | None, _column("loss", "final losses")] = None,
    unique_tokens_column: Annotated[str | None, _column("unique-tokens", "unique tokens")] = None,
    report: ReportOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Fit a scaling law to your own runs."""
    from meshplan.readers.losses import read_losses

    written = [path for path in (output, report) if path]
    check_writable(written, force=force, inputs=[losses])
    draws = 0 if resamples == "0" else count_of("--resamples", resamples)
    columns = given(
        params=params_column,
        tokens=tokens_column,
        flops=flops_column,
        loss=loss_column,
        unique_tokens=unique_tokens_column,
    )
    fit = _with_progress(read_losses(losses, columns), draws)
    if output:
        save_json(output, fit.law.to_file(), force=force)
    if report:
        from meshplan.charts.laws import fit_report

        write_text(report, fit_report(fit), force=force)
    if as_json:
        print_json(fit)
    else:
        _show(fit)
    for row in fit.skipped:
        warn(f"Left out line {row.line}: {row.reason}.")
    for message in (*fit.warnings, *(f"Wrote {path}." for path in written)):
        warn(message)


def _with_progress(table: "LossTable", resamples: int) -> "Fit":
    from meshplan.laws.fit import fit_law

    with progress_bar(shown=resamples > 0) as bar:
        task = bar.add_task("Bootstrap", total=resamples)
        return fit_law(table, resamples, lambda done: bar.update(task, completed=done))


def _show(fit: "Fit") -> None:
    from meshplan.charts import laws as view

    say(fit.law.title, style="bold")
    say(f"{fit.law.formula}\n")
    print_table(view.constants_table(fit))
    print_table(view.allocations_table(fit))
    say(*view.findings(fit))
    say(view.columns_read(fit), *fit.notes, style="dim")
