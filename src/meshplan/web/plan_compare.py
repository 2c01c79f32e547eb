"""Two layouts side by side."""

from dataclasses import dataclass

from meshplan.charts.layout import versus_chart
from meshplan.charts.page import Fact, Table
from meshplan.charts.plan import memory_text
from meshplan.charts.theme import Figure
from meshplan.estimator.result import Estimate
from meshplan.formatting import significant
from meshplan.search.describe import degrees_text, details_text
from meshplan.search.request import Plan


@dataclass(frozen=True)
class Versus:
    caption: str
    table: Table | None = None
    figure: Figure | None = None


def _headline(chosen: Estimate, other: Estimate) -> str:
    """A layout that cannot run is never called the faster."""
    if not other.fits:
        also = "" if chosen.fits else " So does the chosen one."
        return f"The other runs out of memory: it {memory_text(other.memory)}.{also}"
    if not chosen.fits:
        return f"Only the other fits. The chosen one {memory_text(chosen.memory)}."
    slower = other.step_time_s / chosen.step_time_s - 1
    larger = other.memory.needed_gib - chosen.memory.needed_gib
    if not slower and not larger:
        return "The two take the same time and memory. Choose another row, or edit the layout."
    return (
        f"A step of the other takes {abs(slower):.1%} {'longer' if slower >= 0 else 'less'}, and it needs "
        f"{significant(abs(larger))} GiB {'more' if larger >= 0 else 'less'} memory."
    )


def _column(plan: Plan, facts: list[Fact]) -> dict[str, str]:
    job = plan.job
    layout = {"Layout": degrees_text(job), "Trainer": job.stack.framework, "Settings": details_text(job)}
    return layout | {fact.label: fact.value for fact in facts} | {"Fit": plan.estimate.memory.verdict}


def side_by_side(chosen: Plan, other: Plan, chosen_facts: list[Fact], other_facts: list[Fact]) -> Versus:
    left, right = _column(chosen, chosen_facts), _column(other, other_facts)
    rows = [(key, left.get(key, "–"), right.get(key, "–")) for key in left | right]
    return Versus(
        _headline(chosen.estimate, other.estimate),
        Table(("", "Chosen", "Other"), rows, 3),
        versus_chart({"chosen": chosen.estimate, "other": other.estimate}).figure,
    )
