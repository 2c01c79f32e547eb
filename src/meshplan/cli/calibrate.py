"""meshplan calibrate"""

import re
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from meshplan.catalog.hardware import chip_of, hardware_names
from meshplan.cli import options
from meshplan.cli.hardware import figure_text
from meshplan.cli.options import count_of, given, profile_of, text_option
from meshplan.cli.output import ForceFlag, JsonFlag, console, print_json, save_json, say, table, warn
from meshplan.errors import InputError
from meshplan.evidence.calibrate import RunFit, check_measured, check_possible, run_fits
from meshplan.evidence.links import check_links, describe
from meshplan.files import check_writable
from meshplan.formatting import seconds
from meshplan.readers import nccl
from meshplan.readers.hardware import load_hardware
from meshplan.readers.jobs import BadJob, read_job, read_jobs
from meshplan.readers.logs import read_log
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile

_FROM, _NCCL = "Measurements", "What an nccl-tests file leaves out"
Files = list[Path] | None


def _job_in(path: Path, hardware: str | None) -> Job:
    if path.suffix.lower() not in options.SCRIPT_SUFFIXES:
        return read_job(path)
    from meshplan.handoff.launch import read_launch
    from meshplan.launch_files.config_format import Given

    try:
        return read_launch(path, Given(cluster=given(hardware=hardware and load_hardware(hardware)))).job
    except InputError as error:
        raise InputError(
            f"{error} For flags that calibrate lacks, make a job with `meshplan check -o FILE`."
        ) from None


def _runs_of(files: Files, log: Path | None, job: Path | None, hardware: str | None) -> list[Job]:
    runs = []
    for entry in (entry for path in files or [] for entry in read_jobs(path)):
        if isinstance(entry, BadJob):
            raise InputError(entry.error)
        runs.append(entry)
    if (log is None) != (job is None):
        raise InputError("--log and --job go together: the log has the times, and the job says what ran.")
    if log and job:
        ran = _job_in(job, hardware)
        reading = read_log(log, ran)
        for note in reading.notes:
            warn(note)
        runs.append(ran.model_copy(update={"measured": reading.measured, "id": ran.id or log.name}))
    check_measured(runs)
    check_possible(runs)
    return runs


def _named_in(device: str | None) -> str | None:
    """The catalogue's name for a driver's, where there is no doubt."""
    words = set(re.split(r"[^a-z0-9]+", (device or "").lower()))
    names = [name for name in hardware_names() if set(name.split("-")) <= words]
    return max(names, key=len, default=None)


def _print(profile: Profile, fits: list[RunFit], summary: dict[str, Any]) -> None:
    for name, value in profile.figures.items():
        say(f"{name} is {figure_text(name, value)}.")
    for link in profile.links:
        say(f"{describe(link)}, after {seconds(link.latency_s)}.")
    if fits:
        rows = table("run", "measured", "before", "after")
        for place, fit in enumerate(fits[:40], 1):
            errors = (f"{each / fit.measured_s - 1:+.1%}" for each in (fit.before_s, fit.after_s))
            rows.add_row(str(place if fit.id is None else fit.id), seconds(fit.measured_s), *errors)
        before, after = (summary[when]["median_error"] for when in ("before", "after"))
        console().print(*[""] * bool(profile.figures or profile.links), rows)
        say(f"\nThe median error on these runs goes from {before:.1%} to {after:.1%} (in sample).")


