"""All that a run left behind, read and reduced to one step time and the evidence around it."""

from collections.abc import Sequence
from dataclasses import dataclass

from meshplan.diagnosis.baseline import Baseline
from meshplan.diagnosis.steps import Series
from meshplan.diagnosis.traced import Traced
from meshplan.errors import InputError, Key
from meshplan.evidence.links import check_links, describe, is_far_below
from meshplan.formatting import seconds
from meshplan.readers import nccl as nccl_tests
from meshplan.readers.devices import check_device
from meshplan.readers.log_clues import Clues
from meshplan.readers.logs import LogReading, read_whole_log
from meshplan.readers.oom import OutOfMemory
from meshplan.readers.stream import Progress, Source, source_name
from meshplan.readers.text import naming
from meshplan.spec.profile import Link


@dataclass(frozen=True)
class StatedSpeed:
    """The speed as the user gives it."""

    step_s: float | None
    tokens_per_s: float | None
    mfu: float | None

    def __post_init__(self) -> None:
        for name, value, most in (
            ("The step time", self.step_s, 1e6),
            ("The number of tokens a second", self.tokens_per_s, 1e12),
            ("The MFU", self.mfu, 10),
        ):
            if value is not None and not 1e-6 <= value <= most:
                raise InputError(f"{name} is {value:g}, which no run could measure. Check the unit.")
        if self.step_s and self.tokens_per_s:
            raise InputError("The step time and the tokens a second both give the speed. Give one of them.")


@dataclass(frozen=True)
class Measurements:
    step_s: float | None
    from_mfu: bool  # the step time was worked out from a reported MFU
    mfu: float | None
    series: Series
    clues: Clues
    failure: OutOfMemory | None
    traced: Traced | None
    links: tuple[Link, ...]
    notes: tuple[str, ...]


def measure(
    baseline: Baseline | None,
    stated: StatedSpeed,
    *,
    logs: Sequence[Source],
    traces: Sequence[Source],
    nccl: Sequence[Source],
    progress: Progress | None,
) -> Measurements:
    """The step time is the one stated, or else a log's, a trace's, the job's own, or what the MFU implies."""
    job, notes = baseline.job if baseline else None, list[str]()
    step_s = _stated_step(stated, baseline, notes) if baseline else None
    links = _links(nccl, baseline, notes) if baseline else ()
    traced = Traced.read(traces, baseline, progress) if traces else None
    read = [read_whole_log(source, job) for source in logs]
    timing = _longest([log.timing for log in read if isinstance(log.timing, LogReading)], notes)
    failures = [log.out_of_memory for log in read if log.out_of_memory]
    failure = max(failures, key=lambda each: each.detail, default=None)
    clues = Clues.joined([log.clues for log in read])
    notes += [note for log in read for note in log.notes]
    notes += traced.notes if traced else ()

    if step_s and timing:
        notes.append(f"The speed that was given is used, not the log's {seconds(timing.step_time_s)} a step.")
    elif timing:
        step_s = timing.step_time_s
    if not step_s and traced and traced.marks_steps:
        step_s = traced.step_s
    if not (step_s or failure) and job and job.measured:
        step_s, failure = job.measured.step_time_s, OutOfMemory("pytorch") if job.measured.oom else None
    from_mfu = bool(stated.mfu and not step_s)
    if not step_s and baseline and stated.mfu:
        step_s = baseline.step_s * baseline.plan.estimate.mfu / stated.mfu

    if not (step_s or failure) and "sigkill" in clues.quotes:
        failure = OutOfMemory("host")
    if read and not (timing or failure):
        if not (step_s or traced or links or clues.names_a_cause):
            raise InputError(str(read[0].timing))
        notes.append(f"{read[0].name} has no step times.")
    if not (step_s or traced or read or failure or links):
        raise InputError(
            "There is nothing to diagnose. Give a log, a trace, or a speed such as ", Key("mfu", "0.22"), "."
        )
    if not (step_s or failure):  # the tests are then all that there is to report
        notes += [f"In nccl-tests, {describe(link)}." for link in links]
    series = max(timing.series if timing else (), traced.series if traced else (), key=len)
    mfu = stated.mfu or clues.mfu
    return Measurements(step_s, from_mfu, mfu, series, clues, failure, traced, links, tuple(notes))


def _stated_step(stated: StatedSpeed, baseline: Baseline, notes: list[str]) -> float | None:
    if not stated.tokens_per_s:
        return stated.step_s
    step_s, chips = baseline.job.workload.tokens / stated.tokens_per_s, baseline.job.cluster.chips
    if chips >= 4 and step_s / chips > 0.6 * baseline.step_s:
        notes.append(
            f"{stated.tokens_per_s:,.0f} tokens/s is taken as the total over all chips. If it is for each "
            f"chip, as torchtitan and MaxText print it, give {stated.tokens_per_s * chips:.0f}."
        )
    return step_s


def _longest(timings: list[LogReading], notes: list[str]) -> LogReading | None:
    if not timings:
        return None
    longest = max(timings, key=lambda each: each.steps)
    notes += longest.notes
    if len(timings) > 1:
        notes.append("Several logs have steps. The times are from the one with the most.")
    return longest


def _links(sources: Sequence[Source], baseline: Baseline, notes: list[str]) -> tuple[Link, ...]:
    tests: list[nccl_tests.NcclTest] = []
    for source in sources:
        reading = nccl_tests.read_nccl(source)
        with naming(source_name(source)):
            for test in reading.tests:
                check_device(test.device, baseline.job.cluster.hardware_name)
        tests += reading.tests
        notes += reading.notes
    links = nccl_tests.links(tests)
    notes += check_links([link for link in links if not is_far_below(link, baseline.chip)], baseline.chip)
    return links
