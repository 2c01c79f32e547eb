"""The cluster and the days that a request gives, or that its money buys."""

import math
from dataclasses import dataclass

from meshplan.budget.request import BudgetRequest
from meshplan.cost.calendar import assumed_price
from meshplan.errors import NoAnswerError
from meshplan.formatting import count, significant
from meshplan.spec.cluster import MAX_CHIPS, Cluster

_ASSUMED_HARDWARE = "h100"
_ASSUMED_DAYS = 30


@dataclass(frozen=True)
class Purchase:
    cluster: Cluster
    days: float | None  # None where FLOPs or a loss set the length of the run
    notes: tuple[str, ...]


def _round_down(chips: float) -> int:
    """Whole nodes, in a number with many factors of two."""
    whole = int(min(chips, MAX_CHIPS))
    step = 1 << max(whole.bit_length() - 4, min(whole.bit_length() - 1, 3))
    return whole // step * step


def purchase(request: BudgetRequest) -> Purchase:
    hardware = request.hardware or _ASSUMED_HARDWARE
    notes = [] if request.hardware else [f"No hardware was given, so {hardware} is assumed."]

    def cluster(chips: int) -> Cluster:
        return Cluster.parse(request.cluster | {"hardware": hardware, "chips": chips}, at="cluster")

    chips, days = request.chips, request.days
    if request.money:
        chip_days = request.money / (request.price or assumed_price(cluster(1))) / 24
        if days and chip_days < days:
            raise NoAnswerError(
                f"${count(request.money)} does not pay for one chip for {days:g} days. Give fewer days."
            )
        if days:
            chips = _round_down(chip_days / days)
            notes.append(f"The money pays for {int(chip_days / days):,} chips, of which {chips:,} are used.")
        elif not chips:
            chips = 2 ** round(math.log2(min(max(chip_days / _ASSUMED_DAYS, 1), MAX_CHIPS)))
            notes.append(
                f"The split into {chips:,} chips for {significant(chip_days / chips)} days is an assumption. "
                "Give the chips or the days to change it."
            )
        days = days or chip_days / chips
    return Purchase(cluster(chips or 1), days, tuple(notes))
