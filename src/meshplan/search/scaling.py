"""One model and batch on several clusters: how speed, days and cost change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from meshplan.catalog.hardware import chip_of
from meshplan.cost.calendar import DAY_S, Reliability, TrainingRun, goodput, training_run
from meshplan.cost.machine import peak_of
from meshplan.errors import InputError
from meshplan.search.request import Plan, PlanRequest
from meshplan.search.winner import fastest, winner_or_miss
from meshplan.spec.base import divisors
from meshplan.spec.profile import Profile

MAX_CLUSTERS = 64
MOST_CHIPS = 131_072  # that a search for a deadline will try
_BEST_MFU = 0.75  # no cluster beats this, so smaller ones than it implies need no search


@dataclass(frozen=True)
class RunTerms:
    """What turns a speed into days and money."""

    tokens: float
    price_per_chip_hour: float | Mapping[str, float] | None = None  # one for all, or by chip
    reliability: Reliability | None = None

    def of(self, plan: Plan) -> TrainingRun:
        price, cluster = self.price_per_chip_hour, plan.job.cluster
        if isinstance(price, Mapping):
            if (name := cluster.hardware_name.lower()) not in price:
                raise InputError(f"--price has no price for {name}. Add {name}=N.")
            price = price[name]
        return training_run(self.tokens, plan.estimate.tokens_per_s, cluster, price, self.reliability)


@dataclass(frozen=True)
class ScalingRow:
    hardware: str
    chips: int
    plan: Plan | None  # None if nothing fits
    efficiency: float | None  # speed per chip against the smallest cluster of this hardware that works
    run: TrainingRun | None


def scaling_table(
    requests: Sequence[PlanRequest],
    profile: Profile | None = None,
    terms: RunTerms | None = None,
    *,
    limit: int | None = None,
) -> list[ScalingRow]:
    plans = [fastest(request, profile, limit=limit) for request in requests]
    per_chip: dict[str, float] = {}
    for plan in sorted(filter(None, plans), key=lambda each: each.job.cluster.chips):
        cluster = plan.job.cluster
        per_chip.setdefault(cluster.hardware_name, plan.estimate.tokens_per_s / cluster.chips)
    rows = []
    for request, best in zip(requests, plans, strict=True):
        name, chips = request.cluster.hardware_name, request.cluster.chips
        efficiency = best.estimate.tokens_per_s / chips / per_chip[name] if best else None
        rows.append(ScalingRow(name, chips, best, efficiency, terms.of(best) if best and terms else None))
    return rows


def _sizes(request: PlanRequest) -> list[int]:
    """Chip counts that suit the batch: a divisor of it, times a power of two, times 1, 3, 5 or 7."""
    odd = [d for d in divisors(request.workload.global_batch) if d % 2 and d <= 15]
    sizes = {factor << power for factor in {1, 3, 5, 7, *odd} for power in range(18)}
    sizes = {size for size in sizes if size <= MOST_CHIPS and (size % 8 == 0 or size in (1, 2, 4))}
    if not (slices := request.cluster.slices):
        return sorted(sizes)
    chip = chip_of(request.cluster)
    most = slices * chip.scale_up_domain if chip.fabric == "torus" else MOST_CHIPS
    return sorted(size for size in sizes if size % slices == 0 and size <= most)


def smallest_for_deadline(
    request: PlanRequest, days: float, terms: RunTerms, profile: Profile | None = None
) -> ScalingRow:
    """The smallest cluster of the request's hardware that finishes in time, or else the quickest tried."""

    def sized(chips: int) -> PlanRequest:
        return request.model_copy(update={"cluster": request.cluster.model_copy(update={"chips": chips})})

    @cache
    def trial(chips: int) -> Plan | None:
        return winner_or_miss(sized(chips), profile)

    def fitting(chips: int) -> Plan | None:
        # Powers of two divide best: where the next one runs out of memory, so does this.
        above = 1 << (chips - 1).bit_length()
        if above in sizes and (miss := trial(above)) and not miss.estimate.fits:
            return None
        return plan if (plan := trial(chips)) and plan.estimate.fits else None

    workload, name = request.workload, request.cluster.hardware_name
    flops = request.model.flops_per_token(workload.seq_len) * terms.tokens
    peak = peak_of(chip_of(request.cluster), workload.precision)
    sizes, reliability = _sizes(request), terms.reliability or Reliability()
    best_mfu, misses, days_on = _BEST_MFU, 0, dict[int, float]()
    for chips in sizes:
        hopeless = flops / (chips * peak * best_mfu) > days * DAY_S * goodput(chips, reliability)
        if hopeless or not (plan := fitting(chips)):
            continue
        days_on[chips] = terms.of(plan).days
        misses = 0 if days_on[chips] == min(days_on.values()) else misses + 1
        if days_on[chips] <= days or misses > 6:  # or the batch is spread as thin as it goes
            break
        if chips & (chips - 1) == 0:  # larger clusters do little better than a power of two
            best_mfu = min(best_mfu, 1.1 * plan.estimate.mfu)
    chosen = min(days_on, key=days_on.__getitem__, default=None) or next(filter(fitting, sizes[::-1]), None)
    if chosen is None:
        return ScalingRow(name, MOST_CHIPS, None, None, None)
    return scaling_table([sized(chosen)], profile, terms)[0]
