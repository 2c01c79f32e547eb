"""`meshplan calibrate`: a profile of a cluster, from what was measured on it."""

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
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job
from meshplan.spec.profile import Link, Profile

_FROM, _NCCL = "Measurements", "What an nccl-tests file leaves out"
Files = list[Path] | None
Text = str | None
Readings = list[tuple[Path, nccl.NcclReading]]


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


def _logged_jobs(
    paths: list[Path], flags: LaunchFlags, hardware: Text, chips: Text, gbit: Text, *, beside_nccl: bool
) -> tuple[list[Job], Text]:
    """The jobs of the logs, and --chips if it is left over to describe the nccl-tests."""
    if not beside_nccl:
        return [_job_in(path, flags, hardware, chips, scale_out_gbit_per_chip=gbit) for path in paths], None
    try:
        return [_job_in(path, flags, hardware, None) for path in paths], chips
    except InputError:  # perhaps a launch file does not say how many chips it ran on
        if not chips:
            raise
        return [_job_in(path, flags, hardware, chips) for path in paths], None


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


def _probed(ranks: Text) -> Profile | None:
    from meshplan.engine.support import require_torch

    require_torch()
    from meshplan.engine.probe import probe

    return probe(count_of("--ranks", ranks) if ranks else None)


def _hardware_name(stated: Cluster | None, bases: list[Profile], runs: list[Job], readings: Readings) -> str:
    """The chip that the profile is for: that of --hardware, an earlier profile, a run or a test."""
    names = [stated.hardware_name] if stated else []
    names += [each.hardware for each in bases]
    if len(set(names)) > 1:
        raise InputError(f"These measurements are of {' and '.join(dict.fromkeys(names))}. Keep to one chip.")
    names += [run.cluster.hardware_name for run in runs]
    names += filter(None, (chip_named_in(test.device) for _, each in readings for test in each.tests))
    if not names:
        raise InputError("The file does not name a chip that meshplan knows. Add --hardware.")
    return names[0]


def _measured_links(
    readings: Readings, name: str, stated: Cluster | None, of_run: Cluster | None, gbit: Text
) -> tuple[tuple[Link, ...], dict[str, float]]:
    """The links in the nccl-tests, and the chip's specified bandwidths if they are not the catalogue's."""
    if not readings:
        return (), {}
    for path, reading in readings:
        with naming(name_of(path)):
            for test in reading.tests:
                check_device(test.device, name)
    links = nccl.links(test for _, reading in readings for test in reading.tests)
    cluster = stated or of_run or options.cluster_of(name, "1")
    chip = chip_of(Cluster.parse(dict(cluster) | given(scale_out_gbit_per_chip=gbit), at="cluster"))
    for note in (*(note for _, reading in readings for note in reading.notes), *check_links(links, chip)):
        warn(note)
    if gbit or of_run or name not in hardware_names():
        return links, {key: getattr(chip, key) for key in ("scale_up_bandwidth", "scale_out_bandwidth")}
    return links, {}


def _median_error(times: list[tuple[float, float]]) -> float | None:
    return median(abs(estimated / measured - 1) for estimated, measured in times) if times else None


def _print(profile: Profile, fits: list[RunFit], summary: dict[str, Any]) -> None:
    for name, value in profile.figures.items():
        say(f"The profile sets the chip's {name} to {figure_text(name, value)}.")
    for link in profile.links:
        say(f"{describe(link)}, with a latency of {seconds(link.latency_s)}.")
    if fits:
        rows = table("run", "measured", "before", "after")
        for place, fit in enumerate(fits[:40], 1):
            errors = (f"{each / fit.measured_s - 1:+.1%}" for each in (fit.before_s, fit.after_s))
            rows.add_row(str(place if fit.id is None else fit.id), seconds(fit.measured_s), *errors)
        before, after = (summary[when]["median_error"] for when in ("before", "after"))
        if profile.figures or profile.links:
            say("")
        console().print(rows)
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
    ran, test_chips = _logged_jobs(jobs, launch, hardware, chips, scale_out_gbit, beside_nccl=bool(tests))
    stated = options.cluster_of(hardware, "1") if hardware else None
    listed = list(_listed_runs(runs or []))
    if stated:
        _check_hardware(stated.hardware_name, ran if tests else listed + ran)
    measured = [*listed, *_logged_runs(logs, ran)]
    check_measured(measured)
    check_possible(measured)
    if probe:
        if (probed := _probed(ranks)) is None:
            return  # under torchrun, the first rank writes the profile
        bases.append(probed)
    sizes = {name: count_of(f"--{name}", text) for name, text in given(chips=test_chips, nodes=nodes).items()}
    readings = [(path, nccl.read_nccl(path, collective=collective, **sizes)) for path in tests]

    name = _hardware_name(stated, bases, measured, readings)
    own = next((run.cluster for run in measured if run.cluster.hardware_name == name), None)
    links, link_figures = _measured_links(readings, name, stated, own, scale_out_gbit)
    figures = {key: value for each in bases for key, value in each.figures.items()} | link_figures
    result = Profile.parse(
        {
            "hardware": name,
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
        "before": {"median_error": _median_error([(fit.before_s, fit.measured_s) for fit in fits])},
        "after": {"median_error": _median_error([(fit.after_s, fit.measured_s) for fit in fits])},
    }
    save_json(output, result.to_dict(), force=force)
    if as_json:
        print_json(
            {"hardware": result.hardware, **summary, "runs": fits, "links": result.links, "figures": figures}
        )
    else:
        _print(result, fits, summary)
    warn(f"Wrote {output}. Pass it as --profile to any command that prices a job, such as plan.")
