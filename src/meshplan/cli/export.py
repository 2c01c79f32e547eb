"""meshplan export"""

from pathlib import Path
from typing import Annotated

import typer

from meshplan.cli.output import ForceFlag, JsonFlag, console, print_json, say
from meshplan.handoff.export import Export, export_files, read_job_for, write_export
from meshplan.trainers.registry import EXPORT_TARGETS


def print_export(export: Export, paths: list[Path]) -> None:
    out = console()
    out.print(f"Wrote, for {EXPORT_TARGETS[export.trainer].title} {export.version}:", style="bold")
    for line in [*(f"  {path}" for path in paths), "\nSupply these as environment variables:"]:
        out.print(line, soft_wrap=True)
    for line in export.supply:
        out.print(f"  {line}", soft_wrap=True)
    say("", *export.notes, style="dim")


def command(
    job_file: Annotated[Path, typer.Argument(metavar="JOB_FILE", help="A file of one job (- for stdin).")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    to: Annotated[
        str | None,
        typer.Option(
            "--to", "--trainer", metavar="NAME", help=f"{', '.join(EXPORT_TARGETS)}. Default: the job's own."
        ),
    ] = None,
    slurm: Annotated[bool, typer.Option("--slurm", help="Also write a Slurm script.")] = False,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write launch.sh and a trainer's configuration for a job."""
    export = export_files(read_job_for(job_file, to), to, slurm=slurm)
    paths = write_export(export, output, force=force)
    if as_json:
        shown = {key: value for key, value in vars(export).items() if key != "job"}
        print_json(shown | {"files": [str(path) for path in paths]})
    else:
        print_export(export, paths)
