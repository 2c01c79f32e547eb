"""The clusters that finish a run in time: the smallest, the cheapest, and the trade of days against cost."""

from dataclasses import dataclass
from math import gcd, inf
from typing import NamedTuple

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
    """For one kind of chip. If no cluster meets the deadline, all three fields hold the quickest."""

    smallest: ScalingRow
    cheapest: ScalingRow
    frontier: tuple[ScalingRow, ...]  # no other cluster is both quicker and cheaper than one of these


def _suits(request: PlanRequest, chips: int) -> bool:
    """Whether this chip count is worth a search.

    The factors of `chips` that do not divide the batch must go to tp or pp, and a large odd one seldom can.
    """
    rest = chips // gcd(chips, request.workload.global_batch)
    model = request.model
    odd = rest // (rest & -rest)  # without its factors of two
    odd //= gcd(odd, model.heads)
    return odd <= _SMALL_FACTOR or (
        odd <= MAX_PP and any((model.layers + ends) % odd == 0 for ends in range(3))
    )


class _InTime(NamedTuple):
    chips: int
    days: float
    cost: float


class _Sweep:
    """The sizes of one kind of cluster that have been tried."""

    def __init__(self, request: PlanRequest, days: float, terms: RunTerms, profile: Profile | None) -> None:
        self.request, self.days, self.terms, self.profile = request, days, terms, profile
        self.rows: dict[int, ScalingRow] = {}

    def in_time(self) -> list[_InTime]:
        """Smallest first."""
        return [
            _InTime(chips, row.run.days, row.run.cost)
            for chips, row in sorted(self.rows.items())
            if row.run and row.run.days <= self.days
        ]

    def attempt(self, chips: int, days: float) -> None:
        """Keep this size's best plan, if it finishes within so many days."""
        request = self.request.changed("cluster", chips=chips)
        useful_s = days * DAY_S * goodput(chips, self.terms.reliability or Reliability())
        speed = self.terms.tokens / useful_s
        if most_tokens_per_s(request) > speed and (
            plan := quicker_than(
                request, self.profile, useful_s * request.workload.tokens / self.terms.tokens
            )
        ):
            self.rows[chips] = ScalingRow(
                request.cluster.hardware_name, chips, plan, None, self.terms.of(plan)
            )

    def worthwhile_days(self, chips: int) -> float:
        """The days that a cluster of this size must beat to be worth listing.

        It must be the smallest that meets the deadline, or else quicker or cheaper than each one found so
        far.
        """
        known, spare = self.in_time(), self.terms.spare_chips
        if not known or chips < known[0].chips:
            return self.days
        return min(self.days, *(each.days * max(1, (each.chips + spare) / (chips + spare)) for each in known))

    def try_doublings(self, sizes: list[int]) -> int:
        """Try sizes until the frontier is wide enough and cost has stopped falling. Gives the last tried."""
        for chips in sizes:
            self.attempt(chips, self.days)
            if known := self.in_time():
                cheapest = min(known, key=lambda each: each.cost)
                if chips >= _WIDEST_SPAN * known[0].chips / 2 and cheapest.chips < chips:
                    break
        return chips

    def quickest(self, sizes: list[int]) -> ScalingRow:
        best = ScalingRow(self.request.cluster.hardware_name, MOST_CHIPS, None, None, None)
        for chips in reversed(sizes):
            self.attempt(chips, best.run.days if best.run else inf)
            best = self.rows.get(chips, best)
        return best


def clusters_for_deadline(
    request: PlanRequest, days: float, terms: RunTerms, profile: Profile | None = None
) -> Deadline:
    sweep, cluster = _Sweep(request, days, terms, profile), request.cluster
    # Powers of two divide best, so they come first and set a cutoff for the sizes between them.
    doublings = [(cluster.slices or 1) << power for power in range(MOST_CHIPS.bit_length())]
    doublings = [chips for chips in doublings if chips <= MOST_CHIPS and is_real_size(cluster, chips)]
    largest = sweep.try_doublings(doublings) if doublings else 0
    if not sweep.in_time():
        quickest = sweep.quickest(doublings)
        return Deadline(quickest, quickest, (quickest,))
    for chips in range(largest - 1, sweep.in_time()[0].chips // 2, -1):
        if chips not in doublings and _suits(request, chips) and is_real_size(cluster, chips):
            sweep.attempt(chips, sweep.worthwhile_days(chips))
    known = sweep.in_time()
    frontier = [
        each
        for each in known
        if not any(other.days < each.days and other.cost < each.cost for other in known)
    ]
    cheapest = min(frontier, key=lambda each: each.cost)
    rows = sweep.rows
    return Deadline(rows[known[0].chips], rows[cheapest.chips], tuple(rows[each.chips] for each in frontier))