def command(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The profile to write.")],
    runs: Annotated[Files, text_option("--runs", "FILE", "Jobs with their measurements.", _FROM)] = None,
    tests: Annotated[
        Files, text_option("--nccl", "FILE", "Output of nccl-tests or rccl-tests.", _FROM)
    ] = None,
    log: Annotated[Path | None, text_option("--log", "FILE", "A trainer's log.", _FROM)] = None,
    job: Annotated[
        Path | None, text_option("--job", "FILE", "The job, or the launch script, of the log.", _FROM)
    ] = None,
    probe: Annotated[
        bool, typer.Option("--probe", help="Measure this machine. Needs torch.", rich_help_panel=_FROM)
    ] = False,
    ranks: Annotated[str | None, text_option("--ranks", "N", "Ranks for --probe to start.", _FROM)] = None,
    profile: Annotated[Path | None, text_option("--profile", "FILE", "A profile to add to.", _FROM)] = None,
    hardware: options.HardwareOption = None,
    scale_out_gbit: options.ScaleOutOption = None,
    collective: Annotated[
        str | None, text_option("--collective", "NAME", "Such as all_reduce.", _NCCL)
    ] = None,
    chips: Annotated[str | None, text_option("--chips", "N", "Ranks in the test.", _NCCL)] = None,
    nodes: Annotated[str | None, text_option("--nodes", "N", "Nodes in the test.", _NCCL)] = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a profile of your cluster, from any mix of runs, nccl-tests output, a log and a probe."""
    check_writable([output], force=force)
    if not (runs or tests or log or job or probe):
        raise InputError(
            "There is nothing to calibrate from. Give --runs, --nccl, --log with --job, or --probe."
        )
    for flag in (
        given(collective=collective, chips=chips, nodes=nodes, scale_out_gbit=scale_out_gbit)
        if not tests
        else ()
    ):
        raise InputError(
            f"--{flag.replace('_', '-')} describes an nccl-tests file. Add --nccl, or leave it out."
        )
    if ranks and not probe:
        raise InputError("--ranks says how many ranks --probe starts. Add --probe, or leave it out.")
    bases, measured = [base] if (base := profile_of(profile)) else [], _runs_of(runs, log, job, hardware)
    if probe:
        from meshplan.engine.support import require_torch

        require_torch()
        from meshplan.engine.probe import probe as measure

        if (probed := measure(count_of("--ranks", ranks) if ranks else None)) is None:
            return  # under torchrun, the first rank writes the profile
        bases.append(probed)
    sizes = {name: count_of(f"--{name}", text) for name, text in given(chips=chips, nodes=nodes).items()}
    readings = [nccl.read_nccl(path, collective=collective, **sizes) for path in tests or []]
    found = [test for reading in readings for test in reading.tests]
    stated = options.cluster_of(hardware, "1") if hardware else None
    names = [stated.hardware_name] if stated else []
    names += [each.hardware for each in bases]
    if len(set(names)) > 1:
        raise InputError(f"These measurements are of {' and '.join(dict.fromkeys(names))}. Keep to one chip.")
    names += [run.cluster.hardware_name for run in measured]
    names += filter(None, (_named_in(test.device) for test in found))
    if not names:
        raise InputError("The file does not name a chip that meshplan knows. Add --hardware.")
    figures, links = (
        {k: v for each in bases for k, v in each.figures.items()},
        nccl.links(found) if found else (),
    )
    if links:
        own = [run.cluster for run in measured if run.cluster.hardware_name == names[0]]
        cluster = stated or (own[0] if own else options.cluster_of(names[0], "1"))
        chip = chip_of(
            cluster.parse(dict(cluster) | given(scale_out_gbit_per_chip=scale_out_gbit), at="cluster")
        )
        for note in (*(note for reading in readings for note in reading.notes), *check_links(links, chip)):
            warn(note)
        if scale_out_gbit or own or names[0] not in hardware_names():
            figures |= {name: getattr(chip, name) for name in ("scale_up_bandwidth", "scale_out_bandwidth")}
    result = Profile.parse(
        {
            "hardware": names[0],
            "figures": figures,
            "links": (*(link for each in bases for link in each.links), *links),
            "runs": (*(run for each in bases for run in each.runs), *measured),
        }
    )
    fits = run_fits(result)
    summary = {
        when: {
            "median_error": median(abs(getattr(fit, f"{when}_s") / fit.measured_s - 1) for fit in fits)
            if fits
            else None
        }
        for when in ("before", "after")
    }
    save_json(output, result.to_dict(), force=force)
    if as_json:
        print_json(
            {"hardware": result.hardware, **summary, "runs": fits, "links": result.links, "figures": figures}
        )
    else:
        _print(result, fits, summary)
    warn(f"Wrote {output}. Pass it to any pricing command with --profile.")
