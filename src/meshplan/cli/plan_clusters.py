"""`meshplan plan` over several clusters, or for a deadline."""

from collections.abc import Sequence
from pathlib import Path

from meshplan.cli.output import print_json, say, warn
from meshplan.cli.show import print_scaling
from meshplan.errors import NoAnswerError
from meshplan.files import write_text
from meshplan.formatting import count, significant
from meshplan.search.deadline import Deadline
from meshplan.search.request import PlanRequest
from meshplan.search.scaling import ScalingRow
from meshplan.spec.job import Job


def _cheapest_in_time(rows: Sequence[ScalingRow], days: float) -> list[ScalingRow]:
    """One for each kind of chip, in the order in which the chips were given."""
    found: dict[str, ScalingRow] = {}
    for row in rows:
        best = found.get(row.hardware)
        if row.run and row.run.days <= days and not (best and best.run and best.run.cost <= row.run.cost):
            found[row.hardware] = row
    return list(found.values())


def _break_even(cheapest: Sequence[ScalingRow]) -> dict[str, float]:
    """The price of a chip-hour at which each kind of chip costs as much as the first."""
    first = cheapest[0].run
    return {row.hardware: first.cost / row.run.chip_hours for row in cheapest if row.run and first}


def _cluster_text(row: ScalingRow) -> str:
    assert row.run
    return f"{row.chips:,} {row.hardware} ({significant(row.run.days)} days, ${count(row.run.cost)})"


def _say_verdict(
    rows: Sequence[ScalingRow], cheapest: Sequence[ScalingRow], winner: ScalingRow, days: float
) -> None:
    say("")
    for best in cheapest:
        in_time = (row for row in rows if row.hardware == best.hardware and row.run and row.run.days <= days)
        smallest = min(in_time, key=lambda row: row.chips)
        if smallest.chips == best.chips:
            say(
                f"To finish in {days:g} days, the smallest and cheapest is {_cluster_text(best)}.",
                style="bold",
            )
        else:
            say(
                f"To finish in {days:g} days, the smallest is {_cluster_text(smallest)}, and the "
                f"cheapest is {_cluster_text(best)}.",
                style="bold",
            )
    if len(cheapest) > 1 and winner.run and winner.run.price_assumed:
        (first, price), *others = _break_even(cheapest).items()
        evens = ", ".join(f"{name} at ${each:.2f}" for name, each in others)
        say(
            "Assumed prices are derived from speed, so they cannot tell which chip is the better buy. "
            f"Against {first} at ${price:.2f} a chip-hour, these break even: {evens}."
        )
    elif len(cheapest) > 1:
        say(f"At your prices, the cheapest of all is {_cluster_text(winner)}.", style="bold")


def compare(
    request: PlanRequest,
    rows: list[ScalingRow],
    deadlines: list[Deadline],
    days: float | None,
    report: Path | None,
    *,
    force: bool,
    as_json: bool,
) -> Job:
    """The winner is the cheapest cluster that meets the deadline, or without one the fastest.

    `rows` are the clusters that were asked for, or else each chip's smallest, with the rest in `deadlines`.
    """
    frontier = [row for each in deadlines for row in each.frontier]
    shown = [
        row
        for each in deadlines
        for row in {row.chips: row for row in (each.smallest, *each.frontier)}.values()
    ] or rows
    cheapest = _cheapest_in_time(shown, days) if days else []
    if as_json:
        more = {
            "cheapest": cheapest,
            "frontier": frontier,
            "break_even_prices": _break_even(cheapest) if cheapest else {},
        }
        print_json({"clusters": rows} | (more if days else {}))
    else:
        print_scaling(request, shown)
    plans = [row.plan for row in shown if row.plan]
    if not plans:
        raise NoAnswerError(
            "Nothing fits on any of these clusters. Plan for one of them to see the nearest miss."
        )
    if report:
        from meshplan.charts.plan import comparison_report

        write_text(report, comparison_report(shown, days), force=force)
        warn(f"Wrote {report}.")
    if days is None:
        return min(plans, key=lambda plan: plan.estimate.step_time_s).job
    if not cheapest:
        raise NoAnswerError(
            f"No cluster finishes in {days:g} days: the quickest takes "
            f"{significant(min(row.run.days for row in shown if row.run))}. "
            "Allow more days, or a larger batch, which spreads over more chips."
        )
    # At assumed prices no kind of chip counts as cheaper, so the first one given stands.
    winner = min(cheapest, key=lambda row: 0 if not row.run or row.run.price_assumed else row.run.cost)
    if not as_json:
        _say_verdict(shown, cheapest, winner, days)
    assert winner.plan
    return winner.plan.job
