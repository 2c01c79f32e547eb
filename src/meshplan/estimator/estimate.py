"""Jobs to estimates."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from meshplan.cost.lora import flops_saved
from meshplan.cost.price import Price
from meshplan.estimator.memory import memories
from meshplan.estimator.nearest import nearest_runs
from meshplan.estimator.notes import notes_on
from meshplan.estimator.result import BREAKDOWN_LABELS, Breakdown, Estimate
from meshplan.evidence.interval import half_widths
from meshplan.evidence.likeness import work_traits_of
from meshplan.evidence.profiles import tuning_for
from meshplan.evidence.tuning import Tuning
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.trainers.presets import recipe_of
from meshplan.trainers.refusal import refusals
from meshplan.trainers.table import check_priceable, table_of

_BATCH = 4096  # jobs priced at once, which bounds the memory that a long file takes
_USEFUL = ("matmul", "attention")
_NOTICEABLE = 0.1  # of the step: a smaller overhead is no bottleneck


def bottleneck_of(seconds: dict[str, float], step_s: float) -> str:
    worst = max((cause for cause in seconds if cause not in _USEFUL), key=seconds.__getitem__)
    return worst if seconds[worst] > _NOTICEABLE * step_s else "compute"


def _estimates(jobs: Sequence[Job], tuning: Tuning, profile: Profile | None) -> list[Estimate]:
    table = table_of(jobs, tuning.figures)
    k = tuning.constants_for(work_traits_of(jobs))
    priced = Price(table, k)
    step = priced.step.total
    causes = {
        cause: np.broadcast_to(s, step.shape).tolist()
        for cause, s in (dict.fromkeys(BREAKDOWN_LABELS, 0.0) | priced.breakdown()).items()
    }
    widths = half_widths(jobs, tuning.runs)
    tokens_per_s = table.seq_len * table.global_batch / step
    mfu_per_flop = tokens_per_s / (table.machine.chips * table.machine.peak_flops)
    saved_by_lora = flops_saved(table)
    numbers = np.column_stack(
        [
            step,
            step * np.exp(-widths),
            step * np.exp(widths),
            tokens_per_s,
            mfu_per_flop * (table.model.flops_per_token - saved_by_lora),
            mfu_per_flop * (table.model.unmasked_flops_per_token - saved_by_lora),
        ]
    ).tolist()
    estimates = []
    rows = zip(
        jobs, numbers, memories(jobs, priced, tuning.sized), nearest_runs(jobs), refusals(jobs), strict=True
    )
    for index, (job, (step_s, low, high, speed, mfu, unmasked), memory, nearest, refusal) in enumerate(rows):
        seconds = {cause: values[index] for cause, values in causes.items()}
        estimates.append(
            Estimate(
                id=job.id,
                step_time_s=step_s,
                step_time_range_s=(low, high),
                tokens_per_s=speed,
                mfu=mfu,
                mfu_unmasked=unmasked,
                fits=memory.verdict != "out of memory",
                bottleneck=bottleneck_of(seconds, step_s),
                breakdown_s=Breakdown(**seconds),
                memory=memory,
                nearest_runs=nearest,
                notes=notes_on(job, memory, profile),
                recipe=recipe_of(job).model_dump(mode="json"),
                refusal=refusal,
            )
        )
    return estimates


def estimate_jobs(jobs: Sequence[Job], profile: Profile | None = None) -> list[Estimate]:
    """One estimate for each job, in order."""
    # A profile applies to its own chip only, so those jobs are priced apart from the rest.
    groups: dict[str, list[int]] = defaultdict(list)
    for index, job in enumerate(jobs):
        check_priceable(job)
        name = job.cluster.hardware_name
        groups[name if profile and profile.covers(name) else ""].append(index)
    done: dict[int, Estimate] = {}
    for hardware, indices in groups.items():
        for start in range(0, len(indices), _BATCH):
            batch = indices[start : start + _BATCH]
            estimates = _estimates([jobs[index] for index in batch], tuning_for(profile, hardware), profile)
            done.update(zip(batch, estimates, strict=True))
    return [done[index] for index in range(len(jobs))]


def estimate_job(job: Job, profile: Profile | None = None) -> Estimate:
    return estimate_jobs([job], profile)[0]
