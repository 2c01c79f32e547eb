"""`meshplan diagnose`: why a run is slow, or ran out of memory."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from meshplan.charts.diagnosis import diagnosis_report, diagnosis_tables, suspect_heading
from meshplan.cli import options
from meshplan.cli.job_flags import ClusterFlags, with_flag_groups
from meshplan.cli.launch_flags import LaunchFlags, job_or_launch
from meshplan.cli.options import amount_of, profile_of, text_option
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
from meshplan.cli.recipe_flags import RecipeFlags
from meshplan.diagnosis.diagnose import diagnose
from meshplan.diagnosis.result import Diagnosis
from meshplan.errors import InputError
from meshplan.files import check_writable, write_text
from meshplan.launch_files.config_format import Given

_RUN = "What the run left behind"
_TRACE_SUFFIXES = (".json", ".json.gz")
_LOG_SUFFIXES = (".log", ".out", ".err", ".log.gz")
_NO_DIGITS = str.maketrans("", "", "0123456789")
Files = list[Path] | None
Text = str | None


def _is_trace(path: Path) -> bool:
    """Traces are named for what they are, or are too large for a launch file."""
    name = path.name.lower()
    large = os.path.isfile(path) and os.path.getsize(path) > 2**19
    return name.endswith((".json.gz", ".trace.json")) or (large and name.endswith(".json"))


def _job_among(files: Sequence[Path], logs: list[Path], traces: list[Path], *, measured: bool) -> Path | None:
    """A shell turns `--trace rank*.json` into one option and many arguments, which go back to their lists."""
    others = []
    for path in files:
        if any(_alike(path, each) for each in traces) or _is_trace(path):
            traces.append(path)
        elif any(_alike(path, each) for each in logs) or path.name.lower().endswith(_LOG_SUFFIXES):
            logs.append(path)
        else:
            others.append(path)
    # A .txt file may hold a launch command, but not if the job is elsewhere or nothing else was measured.
    texts = [path for path in others if path.suffix.lower() == ".txt"]
    if len(texts) < len(others) or not (measured or logs or traces):
        logs += texts
        others = [path for path in others if path not in texts]
    if len(others) > 1:
        raise InputError(
            f"{others[0]} and {others[1]} cannot both be the job. Put --log or --trace before one of them."
        )
    return others[0] if others else None


def _alike(path: Path, other: Path) -> bool:
    """Whether two names differ only in their numbers, as the files of ranks do."""
    return str(path).translate(_NO_DIGITS) == str(other).translate(_NO_DIGITS)


def _in_folders(paths: Sequence[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """The paths, with each folder replaced by its files that have one of the suffixes."""
    files = []
    for path in paths:
        if not os.path.isdir(path):
            files.append(path)
        elif inside := sorted(each for each in path.rglob("*") if each.name.lower().endswith(suffixes)):
            files += inside
        else:
            raise InputError(f"{path} holds no {' or '.join(suffixes)} file. Name the files themselves.")
    return files


def _share(text: str) -> float:
    """22%, 22 and 0.22 are the same MFU."""
    value = amount_of("--mfu", text.removesuffix("%").strip())
    return value / 100 if text.endswith("%") or value > 1 else value


def _seconds(text: str) -> float:
    text = text.removesuffix("/it")  # as a progress bar prints it
    scale = 1e-3 if text.endswith("ms") else 1.0
    return scale * amount_of("--step-time", text.removesuffix("ms").removesuffix("s").strip())


def _print(result: Diagnosis) -> None:
    say(result.summary, style="bold")
    for place, each in enumerate(result.suspects, 1):
        say(f"\n{place}. {suspect_heading(each)}", style="bold")
        say(each.evidence, f"Test: {each.test}", f"Fix: {each.fix}")
    for title, content in diagnosis_tables(result).items():
        rows = table(*content.headers, left=content.left)
        for row in content.rows:
            rows.add_row(*row)
        say(f"\n{title}", style="bold")
        console().print(rows)
    if result.notes:
        say("\nNotes", style="bold")
        say(*result.notes)


@with_flag_groups
def command(
    files: Annotated[
        Files,
        typer.Argument(
            metavar="[JOB_FILE|LAUNCH_FILE]",
            help="The job that ran, or its launch script or config.",
            show_default=False,
        ),
    ] = None,
    *,
    logs: Annotated[
        Files, text_option("--log", "FILE", "A trainer's log, or an out-of-memory message.", _RUN)
    ] = None,
    traces: Annotated[
        Files, text_option("--trace", "FILE…", "PyTorch profiler traces, or their folder.", _RUN)
    ] = None,
    nccl: Annotated[Files, text_option("--nccl", "FILE", "Output of nccl-tests on its nodes.", _RUN)] = None,
    step_time: Annotated[
        Text, text_option("--step-time", "SECONDS", "The time of one optimizer step.", _RUN)
    ] = None,
    tokens_per_s: Annotated[
        Text, text_option("--tokens-per-s", "N", "The total over all chips.", _RUN)
    ] = None,
    mfu: Annotated[Text, text_option("--mfu", "PERCENT", "Model FLOPs utilization, as logged.", _RUN)] = None,
    hardware: options.HardwareOption = None,
    chips: options.ChipsOption = None,
    cluster: ClusterFlags,
    profile: options.ProfileOption = None,
    launch: LaunchFlags,
    recipe: RecipeFlags,
    report: ReportOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Say why a run is slow or ran out of memory, and what to change."""
    inputs = [path for each in (files, logs, traces, nccl) for path in each or ()]
    check_writable([report] if report else [], force=force, inputs=inputs)
    logs, traces = list(logs or []), list(traces or [])
    known = replace(launch.known(hardware, chips, cluster.keys()), recipe=recipe.keys())
    path = _job_among(files or [], logs, traces, measured=bool(nccl or step_time or tokens_per_s or mfu))
    if path is None and replace(known, cluster={}) != Given():
        raise InputError("Some of these flags describe a job. Give the job, or its launch file, too.")
    if path is None and known.cluster:
        warn("Without a job, the flags for the cluster are not used.")
    ran = job_or_launch(path, known) if path else None
    logs, traces = _in_folders(logs, _LOG_SUFFIXES), _in_folders(traces, _TRACE_SUFFIXES)
    with progress_bar(shown=bool(traces)) as bar:
        task = bar.add_task("Reading traces", total=sum(map(os.path.getsize, filter(os.path.isfile, traces))))
        result = diagnose(
            ran,
            logs=logs,
            traces=traces,
            nccl=nccl or (),
            step_time_s=None if step_time is None else _seconds(step_time),
            tokens_per_s=None if tokens_per_s is None else amount_of("--tokens-per-s", tokens_per_s),
            mfu=None if mfu is None else _share(mfu),
            profile=profile_of(profile),
            progress=lambda size: bar.advance(task, size),
        )
    if report:
        write_text(report, diagnosis_report(result), force=force)
    if as_json:
        print_json(result)
    else:
        _print(result)
    if report:
        warn(f"Wrote {report}.")
