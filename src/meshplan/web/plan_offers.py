"""The suggestions behind the Try buttons: changes that a search may not make by itself."""

from dataclasses import dataclass
from typing import Any

from meshplan.charts.plan import memory_text
from meshplan.formatting import count
from meshplan.search.nearby import nearby_change
from meshplan.search.request import Plan, PlanRequest, Ranking
from meshplan.web.job_state import work_state
from meshplan.web.labels import for_page
from meshplan.web.plan_question import Search, pins_of


@dataclass(frozen=True)
class Offer:
    text: str
    figures: str = ""
    state: dict[str, Any] | None = None  # the keys that make the change


def nearby_text(request: PlanRequest, ranking: Ranking, nearby: Plan) -> str:
    if not ranking.plans:
        return f"{nearby_change(request, nearby)} would fit."
    gain = nearby.estimate.tokens_per_s / ranking.plans[0].estimate.tokens_per_s - 1
    return f"{nearby_change(request, nearby)} would be {gain:.0%} faster."


def offer(text: str, asked: Search, best: Plan, other: Plan) -> Offer:
    """`other` is the best plan after the change. Pins that it does not keep are removed."""
    before, after, pins = work_state(best.job), work_state(other.job), pins_of(other.job)
    changed = {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}
    let_go = {f"plan.{key}": None for key, value in asked.pinned().items() if pins.get(key) != value}
    figures = f"{count(other.estimate.tokens_per_s)} tokens/s; {memory_text(other.estimate.memory)}"
    return Offer(for_page(text, "plan"), figures, changed | let_go | {"plan.chosen": None, "plan.pick": None})
