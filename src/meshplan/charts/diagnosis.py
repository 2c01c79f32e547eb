"""A diagnosis in tables, charts and a report."""

from meshplan.charts.page import Chart, Fact, Facts, Heading, Part, Table, report
from meshplan.charts.theme import BLUE, GREEN, GREY, Figure, axis, faded, figure
from meshplan.diagnosis.result import Diagnosis, Suspect
from meshplan.formatting import seconds, significant

CERTAINTY_KEY = (
    "A cause is “shown” if it was seen directly, “likely” if the evidence points to it, "
    "and “possible” if nothing rules it out."
)
_LISTED = 16  # rows of a table; the JSON has them all


def _time(value: float | None) -> str:
    return "" if value is None else seconds(value)


def suspect_heading(suspect: Suspect) -> str:
    cost = f", would explain {seconds(suspect.explains_s)} a step" if suspect.explains_s else ""
    certainty = "shown by the evidence" if suspect.certainty == "shown" else suspect.certainty
    return f"{suspect.cause} ({certainty}{cost})"


def _table(headers: tuple[str, ...], rows: list[tuple[str, ...]], left: int = 1) -> Table:
    """Without the columns that are empty."""
    kept = [place for place in range(len(headers)) if place < left or any(row[place] for row in rows)]
    return Table([headers[place] for place in kept], [[row[place] for place in kept] for row in rows], left)


def diagnosis_tables(result: Diagnosis) -> dict[str, Table]:
    """By title. Only a trace gives any."""
    devices = list(result.devices)
    title = "Each device, over the whole trace"
    if len(devices) > _LISTED:
        title = f"The {_LISTED} devices of {len(devices):,} that compute longest, over the whole trace"
        devices = sorted(devices, key=lambda each: each.exposed_comm_s - each.busy_s)[:_LISTED]
    tables = {
        "Where a step goes": _table(
            ("part", "measured", "expected"),
            [(each.part, seconds(each.measured_s), _time(each.expected_s)) for each in result.parts],
        ),
        title: _table(
            ("rank", "stage", "span", "busy", "exposed traffic", "waiting for peers"),
            [
                (
                    "?" if each.rank is None else str(each.rank),
                    "" if each.stage is None else str(each.stage),
                    *map(_time, (each.span_s, each.busy_s, each.exposed_comm_s, each.waiting_s)),
                )
                for each in devices
            ],
        ),
        "Collectives, each at its shortest on any traced rank": _table(
            ("collective", "group", "ranks traced", "calls", "transfer", "bus bandwidth"),
            [
                (
                    each.collective,
                    each.group or "",
                    f"{each.ranks_traced} of {each.ranks}"
                    if each.ranks > each.ranks_traced
                    else str(each.ranks),
                    f"{each.calls:,}",
                    seconds(each.transfer_s),
                    f"{significant(each.bus_bandwidth / 1e9)} GB/s" if each.bus_bandwidth else "",
                )
                for each in sorted(result.traffic, key=lambda each: -each.transfer_s)[:_LISTED]
            ],
        ),
    }
    return {title: table for title, table in tables.items() if table.rows}


def steps_figure(result: Diagnosis) -> Figure:
    numbers, times = map(list, zip(*result.steps, strict=True))
    ends, traces = [numbers[0], numbers[-1]], list[Figure]()
    if result.expected_range_s:
        low, high = result.expected_range_s
        band: Figure = {"x": ends + ends[::-1], "y": [low, low, high, high], "fill": "toself", "mode": "none"}
        traces = [
            band | {"fillcolor": faded(GREEN, 0.15), "name": "80% interval", "hoverinfo": "skip"},
            {
                "x": ends,
                "y": [result.expected_s] * 2,
                "mode": "lines",
                "line": {"color": GREEN},
                "name": "expected",
            },
        ]
    measured = {
        "x": numbers,
        "y": times,
        "mode": "lines+markers" if len(times) <= 200 else "lines",
        "line": {"color": BLUE, "width": 1.5},
        "marker": {"size": 4},
        "name": "measured",
        "hovertemplate": "step %{x:,}: %{y:.3g} s<extra></extra>",
    }
    return figure([*traces, measured], x=axis("Step"), y=axis("Seconds per step", rangemode="tozero"))


def comparison_figure(result: Diagnosis) -> Figure:
    rows = [(each.part, each.measured_s, each.expected_s) for each in result.parts]
    rows = rows or [("the whole step", result.measured_s or 0, result.expected_s)]
    names, measured, expected = map(list, zip(*rows, strict=True))
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "y": names,
            "x": times,
            "name": name,
            "marker": {"color": colour},
            "hovertemplate": f"%{{y}}, {name}: %{{x:.3g}} s<extra></extra>",
        }
        for name, times, colour in (("measured", measured, BLUE), ("expected", expected, GREY))
        if any(times)
    ]
    return figure(bars, x=axis("Seconds per step"), y=axis(autorange="reversed"), height=110 + 44 * len(rows))


def diagnosis_parts(result: Diagnosis) -> list[Part]:
    facts = [Fact("Verdict", result.verdict)] * (result.verdict != "unknown")
    if result.measured_s:
        facts.append(Fact("Measured step", seconds(result.measured_s), "the median"))
    if result.expected_s and result.expected_range_s:
        low, high = map(seconds, result.expected_range_s)
        facts.append(Fact("Expected step", seconds(result.expected_s), f"80% interval {low} to {high}"))
    parts: list[Part] = [*[Facts(facts)] * bool(facts), result.summary]
    if len(result.steps) > 1:
        parts.append(Chart("Steps over time", steps_figure(result)))
    if result.parts or (result.measured_s and result.expected_s):
        title = "Measured beside expected" if result.expected_s else "Where a step goes"
        parts.append(Chart(title, comparison_figure(result)))
    for place, each in enumerate(result.suspects, 1):
        heading = Heading(f"{place}. {suspect_heading(each)}")
        parts += [heading, each.evidence, f"Test: {each.test}", f"Fix: {each.fix}"]
    if result.suspects:
        parts.append(CERTAINTY_KEY)
    for title, table in diagnosis_tables(result).items():
        parts += [Heading(title), table]
    return parts + ([Heading("Notes"), *result.notes] if result.notes else [])


def diagnosis_report(result: Diagnosis) -> str:
    return report("Diagnosis of a run", diagnosis_parts(result))
