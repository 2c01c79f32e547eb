"""Better plans that lie close to a request: a slightly different batch, or some chips left idle.

Data parallelism must divide both the batch and the chips. So what matters is their greatest common
divisor, and of the counts that share one, only the largest is worth trying.
"""

from collections.abc import Iterable, Iterator
from math import gcd, inf

from meshplan.search.request import Plan, PlanRequest
from meshplan.search.sizes import is_real_size, most_tokens_per_s
from meshplan.search.winner import quicker_than
from meshplan.spec.base import divisors
from meshplan.spec.profile import Profile

WORTHWHILE = 1.05
_BATCH_SLACK = 8  # a batch may move by one part in this many
_MOST_TRIED = 3  # of each kind


def promising_counts(low: int, high: int, other: int) -> list[int]:
    """Counts from `low` to `high`, those with the largest common divisor with `other` first.

    A count is left out if a larger one is divisible by every factor that it shares with `other`.
    """
    largest = sorted({high // factor * factor for factor in divisors(other)}, reverse=True)
    found: list[int] = []
    for count in largest:
        if count >= max(low, 1) and all(gcd(each, other) % gcd(count, other) for each in found):
            found.append(count)
    return sorted(found, key=lambda count: -gcd(count, other))


def _batches(request: PlanRequest) -> Iterator[PlanRequest]:
    batch, chips = request.workload.global_batch, request.cluster.chips
    counts = promising_counts(batch - batch // _BATCH_SLACK, batch + batch // _BATCH_SLACK, chips)
    better = [count for count in counts if gcd(count, chips) > gcd(batch, chips)]
    return (request.changed("workload", global_batch=count) for count in better[:1])


def _fewer_chips(request: PlanRequest) -> Iterator[PlanRequest]:
    batch, chips = request.workload.global_batch, request.cluster.chips
    # The factors of the chip count that do not divide the batch go to tp, cp and pp, which suit powers of
    # two.
    well_divided = batch << chips.bit_length()
    counts = promising_counts(chips // 2 + 1, chips - 1, well_divided)
    better = [
        count
        for count in counts
        if count // gcd(count, well_divided) < chips // gcd(chips, well_divided)
        and is_real_size(request.cluster, count)
    ]
    return (request.changed("cluster", chips=count) for count in better[:_MOST_TRIED])


def _best(requests: Iterable[PlanRequest], profile: Profile | None, tokens_per_s: float) -> list[Plan]:
    best: list[Plan] = []
    for request in requests:
        if most_tokens_per_s(request) > tokens_per_s:
            step_s = request.workload.tokens / tokens_per_s if tokens_per_s else inf
            if plan := quicker_than(request, profile, step_s):
                best, tokens_per_s = [plan], plan.estimate.tokens_per_s
    return best


def nearby_plans(request: PlanRequest, profile: Profile | None, winner: Plan | None) -> list[Plan]:
    """The best with another batch and the best with fewer chips, faster first, if they gain over 5%."""
    cutoff = WORTHWHILE * winner.estimate.tokens_per_s if winner else 0.0
    plans = _best(_batches(request), profile, cutoff) + _best(_fewer_chips(request), profile, cutoff)
    return sorted(plans, key=lambda plan: -plan.estimate.tokens_per_s)


def nearby_change(request: PlanRequest, plan: Plan) -> str:
    """What a nearby plan does differently, as the start of a sentence."""
    chips, batch = plan.job.cluster.chips, plan.job.workload.global_batch
    if chips < request.cluster.chips:
        return f"Using {chips:,} chips and leaving {request.cluster.chips - chips:,} idle"
    return f"A batch of {batch:,} sequences instead of {request.workload.global_batch:,}"
