"""One model and batch on several clusters: how speed, days and cost change."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from meshplan.cost.calendar import Reliability, TrainingRun, training_run
from meshplan.errors import InputError
from meshplan.search.request import Plan, PlanRequest
from meshplan.search.winner import fastest
from meshplan.spec.profile import Profile

MAX_CLUSTERS = 64


@dataclass(frozen=True)
class RunTerms:
    """What turns a speed into days and money."""

    tokens: float
    price_per_chip_hour: float | Mapping[str, float] | None = None  # one for all, or by chip
    reliability: Reliability | None = None
    spare_chips: int = 0  # held back, and paid for

    def of(self, plan: Plan) -> TrainingRun:
        price, cluster = self.price_per_chip_hour, plan.job.cluster
        if isinstance(price, Mapping):
            if (name := cluster.hardware_name.lower()) not in price:
                raise InputError(f"price has no price for {name}. Add {name}=N.", field="price")
            price = price[name]
        run = training_run(self.tokens, plan.estimate.tokens_per_s, cluster, price, self.reliability)
        booked = 1 + self.spare_chips / cluster.chips
        return replace(run, chip_hours=run.chip_hours * booked, cost=run.cost * booked)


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
