"""How ranks map onto nodes, seen from rank 0."""

from meshplan.charts import theme
from meshplan.charts.layout import AXIS_COLOURS
from meshplan.charts.page import Chart
from meshplan.charts.theme import axis, faded, figure
from meshplan.cost.placement import RankPlace, rank_coordinates
from meshplan.spec.job import Job

_ROWS, _COLUMNS = 8, 64
_COLOURS = {
    "rank 0": theme.BLUE,
    **AXIS_COLOURS,
    "even stage": faded(theme.GREY, 0.16),
    "odd stage": faded(theme.GREY, 0.3),
}


def _role(place: RankPlace, job: Job) -> str:
    """The innermost group that a rank shares with rank 0."""
    differs = [name for name in ("tp", "cp", "dp", "pp") if getattr(place, name)]
    if not differs:
        return "rank 0"
    in_expert_group = place.rank == place.ep * job.layout.etp
    if in_expert_group and differs not in (["tp"], ["cp"]):
        return "ep"
    return differs[0] if len(differs) == 1 else ("even stage", "odd stage")[place.pp % 2]


def _first_ranks(job: Job, rows: int) -> list[int]:
    """The top rank of each column. Of a large cluster, the first columns of each stage are drawn."""
    chips, stages = job.cluster.chips, job.layout.pp
    if chips <= rows * _COLUMNS:
        return list(range(0, chips, rows))
    starts = [stage * chips // stages // rows * rows for stage in range(min(stages, _COLUMNS))]
    return sorted({start + rows * column for start in starts for column in range(_COLUMNS // len(starts))})


def _reach(job: Job, unit: str) -> str:
    """Which groups stay on the fast links."""
    layout = job.layout
    strides = {
        "tp": 1,
        "cp": layout.tp,
        "ep": layout.etp,
        "dp": layout.tp * layout.cp,
        "pp": job.cluster.chips // layout.pp,
    }
    lasts = {
        name: (getattr(layout, name) - 1) * stride
        for name, stride in strides.items()
        if getattr(layout, name) > 1
    }
    nodes = dict(zip(lasts, (place.node for place in rank_coordinates(job, lasts.values())), strict=True))
    inside = ", ".join(name.upper() for name, node in nodes.items() if not node)
    across = ", ".join(name.upper() for name, node in nodes.items() if node)
    return f"{f' Inside a {unit}: {inside}.' * bool(inside)}{f' Across {unit}s: {across}.' * bool(across)}"


def ranks_chart(job: Job) -> Chart:
    chips = job.cluster.chips
    node_size = sum(not place.node for place in rank_coordinates(job, range(min(chips, _ROWS + 1))))
    rows, unit = min(node_size, _ROWS), "node" if node_size <= _ROWS else "fast-link domain"
    columns = [
        rank_coordinates(job, range(first, min(first + rows, chips))) for first in _first_ranks(job, rows)
    ]
    roles = [[_role(place, job) for place in column] for column in columns]
    axes = [name for name in AXIS_COLOURS if getattr(job.layout, name) > 1]
    names, colours = list(_COLOURS), list(_COLOURS.values())

    def hover(place: RankPlace) -> str:
        where = " · ".join(f"{name.upper()} {getattr(place, name)}" for name in axes)
        return f"rank {place.rank}, {unit} {place.node}<br>{where}"

    cells = {
        "type": "heatmap",
        "transpose": True,
        "z": [[names.index(role) for role in column] for column in roles],
        "text": [[hover(column[row]) for column in columns if row < len(column)] for row in range(rows)],
        "hovertemplate": "%{text}<extra></extra>",
        "hoverongaps": False,
        "zmin": 0,
        "zmax": len(names) - 1,
        "colorscale": [[index / (len(names) - 1), colour] for index, colour in enumerate(colours)],
        "showscale": False,
        "xgap": 1.5,
        "ygap": 1.5,
    }
    present = {role for column in roles for role in column}
    legend = [
        {
            "x": [None],
            "y": [None],
            "mode": "markers",
            "name": name if name == "rank 0" else f"its {name.upper()} group",
            "marker": {"color": _COLOURS[name], "symbol": "square", "size": 11},
        }
        for name in ("rank 0", *axes)
        if name in present
    ]
    width = max(len(columns), _COLUMNS // 2)
    ticks = {at: columns[at][0] for at in range(0, len(columns), width // 4)}
    labels = [f"node {top.node}" if unit == "node" else f"rank {top.rank}" for top in ticks.values()]
    x = axis(
        showgrid=False,
        showline=False,
        tickvals=list(ticks),
        ticktext=labels,
        range=[-0.5, width - 0.5],
        ticklabelposition="outside right",
    )
    lanes = max(rows, 4)  # a lower figure has no room for its legend
    y = axis(visible=False, range=[lanes - 0.5, -0.5])
    edges = [at - 0.5 for at in range(1, len(columns)) if columns[at][0].node != columns[at - 1][0].node]
    rule = {
        "type": "line",
        "yref": "paper",
        "y0": -0.04,
        "y1": 1.04,
        "line": {"color": theme.INK, "width": 1.5},
    }
    rules = [rule | {"x0": edge, "x1": edge} for edge in edges if unit != "node"]
    drawn = sum(map(len, columns))
    part = f" Drawn: {drawn} of {chips:,} chips, the first of each stage." if drawn < chips else ""
    units = "Each column is a node." if unit == "node" else "A fast-link domain is a rack or a TPU slice."
    caption = f"Each cell is a chip, and the coloured ones exchange data with rank 0. {units}"
    caption += _reach(job, unit) + part
    return Chart(
        "Ranks on nodes",
        figure([cells, *legend], x=x, y=y, height=66 + 19 * lanes, showlegend=True, shapes=rules),
        caption,
    )
