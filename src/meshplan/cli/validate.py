"""meshplan validate"""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from meshplan.cli.options import ProfileOption, profile_of
from meshplan.cli.output import (
    ForceFlag,
    JsonFlag,
    ReportOption,
    console,
    print_json,
    progress_bar,
    say,
    table,
    warn,
)
from meshplan.errors import InputError
from meshplan.evidence.calibrate import check_measured
from meshplan.evidence.left_out import in_sample, left_out
from meshplan.evidence.published import published_runs
from meshplan.evidence.scores import BASES, Errors, Scores, headlines
from meshplan.evidence.validate import validate
from meshplan.files import check_writable, write_text
from meshplan.readers.jobs import BadJob, read_jobs
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile


def _own_scores(path: Path, profile: Profile | None) -> Scores:
    entries = read_jobs(path)
    runs, bad = [e for e in entries if isinstance(e, Job)], [e for e in entries if isinstance(e, BadJob)]
    if not runs:
        raise InputError(bad[0].error)
    for entry in bad[:10]:
        warn(f"Counted as 100% off: {entry.error}")
    check_measured(runs)
    return validate(runs, profile, Counter(entry.source for entry in bad), warn)


def _left_out_scores() -> Scores:
    with progress_bar(shown=True) as bar:
        task = bar.add_task("Refitting without each project", total=None)
        return left_out(lambda done, total: bar.update(task, completed=done, total=total)).scores


def _print_errors(title: str, groups: dict[str, Errors]) -> None:
    if groups:
        rows = table(title, "runs", "median", "90th", "bias")
        for name, errors in groups.items():
            rows.add_row(
                name, str(errors.runs), f"{errors.median:.1%}", f"{errors.p90:.1%}", f"{errors.bias:+.1%}"
            )
        console().print("", rows)


def command(
    runs: Annotated[
        Path | None,
        typer.Argument(metavar="[RUNS]", help="Jobs with measurements. Default: the published runs."),
    ] = None,
    leave_out: Annotated[
        bool,
        typer.Option("--leave-out", help="Score each published project by a fit without it: the accuracy."),
    ] = False,
    profile: ProfileOption = None,
    report: ReportOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Score estimates against measured runs."""
    check_writable(filter(None, [report]), force=force)
    if leave_out and (runs or profile):
        raise InputError(
            "--leave-out refits on the published runs alone. Leave out RUNS and --profile, or the flag."
        )
    measured = profile_of(profile)
    if leave_out:
        scores = _left_out_scores()
    else:
        scores = (
            _own_scores(runs, measured)
            if runs
            else validate(published_runs(), measured)
            if measured
            else in_sample()
        )
    if as_json:
        print_json(scores)
    else:
        say(BASES[scores.basis], style="bold")
        say(*headlines(scores))
        for title, part in scores.apart.items():
            say(f"\n{title.capitalize()}:", style="bold")
            say(*headlines(part))
        _print_errors("step time by kind", scores.by_kind)
        _print_errors("by hardware", scores.by_hardware)
        _print_errors("by trainer", scores.by_trainer)
        _print_errors("by project", scores.by_project)
        _print_errors("by source", scores.by_source)
        _print_errors("memory by source", scores.memory_by_source)
    if report:
        from meshplan.charts.accuracy import accuracy_report

        write_text(report, accuracy_report(scores), force=force)
        warn(f"Wrote {report}.")
