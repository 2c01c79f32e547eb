"""Ranks side by side: one that the others wait for, or a pipeline stage with too much work."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, median_low

import numpy as np

from meshplan.diagnosis.activity import ATTENTION, MATMULS, TRAFFIC, Activity, typical
from meshplan.diagnosis.causes import suspect
from meshplan.diagnosis.result import Certainty, Suspect
from meshplan.formatting import seconds
from meshplan.spec.columns import Array

# The least differences that count. Ranks on a CPU compete for its cores, and so vary far more.
_LEAST_SHARE, _LEAST_SHARE_ON_CPU = 0.05, 0.25  # of the step
_HEAVY_STAGE, _HEAVY_STAGE_ON_CPU = 1.2, 1.4  # times the other stages' work

Measure = Callable[[Activity], Array]


def _computing(activity: Activity) -> Array:
    return activity.compute


def _not_waiting(activity: Activity) -> Array:
    return np.asarray(activity.step - activity.exposed)


def _standing_out(
    peers: Sequence[Activity], measure: Measure, least_s: float
) -> tuple[list[Activity], float]:
    """Those that take longer than is usual in nearly every step, the worst first, and what is usual."""
    count = min(len(each.step) for each in peers)
    values = np.array([measure(each)[:count] for each in peers])
    usual = np.quantile(values, 0.5, axis=0, method="lower")
    excess = values - usual
    steady = (np.median(excess, axis=1) >= least_s) & ((excess > least_s / 2).mean(axis=1) >= 0.75)
    order = np.argsort(-np.median(excess, axis=1))
    return [peers[place] for place in order if steady[place]], typical(usual)


def _names(slow: Sequence[Activity]) -> str:
    others = ", ".join(each.name for each in slow[1:8]) + (", …" if len(slow) > 8 else "")
    return f" Also slow: {others}." if others else ""


def _only_experts_differ(worst: Activity, peers: Sequence[Activity]) -> bool:
    """Whether only its matmuls are slow. A slow GPU would be slow at attention too."""

    def ratio(part: str) -> float:
        usual = median_low(typical(each.parts[part]) for each in peers)
        return typical(worst.parts[part]) / usual if usual else np.nan

    return ratio(ATTENTION) - 1 < (ratio(MATMULS) - 1) / 3


def _among_peers(peers: Sequence[Activity], least_s: float, *, experts: bool) -> list[Suspect]:
    """The slow rank waits least. Where waiting is not traced, it is the one that computes most."""
    slow, usual = _standing_out(peers, _not_waiting, least_s)
    measure: Measure = _not_waiting
    if not slow:
        (slow, usual), measure = _standing_out(peers, _computing, least_s), _computing
    if not slow:
        return []
    worst, cost = slow[0], typical(measure(slow[0])) - usual
    others = [each for each in peers if not any(each is one for one in slow)]
    own, theirs = typical(worst.compute), typical(typical(each.compute) for each in others)
    certainty: Certainty = "shown" if len(worst.step) >= 3 else "likely"
    if own - theirs < cost / 2:
        waited = typical(typical(each.exposed) for each in others)
        evidence = (
            f"{worst.name.capitalize()} comes late to collectives: it spends "
            f"{seconds(typical(worst.exposed))} a step in them, and its peers {seconds(waited)}. "
            f"Its kernels do not explain that, so the delay is on its CPU.{_names(slow)}"
        )
        return [suspect("slow-rank", certainty, evidence, cost)]
    where = f" on stage {worst.stage}" if worst.stage is not None else ""
    evidence = (
        f"{worst.name.capitalize()} computes for {seconds(own)} a step, against {seconds(theirs)} for its "
        f"peers{where}, which wait for it.{_names(slow)}"
    )
    if experts and _only_experts_differ(worst, peers):
        return [suspect("expert-imbalance", certainty, f"{evidence} Only its matmuls take longer.", cost)]
    if worst.stage is None and any(call.collective == "send" for call in worst.calls):
        unknown = "The traces do not say which stage each rank is. Give the job, to tell these two apart."
        return [
            suspect("slow-rank", "likely", evidence, cost),
            suspect("stage-imbalance", "likely", unknown, cost),
        ]
    return [suspect("slow-rank", certainty, evidence, cost)]


def _taking_turns(peers: Sequence[Activity], least_s: float) -> Iterator[Suspect]:
    count = min(len(each.step) for each in peers)
    work = np.array([each.compute[:count] for each in peers])
    lost = typical(work.max(axis=0) - work.mean(axis=0))
    if count >= 3 and lost >= least_s and len(set(work.argmax(axis=0))) > 1:
        evidence = f"The busiest rank changes from step to step, and works {seconds(lost)} over the mean."
        yield suspect("uneven-batches", "likely", evidence, lost)


def _among_stages(stages: dict[int, list[Activity]], ratio: float) -> Iterator[Suspect]:
    # A stage is heavy on all its ranks, so take its quickest.
    work = {stage: min(typical(each.compute) for each in peers) for stage, peers in stages.items()}
    heavy = max(work, key=work.__getitem__)
    others = fmean(each for stage, each in work.items() if stage != heavy)
    if work[heavy] <= ratio * others:
        return
    is_last, cost = heavy == max(stages), work[heavy] - fmean(work.values())
    name = f"Stage {heavy}, the last traced," if is_last else f"Stage {heavy}"
    evidence = f"{name} works for {seconds(work[heavy])} a step, against {seconds(others)} for the others."
    fix = "Move layers off it: the last stage also computes the logits and the loss." if is_last else ""
    if len(stages[heavy]) > 1:
        yield suspect(
            "stage-imbalance", "shown", f"{evidence} That holds for all its traced ranks.", cost, fix=fix
        )
        return
    alone = f"Only {stages[heavy][0].name} of stage {heavy} was traced, so a slow GPU would look the same."
    both = [
        suspect("stage-imbalance", "likely", evidence, cost, fix=fix),
        suspect("slow-rank", "likely", alone if is_last else f"{evidence} {alone}", cost),
    ]
    yield from both if is_last else reversed(both)


def rank_suspects(activities: Sequence[Activity], *, on_cpu: bool, experts: bool) -> list[Suspect]:
    step_s = typical(typical(each.step) for each in activities)
    least_s = (_LEAST_SHARE_ON_CPU if on_cpu else _LEAST_SHARE) * step_s
    experts = experts or any(TRAFFIC["ep"] in each.parts for each in activities)
    stages: dict[int, list[Activity]] = defaultdict(list)
    for each in activities:
        stages[each.stage or 0].append(each)
    found = [
        _among_peers(peers, least_s, experts=experts) or list(_taking_turns(peers, 2 * least_s))
        for peers in stages.values()
        if len(peers) > 1 and least_s
    ]
    # A delay on one stage passes to the others, so only the largest is a cause.
    suspects = max(filter(None, found), key=lambda each: each[0].explains_s or 0, default=[])
    # A rank that is late because it waits for its data loader is reported as that instead.
    loading = [typical(each.loading) for each in activities]
    suspects = [each for each in suspects if max(loading) - min(loading) < (each.explains_s or 0) / 2]
    if len(stages) > 1:
        suspects += _among_stages(stages, _HEAVY_STAGE_ON_CPU if on_cpu else _HEAVY_STAGE)
    return suspects
