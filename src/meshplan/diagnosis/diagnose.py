"""From a job and what its run left behind to a diagnosis. Given texts, it touches no file."""

from collections.abc import Sequence

from meshplan.diagnosis.baseline import Baseline
from meshplan.diagnosis.direct_evidence import (
    clue_suspects,
    crash_notes,
    doubled_mfu,
    link_suspects,
    mfu_suspects,
)
from meshplan.diagnosis.measurements import Measurements, StatedSpeed, measure
from meshplan.diagnosis.memory import memory_summary, memory_suspects
from meshplan.diagnosis.result import Diagnosis, Suspect, Verdict, ranked
from meshplan.diagnosis.steps import patterns_in, thinned
from meshplan.diagnosis.trace_suspects import allows, trace_suspects
from meshplan.diagnosis.verdict import summary_of, verdict_of
from meshplan.diagnosis.what_if import layout_findings, single_changes, switches_left_off, unseen_causes
from meshplan.errors import InputError
from meshplan.evidence.links import may_overstate
from meshplan.handoff.launch import Launch
from meshplan.readers.stream import Progress, Source
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile

_COSTLY_LINK = 0.05  # of the expected step: a slow link that costs less is only noted
_NOTICED = 1.1  # times the expected step: in a slower run, a cause that the log names is a suspect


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
    if baseline is None and (step_time_s or tokens_per_s or mfu or nccl or profile):
        raise InputError("There is nothing to compare with. Give the job, or its launch file, too.")
    stated = StatedSpeed(step_time_s, tokens_per_s, mfu)
    run = measure(baseline, stated, logs=logs, traces=traces, nccl=nccl, progress=progress)
    notes += run.notes
    estimate = baseline.plan.estimate if baseline else None
    verdict: Verdict = "out of memory" if run.failure else verdict_of(estimate, run.step_s)
    if run.failure:
        suspects, summary = ranked(memory_suspects(run.failure, baseline)), memory_summary(run.failure)
        if run.series:
            notes.append(
                f"It ran until step {run.series[-1][0]:,}, so earlier steps fitted. Look for what used more "
                "memory then: a batch of longer sequences, an evaluation, or a leak."
            )
    else:
        suspects = ranked(_slowness(run, baseline, verdict, notes))
        summary = summary_of(verdict, baseline, run.step_s, suspects)
        notes[:0] = crash_notes(run.clues)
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
    notes, unread = list(launch.notes), (*launch.unmodelled, *launch.unseen)
    if unread:
        listed = ", ".join(unread[:12]) + (", …" if len(unread) > 12 else "")
        notes.append(f"These may change time or memory, and are not modelled: {listed}")
    return notes


def _slowness(
    run: Measurements, baseline: Baseline | None, verdict: Verdict, notes: list[str]
) -> list[Suspect]:
    """The suspects of a run that did not fail. Their order breaks ties between equally certain ones."""
    step_s, traced = run.step_s, run.traced
    gap_s = step_s - baseline.step_s if baseline and step_s else None
    patterns = patterns_in(run.series, run.clues.steps, experts=bool(baseline and baseline.job.model.moe))
    notes += patterns.notes
    healthy = verdict in ("as expected", "faster than expected")
    suspects = trace_suspects(traced, healthy=healthy) if traced else []
    # A few profiled steps are too unsteady to show any pattern but periodic pauses.
    from_trace = traced is not None and run.series == traced.series
    suspects += [each for each in patterns.suspects if not from_trace or each.cause == "periodic-pauses"]
    named = list(clue_suspects(run.clues, baseline, gap_s))
    if baseline:
        for each in link_suspects(run.links, baseline):
            if (each.explains_s or 0) >= _COSTLY_LINK * baseline.step_s:
                named.append(each)
            else:
                notes.append(f"{each.evidence} This job depends little on it.")
    if baseline and step_s and step_s < _NOTICED * baseline.step_s:
        notes += [f"{each.evidence} The step time shows no cost of it." for each in named]
    else:
        suspects += named
    if not (baseline and step_s):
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
    run: Measurements,
    baseline: Baseline,
    step_s: float,
    found: list[Suspect],
    notes: list[str],
    *,
    slow: bool,
) -> list[Suspect]:
    """Changes to the job that would give this step time, less those that a measurement rules out."""
    gap_s, causes = step_s - baseline.step_s, {each.cause for each in found}
    guesses = single_changes(baseline, step_s)
    steady = [each for each in found if each.cause != "periodic-pauses"]  # pauses leave the median alone
    if any(each.certainty == "shown" and (each.explains_s or 0) >= gap_s / 2 for each in steady):
        return [each for each in guesses if each.cause in causes]
    tested = {
        "network" if link.nodes > 1 else "node-links" for link in run.links if not may_overstate(link)
    } - causes
    notes += [
        f"nccl-tests rules out the {'network' if each == 'network' else 'links inside a node'}."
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
