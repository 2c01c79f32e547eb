"""The clusters that finish a run in time: the smallest, the cheapest, and the trade of days against cost."""

from dataclasses import dataclass
from math import gcd, inf

from meshplan.cost.calendar import DAY_S, Reliability, goodput
from meshplan.search.choices import MAX_PP
from meshplan.search.request import PlanRequest
from meshplan.search.scaling import RunTerms, ScalingRow
from meshplan.search.sizes import is_real_size, most_tokens_per_s
from meshplan.search.winner import quicker_than
from meshplan.spec.profile import Profile

MOST_CHIPS = 131_072
# The frontier ends at this many times the smallest cluster that is in time, unless cost still falls.
_WIDEST_SPAN = 4
_SMALL_FACTOR = 7


@dataclass(frozen=True)
class Deadline:
    """For one kind of chip. If no cluster is in time, all three have the quickest."""

    smallest: ScalingRow
    cheapest: ScalingRow
    frontier: tuple[ScalingRow, ...]  # no other cluster is both quicker and cheaper than one of these


def _suits(request: PlanRequest, chips: int) -> bool:
    """Factors of `chips` that the batch lacks must go to tp or pp. A large odd one suits few models."""
    rest = chips // gcd(chips, request.workload.global_batch)
    model = request.model
    odd = rest // (rest & -rest)
    odd //= gcd(odd, model.heads)
    return odd <= _SMALL_FACTOR or (
        odd <= MAX_PP and any((model.layers + ends) % odd == 0 for ends in range(3))
    )


class _Sweep:
    def __init__(self, request: PlanRequest, days: float, terms: RunTerms, profile: Profile | None) -> None:
        self.request, self.days, self.terms, self.profile = request, days, terms, profile
        self.rows: dict[int, ScalingRow] = {}

    def step_s(self, chips: int, days: float) -> float:
        """The longest step that finishes in so many days."""
        useful = days * DAY_S * goodput(chips, self.terms.reliability or Reliability())
        return useful * self.request.workload.tokens / self.terms.tokens

    def in_time(self) -> list[tuple[int, float, float]]:
        """Chips, days and cost."""
        return [
            (chips, row.run.days, row.run.cost)
            for chips, row in sorted(self.rows.items())
            if row.run and row.run.days <= self.days
        ]

    def attempt(self, chips: int, days: float) -> None:
        request = self.request.changed("cluster", chips=chips)
        step_s = self.step_s(chips, days)
        is_possible = most_tokens_per_s(request) * step_s > request.workload.tokens
        if is_possible and (plan := quicker_than(request, self.profile, step_s)):
            self.rows[chips] = ScalingRow(
                request.cluster.hardware_name, chips, plan, None, self.terms.of(plan)
            )

    def worthwhile_days(self, chips: int) -> float:
        """A cluster matters if it is the smallest in time, or quicker or cheaper than each that is known."""
        known, spare = self.in_time(), self.terms.spare_chips
        if not known or chips < known[0][0]:
            return self.days
        return min(self.days, *(days * max(1, (other + spare) / (chips + spare)) for other, days, _ in known))


def clusters_for_deadline(
    request: PlanRequest, days: float, terms: RunTerms, profile: Profile | None = None
) -> Deadline:
    sweep = _Sweep(request, days, terms, profile)
    cluster = request.cluster
    # Powers of two divide best, so they come first and set a cutoff for the sizes between them.
    powers = [
        chips
        for power in range(MOST_CHIPS.bit_length())
        if (chips := (cluster.slices or 1) << power) <= MOST_CHIPS and is_real_size(cluster, chips)
    ]
    for end in powers:
        sweep.attempt(end, days)
        known = sweep.in_time()
        if known and end >= _WIDEST_SPAN * known[0][0] / 2 and min(known, key=lambda each: each[2])[0] < end:
            break
    if known := sweep.in_time():
        for chips in range(end - 1, known[0][0] // 2, -1):
            if chips not in powers and _suits(request, chips) and is_real_size(cluster, chips):
                sweep.attempt(chips, sweep.worthwhile_days(chips))
        known = sweep.in_time()
        best = [
            (chips, cost)
            for chips, own, cost in known
            if not any(other < own and paid < cost for _, other, paid in known)
        ]
        cheapest = min(best, key=lambda each: each[1])[0]
        return Deadline(
            sweep.rows[known[0][0]], sweep.rows[cheapest], tuple(sweep.rows[chips] for chips, _ in best)
        )
    quickest = ScalingRow(cluster.hardware_name, MOST_CHIPS, None, None, None)
    for chips in powers[::-1]:
        sweep.attempt(chips, quickest.run.days if quickest.run else inf)
        quickest = sweep.rows.get(chips, quickest)
    return Deadline(quickest, quickest, (quickest,))
