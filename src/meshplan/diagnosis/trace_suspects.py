"""The suspects that traces give, and those that they rule out."""

from collections.abc import Iterator
from dataclasses import replace

from meshplan.diagnosis.activity import ATTENTION, IDLE, MATMULS, OTHER, TRAFFIC, typical
from meshplan.diagnosis.advice import rebalanced
from meshplan.diagnosis.causes import suspect
from meshplan.diagnosis.ranks import rank_suspects
from meshplan.diagnosis.result import Certainty, Suspect
from meshplan.diagnosis.traced import Traced
from meshplan.evidence.links import specified_bandwidth
from meshplan.formatting import seconds
from meshplan.spec.profile import Link

_NOTABLE = 0.1  # of the step
_LARGE = 0.25  # of the step: what counts where there is no job to say what is expected
_SLOW_LINK = 0.25  # of the specification; collectives that share the GPU with matmuls often reach only half
# The parts of a step that each cause would make longer.
_PARTS_BEHIND = {
    **dict.fromkeys(("network", "node-links", "overlap", "slow-rank"), tuple(TRAFFIC.values())),
    **dict.fromkeys(("recomputation", "precision"), (MATMULS,)),
    **dict.fromkeys(("small-work", "expert-kernels"), (MATMULS, IDLE)),
    "attention-kernel": (ATTENTION,),
    "unfused-kernels": (OTHER,),
    "data-loading": (IDLE,),
}


def allows(traced: Traced, cause: str, gap_s: float) -> bool:
    """Whether the trace lost time where this cause would lose it."""
    if traced.kind != "kernels" or not traced.marks_steps or cause not in _PARTS_BEHIND:
        return True
    if cause == "slow-rank" and len(traced.activities) == traced.world_size:
        return False  # it would have been seen
    return traced.excess_s(*_PARTS_BEHIND[cause]) >= gap_s / 4


def _host(traced: Traced, *, healthy: bool) -> Iterator[Suspect]:
    """Why the devices stood idle."""
    step_s, activities = traced.step_s, traced.activities
    starved = max(activities, key=lambda each: typical(each.loading))
    idle = typical(typical(each.parts[IDLE]) for each in activities)
    allocating = max(activities, key=lambda each: typical(each.allocating))
    gap = min(typical(each.longest_gap) for each in activities)
    if (loading := typical(starved.loading)) >= _NOTABLE * step_s:
        evidence = (
            f"{starved.name.capitalize()} stands idle for {seconds(loading)} a step, in the data loader."
        )
        yield suspect("data-loading", "shown", evidence, loading)
    elif allocating.frees and (lost := typical(allocating.allocating)) >= _NOTABLE / 2 * step_s:
        evidence = (
            f"The GPU stands idle for {seconds(lost)} a step while the host frees and allocates memory."
        )
        yield suspect("allocator", "shown", evidence, lost)
    elif healthy or traced.kind == "passes":  # there, the pipeline's bubble shows as idle time
        return
    elif gap >= _LARGE * step_s and traced.marks_steps:
        evidence = (
            f"Each step has one idle stretch of {seconds(gap)} or more, as when waiting for a batch. "
            "The trace does not mark a loader there, so other work on the host could be the cause."
        )
        yield suspect("data-loading", "likely", evidence, gap)
    elif traced.kind == "kernels" and traced.excess_s(IDLE) >= _LARGE * step_s:
        evidence = (
            f"The GPU is idle for {idle / step_s:.0%} of a step, in many short gaps: the CPU launches "
            "kernels too slowly. The profiler itself slows the CPU, so compare with an unprofiled step."
        )
        yield suspect("small-work", "likely", evidence, traced.excess_s(IDLE))


def _traffic(traced: Traced) -> Iterator[Suspect]:
    step_s, activities = traced.step_s, traced.activities
    # The rank that waits least shows what the transfers themselves cost.
    names = [name for role, name in TRAFFIC.items() if role != "pp"]
    exposed = min(
        sum(typical(each.parts[name]) for name in names if name in each.parts) for each in activities
    )
    lost = exposed - sum(traced.parts[name].expected_s or 0 for name in names if name in traced.parts)
    if lost < _NOTABLE * step_s:
        return
    seen = f"Communication that no computation overlaps takes {seconds(exposed)} a step."
    cause, slow, quick = "network", False, False
    certainty: Certainty = "likely"
    by_cost = sorted(traced.collectives.traffic.items(), key=lambda each: -each[1].transfer_s)
    if by_cost:
        (channel, _), row = by_cost[0]
        if traced.chip and row.bus_bandwidth:
            figures = {"chips": row.ranks, "nodes": traced.nodes_of(channel.members, row.ranks)}
            link = Link.model_construct(collective=row.collective, latency_s=0, bus_bandwidth=0, **figures)  # type: ignore[arg-type]
            specified = specified_bandwidth(link, traced.chip)
            slow, quick = row.bus_bandwidth < _SLOW_LINK * specified, row.bus_bandwidth > specified / 2
            speeds = f"{row.bus_bandwidth / 1e9:.3g} GB/s of {specified / 1e9:.3g} specified"
            seen += f" Its {row.collective} reaches {speeds}."
            cause = "network" if link.nodes > 1 else "node-links"
        certainty = "shown" if slow and row.ranks_traced == row.ranks > 1 else certainty
    if not (slow or traced.baseline or lost >= _LARGE * step_s):
        return
    if quick:
        yield suspect("overlap", "likely", f"{seen} So the links are not at fault.", lost)
        return
    yield suspect(cause, certainty, seen, lost)
    if certainty != "shown" and len(activities) != traced.world_size:
        unseen = (
            "A collective's time includes waiting, so a late rank that was not traced would look the same."
        )
        yield suspect("slow-rank", "likely", unseen, lost)


def _kernels(traced: Traced, *, healthy: bool) -> Iterator[Suspect]:
    step_s = traced.step_s
    softmax = typical(typical(each.softmax) for each in traced.activities)
    if not healthy and softmax >= 0.04 * step_s:
        evidence = f"No fused attention kernel runs, and softmax alone takes {seconds(softmax)} a step."
        yield suspect("attention-kernel", "shown", evidence, softmax)
        return
    for name, cause in (
        (MATMULS, "slow-kernels"),
        (ATTENTION, "attention-kernel"),
        (OTHER, "unfused-kernels"),
    ):
        part = traced.parts.get(name)
        if healthy or not (part and part.expected_s):
            continue
        if (lost := traced.excess_s(name)) >= max(_NOTABLE * step_s, 0.3 * part.expected_s):
            measured, expected = seconds(part.measured_s), seconds(part.expected_s)
            evidence = f"A step spends {measured} in {name}, against {expected} expected."
            yield suspect(cause, "likely", evidence, lost)


def trace_suspects(traced: Traced, *, healthy: bool) -> list[Suspect]:
    """In a `healthy` run, which is as fast as expected, only faults that no estimate includes count."""
    baseline = traced.baseline
    experts = bool(baseline and baseline.job.model.moe)
    suspects = rank_suspects(traced.activities, on_cpu=traced.kind == "operators", experts=experts)
    if (
        baseline
        and any(each.cause == "stage-imbalance" for each in suspects)
        and (fix := rebalanced(baseline))
    ):
        suspects = [replace(each, fix=fix) if each.cause == "stage-imbalance" else each for each in suspects]
    others = list(_host(traced, healthy=healthy))
    if traced.kind == "kernels":
        others += _kernels(traced, healthy=healthy)
        others += () if healthy else _traffic(traced)
    return suspects + sorted(others, key=lambda each: -(each.explains_s or 0))
