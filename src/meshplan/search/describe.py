"""Layouts, and the reasons for their order, in words."""

from dataclasses import asdict

from meshplan.estimator.result import BREAKDOWN_LABELS
from meshplan.formatting import seconds
from meshplan.search.request import Plan
from meshplan.spec.job import Job


def degrees_text(job: Job) -> str:
    layout = job.layout
    degrees = [(key, getattr(layout, key)) for key in ("dp", "tp", "cp", "pp", "ep", "etp")]
    return " ".join(f"{key}{degree}" for key, degree in degrees if degree > 1) or "one chip"


def details_text(job: Job) -> str:
    """All of a layout but its degrees."""
    layout, words = job.layout, []
    if layout.dp * layout.cp > 1:
        hybrid = layout.zero > 0 and layout.shard < layout.dp
        words.append(f"zero{layout.zero}" + (f" over {layout.shard}" if hybrid else ""))
    words.append(f"mb{layout.micro_batch}")
    if layout.pp > 1:
        looped = layout.vpp > 1 and layout.schedule in ("interleaved", "zero-bubble")
        words.append(layout.schedule + (f"×{layout.vpp}" if looped else ""))
        if layout.first_stage_less or layout.last_stage_less:
            words.append(f"ends {-layout.first_stage_less:+}/{-layout.last_stage_less:+}".replace("+0", "0"))
    if layout.tp > 1:
        words += ["no sp"] * (not layout.sp) + ["tp overlap"] * job.stack.tp_overlap
    if layout.recompute != "none":
        words.append(f"{layout.recompute} recompute")
    return ", ".join(words)


def layout_text(job: Job) -> str:
    return f"{degrees_text(job)}, {details_text(job)}"


def why_it_wins(plans: list[Plan]) -> str:
    winner = plans[0]
    name = f"{winner.job.stack.framework} {degrees_text(winner.job)}"
    if len(plans) == 1:
        useful = winner.estimate.breakdown_s.matmul + winner.estimate.breakdown_s.attention
        return (
            f"{name} wins: {useful / winner.estimate.step_time_s:.0%} of its step is matmuls and attention."
        )
    ours, theirs = asdict(winner.estimate.breakdown_s), asdict(plans[1].estimate.breakdown_s)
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
