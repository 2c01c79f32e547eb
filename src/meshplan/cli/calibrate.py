"""meshplan calibrate"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import typer

from meshplan.catalog.hardware import chip_of, hardware_names
from meshplan.cli import options
from meshplan.cli.hardware import figure_text
from meshplan.cli.job_flags import with_flag_groups
from meshplan.cli.launch_flags import LaunchFlags, holds_job, job_or_launch
from meshplan.cli.options import count_of, given, profile_of, text_option
from meshplan.cli.output import ForceFlag, JsonFlag, console, print_json, save_json, say, table, warn
from meshplan.errors import InputError
from meshplan.evidence.calibrate import RunFit, check_measured, check_possible, outlier_warnings, run_fits
from meshplan.evidence.links import check_links, describe
from meshplan.files import check_writable
from meshplan.formatting import seconds
from meshplan.readers import nccl
from meshplan.readers.devices import check_device, chip_named_in
from meshplan.readers.jobs import BadJob, read_jobs
from meshplan.readers.logs import read_log
from meshplan.readers.text import name_of, naming
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile

_FROM, _NCCL = "Measurements", "What an nccl-tests file leaves out"
Files = list[Path] | None


def _job_in(path: Path, flags: LaunchFlags, hardware: str | None, chips: str | None, **cluster: Any) -> Job:
    known = flags.known(hardware, chips, given(**cluster))
    if holds_job(path):  # it names its own hardware, which --hardware may not contradict
        known = replace(
            known, cluster={key: value for key, value in known.cluster.items() if key != "hardware"}
        )
    ran = job_or_launch(path, known)
    if isinstance(ran, Job):
        return ran
    for note in ran.notes:
        warn(note)
    return ran.job


def _logged_runs(logs: list[Path], jobs: list[Job]) -> Iterator[Job]:
    """Of one job for all the logs, or one for each."""
    for log, ran in zip(logs, jobs * len(logs) if len(jobs) == 1 else jobs, strict=True):
        reading = read_log(log, ran)
        for note in reading.notes:
            warn(note)
        name = log.name if ran.id is None or len(logs) > len(jobs) else ran.id
        yield ran.model_copy(update={"measured": reading.measured, "id": name})


def _listed_runs(files: list[Path]) -> Iterator[Job]:
    for entry in (entry for path in files for entry in read_jobs(path)):
        if isinstance(entry, BadJob):
            raise InputError(entry.error)
        yield entry


def _check_flags(logs: list[Path], jobs: list[Path], tests: list[Path], **flags: str | None) -> None:
    if bool(logs) != bool(jobs):
        raise InputError("--log and --job go together: the log has the times, and the job says what ran.")
    if len(jobs) not in (1, len(logs)):
        raise InputError(
            f"There are {len(jobs)} jobs for {len(logs)} logs. Give one --job, or one for each --log."
        )
    for flag in given(**flags) if not tests else ():
        if not (jobs and flag in ("chips", "scale_out_gbit")):
            raise InputError(
                f"--{flag.replace('_', '-')} describes an nccl-tests file. Add --nccl, or leave it out."
            )


def _check_hardware(hardware: str, runs: list[Job]) -> None:
    names = list(dict.fromkeys(run.cluster.hardware_name for run in runs))
    if names and hardware not in names:
        raise InputError(
            f"--hardware is {hardware}, but what ran was on {' and '.join(names)}. "
            "Leave --hardware out, or correct the job."
        )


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


@with_flag_groups
def command(
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The profile to write.")],
    runs: Annotated[Files, text_option("--runs", "FILE", "Jobs with their measurements.", _FROM)] = None,
    tests: Annotated[
        Files, text_option("--nccl", "FILE", "Output of nccl-tests or rccl-tests.", _FROM)
    ] = None,
    logs: Annotated[Files, text_option("--log", "FILE", "A trainer's log. Each is one run.", _FROM)] = None,
    jobs: Annotated[
        Files, text_option("--job", "FILE", "The job or launch file of all the logs, or of each.", _FROM)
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
    chips: Annotated[
        str | None, text_option("--chips", "N", "Ranks in the test, or chips of --job.", _NCCL)
    ] = None,
    nodes: Annotated[str | None, text_option("--nodes", "N", "Nodes in the test.", _NCCL)] = None,
    launch: LaunchFlags,
    spread: Annotated[
        bool, typer.Option("--spread", help="Let runs far from their estimate move unlike jobs too.")
    ] = False,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Write a profile of your cluster, from any mix of runs, nccl-tests output, a log and a probe."""
    check_writable(
        [output], force=force, inputs=[*(runs or ()), *(tests or ()), *(logs or ()), *(jobs or ())]
    )
    if not (runs or tests or logs or jobs or probe):
        raise InputError(
            "There is nothing to calibrate from. Give --runs, --nccl, --log with --job, or --probe."
        )
    logs, jobs, tests = logs or [], jobs or [], tests or []
    _check_flags(
        logs, jobs, tests, collective=collective, chips=chips, nodes=nodes, scale_out_gbit=scale_out_gbit
    )
    if not jobs and launch != LaunchFlags():
        raise InputError(
            "Some of these flags describe the job of a log. Add --log and --job, or leave them out."
        )
    if ranks and not probe:
        raise InputError("--ranks says how many ranks --probe starts. Add --probe, or leave it out.")
    bases = [base] if (base := profile_of(profile)) else []
    try:  # beside --nccl, --chips is the test's, unless the launch file cannot do without it
        of_job = {} if tests else {"scale_out_gbit_per_chip": scale_out_gbit}
        ran = [_job_in(path, launch, hardware, None if tests else chips, **of_job) for path in jobs]
    except InputError:
        if not (tests and chips):
            raise
        ran, chips = [_job_in(path, launch, hardware, chips) for path in jobs], None
    stated = options.cluster_of(hardware, "1") if hardware else None
    listed = list(_listed_runs(runs or []))
    if stated:
        _check_hardware(stated.hardware_name, ran if tests else listed + ran)
    measured = [*listed, *_logged_runs(logs, ran)]
    check_measured(measured)
    check_possible(measured)
    if probe:
        from meshplan.engine.support import require_torch

        require_torch()
        from meshplan.engine.probe import probe as measure

        if (probed := measure(count_of("--ranks", ranks) if ranks else None)) is None:
            return  # under torchrun, the first rank writes the profile
        bases.append(probed)
    sizes = {name: count_of(f"--{name}", text) for name, text in given(chips=chips, nodes=nodes).items()}
    readings = [nccl.read_nccl(path, collective=collective, **sizes) for path in tests]
    found = [test for reading in readings for test in reading.tests]
    names = [stated.hardware_name] if stated else []
    names += [each.hardware for each in bases]
    if len(set(names)) > 1:
        raise InputError(f"These measurements are of {' and '.join(dict.fromkeys(names))}. Keep to one chip.")
    names += [run.cluster.hardware_name for run in measured]
    names += filter(None, (chip_named_in(test.device) for test in found))
    if not names:
        raise InputError("The file does not name a chip that meshplan knows. Add --hardware.")
    for path, reading in zip(tests, readings, strict=True):
        with naming(name_of(path)):
            for test in reading.tests:
                check_device(test.device, names[0])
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
            "spread": spread or any(each.spread for each in bases) or None,
        }
    )
    for note in outlier_warnings(result)[:20]:
        warn(note)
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
