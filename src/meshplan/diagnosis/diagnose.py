"""From a job and what its run left behind to a diagnosis. Given texts, it touches no file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshplan.diagnosis.baseline import Baseline
from meshplan.diagnosis.memory import memory_summary, memory_suspects
from meshplan.diagnosis.named import clue_suspects, doubled_mfu, link_suspects, mfu_suspects
from meshplan.diagnosis.result import Diagnosis, Suspect, Verdict, ranked
from meshplan.diagnosis.steps import Series, shape_of, thinned
from meshplan.diagnosis.trace_suspects import allows, trace_suspects
from meshplan.diagnosis.traced import Traced
from meshplan.diagnosis.verdict import summary_of, verdict_of
from meshplan.diagnosis.what_if import layout_findings, single_changes, switches_left_off, unseen_causes
from meshplan.errors import InputError, Key
from meshplan.evidence.links import check_links, is_far_below, may_overstate
from meshplan.formatting import seconds
from meshplan.handoff.launch import Launch
from meshplan.readers import nccl as nccl_tests
from meshplan.readers.devices import check_device
from meshplan.readers.log_clues import Clues
from meshplan.readers.logs import LogReading, read_whole_log
from meshplan.readers.oom import OutOfMemory
from meshplan.readers.stream import Progress, Source, source_name
from meshplan.readers.text import naming
from meshplan.spec.job import Job
from meshplan.spec.profile import Link, Profile

_NOTICED = 1.1  # times the expected step: in a slower run, a cause that the log names is a suspect


@dataclass(frozen=True)
class _Run:
    """All that was measured."""

    step_s: float | None
    from_mfu: bool  # the step time was worked out from a reported MFU
    mfu: float | None
    series: Series
    clues: Clues
    failure: OutOfMemory | None
    traced: Traced | None
    links: tuple[Link, ...]


def diagnose(
    job: Job | Launch | None = None,
    *,
    logs: Sequence[Source] = (),
    traces: Sequence[Source] = (),
    nccl: Sequence[Source] = (),
    step_time_s: float | None = None,
    tokens_per_s: float | None = None,
    mfu: float | None = None,
    profile: Profile | None = None,
    progress: Progress | None = None,
) -> Diagnosis:
    """With a launch, fixes are worded in its options. `mfu` is a share. `progress` follows the traces."""
    launch = job if isinstance(job, Launch) else None
    job = job.job if isinstance(job, Launch) else job
    baseline, notes = Baseline(job, launch, profile) if job else None, _launch_notes(launch)
    stated_s = _stated_step(baseline, step_time_s, tokens_per_s, mfu, bool(nccl or profile))
    links = _links(nccl, baseline, notes) if baseline else ()
    run = _run(
        baseline, logs, Traced.read(traces, baseline, progress) if traces else None, stated_s, mfu, notes
    )
    run = replace(run, links=links)
    estimate = baseline.plan.estimate if baseline else None
    verdict: Verdict = "out of memory" if run.failure else verdict_of(estimate, run.step_s)
    if run.failure:
        suspects, summary = ranked(memory_suspects(run.failure, baseline)), memory_summary(run.failure)
        if run.series:
            notes.append(
                f"It ran until step {run.series[-1][0]:,}, so a longer batch, evaluation or a leak tipped it."
            )
    else:
        suspects = ranked(_slowness(run, baseline, verdict, notes))
        summary = summary_of(verdict, baseline, run.step_s, suspects)
    traced = run.traced
    return Diagnosis(
        verdict=verdict,
        summary=summary,
        expected_s=baseline.step_s if baseline else None,
        expected_range_s=estimate.step_time_range_s if estimate else None,
        measured_s=run.step_s,
        suspects=suspects,
        devices=traced.devices() if traced else (),
        parts=tuple(traced.parts.values()) if traced else (),
        traffic=tuple(traced.collectives.traffic.values()) if traced else (),
        steps=thinned(run.series),
        notes=tuple(dict.fromkeys(notes)),
    )


def _launch_notes(launch: Launch | None) -> list[str]:
    if launch is None:
        return []
    unread = (*launch.unmodelled, *launch.unseen)
    listed = ", ".join(unread[:12]) + ", …" * (len(unread) > 12)
    return [
        *launch.notes,
        *[f"These may change time or memory, and are not modelled: {listed}"] * bool(unread),
    ]


def _stated_step(
    baseline: Baseline | None, step_s: float | None, tokens_per_s: float | None, mfu: float | None, more: bool
) -> float | None:
    for name, value, most in (
        ("The step time", step_s, 1e6),
        ("The number of tokens a second", tokens_per_s, 1e12),
        ("The MFU", mfu, 10),
    ):
        if value is not None and not 1e-6 <= value <= most:
            raise InputError(f"{name} is {value:g}, which no run could measure. Check the unit.")
    if step_s and tokens_per_s:
        raise InputError("The step time and the tokens a second both give the speed. Give one of them.")
    if baseline is None:
        if step_s or tokens_per_s or mfu or more:
            raise InputError("There is nothing to compare with. Give the job, or its launch file, too.")
        return None
    return baseline.job.workload.tokens / tokens_per_s if tokens_per_s else step_s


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


def _run(
    baseline: Baseline | None,
    sources: Sequence[Source],
    traced: Traced | None,
    stated_s: float | None,
    mfu: float | None,
    notes: list[str],
) -> _Run:
    job = baseline.job if baseline else None
    logs = [read_whole_log(source, job) for source in sources]
    timed = [log.timing for log in logs if isinstance(log.timing, LogReading)]
    timing = max(timed, key=lambda each: each.steps, default=None)
    failures = [log.out_of_memory for log in logs if log.out_of_memory]
    failure = max(failures, key=lambda each: each.detail, default=None)
    clues = Clues.joined([log.clues for log in logs])
    notes += (*(timing.notes if timing else ()), *(traced.notes if traced else ()))
    if len(timed) > 1:
        notes.append("Several logs have steps. The one with the most gives the times.")
    if stated_s and timing:
        notes.append(f"The speed that was given is used, not the log's {seconds(timing.step_time_s)} a step.")
    step_s = (
        stated_s
        or (timing and timing.step_time_s)
        or (traced and traced.marks_steps and traced.step_s)
        or None
    )
    if job and job.measured and not (step_s or failure):
        step_s, failure = job.measured.step_time_s, OutOfMemory("pytorch") if job.measured.oom else None
    from_mfu = bool(mfu and not step_s)
    if baseline and mfu and not step_s:
        step_s = baseline.step_s * baseline.plan.estimate.mfu / mfu
    if logs and not (timing or failure):
        if not (step_s or traced or clues.names_a_cause):
            raise InputError(str(logs[0].timing))
        notes.append(f"{logs[0].name} has no step times.")
    if not (step_s or traced or logs or failure):
        raise InputError(
            "There is nothing to diagnose. Give a log, a trace, or a speed such as ", Key("mfu", "0.22"), "."
        )
    series = timing.series if timing else traced.series if traced else ()
    if traced and len(traced.series) > len(series):
        series = traced.series
    return _Run(step_s, from_mfu, mfu or clues.mfu, series, clues, failure, traced, ())


def _slowness(run: _Run, baseline: Baseline | None, verdict: Verdict, notes: list[str]) -> list[Suspect]:
    """In the order that breaks ties between suspects that are equally sure."""
    step_s, traced = run.step_s, run.traced
    gap_s = step_s - baseline.step_s if baseline and step_s else None
    shape = shape_of(run.series, run.clues.steps, experts=bool(baseline and baseline.job.model.moe))
    notes += shape.notes
    healthy = verdict in ("as expected", "faster than expected")
    suspects = trace_suspects(traced, healthy=healthy) if traced else []
    # A few profiled steps are too unsteady to show any shape but a rhythm.
    from_trace = traced is not None and run.series == traced.series
    suspects += [each for each in shape.suspects if not from_trace or each.cause == "periodic-pauses"]
    named = [
        *clue_suspects(run.clues, baseline, gap_s),
        *(link_suspects(run.links, baseline) if baseline else ()),
    ]
    if baseline and step_s and step_s < _NOTICED * baseline.step_s:
        notes += [f"{each.evidence} The step time shows no cost of it." for each in named]
    else:
        suspects += named
    if not (baseline and step_s and gap_s is not None):
        return suspects
    if run.mfu:
        suspects += (
            doubled_mfu(run.mfu, baseline) if run.from_mfu else mfu_suspects(run.mfu, baseline, step_s)
        )
    if verdict in ("slow", "a little slow"):
        suspects += _from_the_model(run, baseline, step_s, suspects, notes, slow=verdict == "slow")
    better, remarks = layout_findings(baseline)
    notes += remarks
    return [*suspects, *switches_left_off(baseline), *better]


def _from_the_model(
    run: _Run, baseline: Baseline, step_s: float, found: list[Suspect], notes: list[str], *, slow: bool
) -> list[Suspect]:
    gap_s, causes = step_s - baseline.step_s, {each.cause for each in found}
    guesses = single_changes(baseline, step_s)
    steady = [each for each in found if each.cause != "periodic-pauses"]  # pauses leave the median alone
    if any(each.certainty == "shown" and (each.explains_s or 0) >= gap_s / 2 for each in steady):
        return [each for each in guesses if each.cause in causes]
    tested = {
        "network" if link.nodes > 1 else "node-links" for link in run.links if not may_overstate(link)
    } - causes
    notes += [
        f"nccl-tests clears the {'network' if each == 'network' else 'links in a node'}."
        for each in sorted(tested)
    ]
    guesses = [
        each
        for each in (*guesses, *unseen_causes(baseline, step_s))
        if each.cause not in tested and (run.traced is None or allows(run.traced, each.cause, gap_s))
    ]
    if slow:
        return guesses
    likely = [each for each in guesses if each.certainty == "likely"]
    notes += [each.evidence for each in likely if each.cause == "network"]  # some speed fits any small gap
    return [each for each in likely if each.cause != "network"]
