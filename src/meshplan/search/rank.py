"""The search: from a request to its best few layouts."""

import time
from dataclasses import asdict

from meshplan.estimator.result import BREAKDOWN_LABELS
from meshplan.formatting import chance_text, seconds
from meshplan.search.describe import degrees_text, layout_text
from meshplan.search.finalists import Finalists
from meshplan.search.nearby import nearby_plans
from meshplan.search.numerics import numerics_advice
from meshplan.search.remedies import no_layout, remedies
from meshplan.search.request import Plan, PlanRequest, Ranking
from meshplan.search.sweep import Tree
from meshplan.search.winner import explore, leanest, plans_of
from meshplan.spec.profile import Profile
from meshplan.spec.shapes import parts_text
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework

# Layouts of one job share most of their error, so their order is surer than the interval suggests.
CLOSE_SHARE = 0.35  # of the interval's half-width


def _why_it_wins(plans: list[Plan]) -> str:
    winner = plans[0]
    name = f"{winner.job.stack.framework} {degrees_text(winner.job)}"
    if any(f"{plan.job.stack.framework} {degrees_text(plan.job)}" == name for plan in plans[1:]):
        name = "Plan 1"
    if len(plans) == 1:
        useful = winner.estimate.breakdown_s.matmul + winner.estimate.breakdown_s.attention
        return (
            f"{name} wins: {useful / winner.estimate.step_time_s:.0%} of its step is matmuls and attention."
        )
    ours = asdict(winner.estimate.breakdown_s)
    theirs = asdict(plans[1].estimate.breakdown_s)
    saved = {cause: theirs[cause] - ours[cause] for cause in ours}
    order = sorted(saved, key=saved.__getitem__, reverse=True)
    gains = [cause for cause in order[:2] if saved[cause] > saved[order[0]] / 4]
    if not gains:
        return f"{name} ties with the next, and needs no more memory."
    less = " and ".join(f"{seconds(saved[cause])} less on {BREAKDOWN_LABELS[cause]}" for cause in gains)
    reason = f"{name} wins: against the next, each step spends {less}"
    if -saved[order[-1]] > saved[order[0]] / 4:
        reason += f", though {seconds(-saved[order[-1]])} more on {BREAKDOWN_LABELS[order[-1]]}"
    return reason + "."


def _tight_fit_note(found: Finalists, profile: Profile | None) -> list[str]:
    if not found.safe.best:
        return ["Every layout that fits is tight, and may run out of memory. Try one before you book."]
    safe, tight = found.safe.ranked()[0], found.possible.ranked()[0]
    if tight.score > 0.97 * safe.score:
        return []
    (plan,) = plans_of([tight], profile)
    return [
        f"{plan.job.stack.framework} {layout_text(plan.job)} would be "
        f"{1 - tight.score / safe.score:.0%} quicker, "
        f"but it is tight: the chance that it fits is {chance_text(plan.estimate.memory.fit_probability)}."
    ]


def _lacking(plan: Plan) -> str:
    job = plan.job
    trainer = EXPORT_TARGETS[trainer_of_framework(job.stack.framework)]
    missing = trainer.exporter.lacks(job.model, job.workload.seq_len)
    return f"{trainer.title} cannot build its {parts_text(missing)}."


def _trainers_without_layouts(trees: list[Tree]) -> list[str]:
    with_layouts = {tree.space.trainer.title for tree in trees if tree.size}
    without_layouts = {
        tree.space.trainer.title: tree.space.unmet
        for tree in trees
        if tree.space.trainer.title not in with_layouts
    }
    return [
        f"{title} has no legal layout here{f': it needs {unmet[-1]}' if unmet else ''}."
        for title, unmet in without_layouts.items()
    ]


def search(request: PlanRequest, profile: Profile | None = None, *, limit: int | None = None) -> Ranking:
    """Rank a request's layouts. It is exact: a layout is skipped only if a bound shows it cannot rank."""
    start = time.process_time()
    trees, found, notes = explore(request, profile, max(request.top, 2), limit)
    counts = found.searched, time.process_time() - start
    ruled_out = sum(tree.size for tree in trees) - found.searched
    notes += _trainers_without_layouts(trees)
    if not found.ranked():
        if (nearest := leanest(trees)) is None:
            raise no_layout(request, [tree.space for tree in trees], nearby_plans(request, profile, None))
        miss = plans_of([nearest], profile)[0]
        memory = miss.estimate.memory
        why = (
            f"Nothing fits. The nearest miss, {miss.job.stack.framework} {layout_text(miss.job)}, needs "
            f"{memory.reserved_gib:,.1f} GiB on a chip that has {memory.capacity_gib:,.1f} to give."
        )
        options = tuple(remedies(request, profile, nearest.score))
        last_resort = f"Use at least {nearest.score:,.1f} times the memory: more chips, or a smaller model."
        fixes = tuple(each.change for each in options) or (last_resort,)
        nearby = tuple(nearby_plans(request, profile, None))
        return Ranking(*counts, (), why, 0, miss, fixes, tuple(notes), ruled_out, options, nearby)
    plans = plans_of(found.ranked(), profile)
    winner, shown = plans[0].estimate, plans[: request.top]
    cutoff = winner.step_time_s * (winner.step_time_range_s[1] / winner.step_time_s) ** CLOSE_SHARE
    close = sum(plan.estimate.step_time_s <= cutoff for plan in shown[1:])
    options = tuple(numerics_advice(request, profile, trees, plans))
    notes += [] if plans[0].exportable else [f"The winner cannot be exported: {_lacking(plans[0])}"]
    notes += [*_tight_fit_note(found, profile), *(each.against(plans[0]) for each in options)]
    why = _why_it_wins(plans)
    nearby = tuple(nearby_plans(request, profile, plans[0]))
    return Ranking(*counts, tuple(shown), why, close, None, (), tuple(notes), ruled_out, options, nearby)
