"""Draw the pictures of docs/model.md from the cost model: python docs/images/model.py"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from browsing import chromium

from meshplan.catalog.constants import fitted_values
from meshplan.charts import theme
from meshplan.charts.layout import MEMORY_COLOURS
from meshplan.charts.page import Chart, report
from meshplan.charts.theme import axis, figure
from meshplan.cost.memory import buffers_of
from meshplan.cost.operations import MOMENT_NAMES
from meshplan.cost.price import Price
from meshplan.cost.rank import Rank
from meshplan.cost.stages import stage_of
from meshplan.estimator.timeline import pipeline_timeline
from meshplan.formatting import GIB
from meshplan.readers.jobs import job_from
from meshplan.trainers.table import table_of

PASSES = {"F": ("forward pass", theme.BLUE), "B": ("backward pass", theme.ORANGE)}
MOMENTS = list(dict.fromkeys(MOMENT_NAMES))
COLOURS = MEMORY_COLOURS | {"logits": theme.PINK}
NAMES = {"optimizer": "optimizer state", "buffers": "other buffers"}


def example(batch=512, vpp=5):
    """The running example of docs/model.md."""
    return job_from(
        {
            "model": "llama-3-70b",
            "cluster": {"hardware": "h100", "chips": 512},
            "workload": {"seq_len": 8192, "global_batch": batch},
            "layout": {"tp": 4, "cp": 2, "pp": 4, "vpp": vpp},
            "stack": {"tp_overlap": True},
        }
    )


def timeline_chart(title, timeline, longest_s, *, numbered):
    bars = []
    for kind, (name, colour) in PASSES.items():
        events = [event for event in timeline.events if event.kind == kind]
        bars.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": name,
                "y": [f"stage {event.rank}" for event in events],
                "base": [event.start_s for event in events],
                "x": [event.end_s - event.start_s for event in events],
                "text": [str(event.microbatch + 1) if numbered else "" for event in events],
                "insidetextanchor": "middle",
                "textangle": 0,
                "marker": {"color": colour, "line": {"color": "white", "width": 1}},
            }
        )
    x, y = axis(ticksuffix=" s", range=[0, longest_s]), axis(autorange="reversed")
    drawn = figure(bars, x=x, y=y, height=180 if numbered else 155, barmode="overlay", showlegend=numbered)
    return Chart(
        f"{title}: {timeline.duration_s:.2f} s, of which {timeline.bubble_share:.0%} is bubble", drawn
    )


def timeline_charts():
    """With a quarter of the batch, so that its 8 microbatches can be told apart."""
    plain, interleaved = (pipeline_timeline(example(batch=128, vpp=vpp)) for vpp in (1, 5))
    return [
        timeline_chart("1F1B", plain, plain.duration_s, numbered=True),
        timeline_chart("Interleaved, 5 chunks a stage", interleaved, plain.duration_s, numbered=False),
    ]


def alive_gib(job, stage):
    """For each kind of memory, its size at each named moment of the step."""
    priced = Price(table_of([job]), fitted_values())
    rank = Rank(
        priced.jobs, priced.k, priced.footprint, priced.state, stage_of(priced.jobs, np.array([stage]))
    )
    sizes = defaultdict(lambda: np.zeros(len(MOMENT_NAMES)))
    for buffer in buffers_of(rank):
        kind = "logits" if buffer.name == "logits" else buffer.kind
        sizes[kind][list(buffer.alive)] += np.sum(buffer.bytes) / GIB
    # Several of the model's moments share a name, and the fullest stands for them.
    totals, names = sum(sizes.values()), np.array(MOMENT_NAMES)
    fullest = [np.argmax(totals * (names == name)) for name in MOMENTS]
    return {kind: sizes[kind][fullest] for kind in COLOURS}


def memory_chart(title, stage):
    sizes = alive_gib(example(), stage)
    bars = [
        {
            "type": "bar",
            "name": NAMES.get(kind, kind),
            "x": MOMENTS,
            "y": sizes[kind].tolist(),
            "marker": {"color": colour},
        }
        for kind, colour in COLOURS.items()
    ]
    totals = sum(sizes.values())
    labels = [
        {
            "x": moment,
            "y": total,
            "text": f"{total:.1f}, with {logits:.1f} of logits" if logits else f"{total:.1f}",
            "yanchor": "bottom",
            "showarrow": False,
        }
        for moment, total, logits in zip(MOMENTS, totals.tolist(), sizes["logits"], strict=True)
    ]
    y = axis("GiB on one chip", range=[0, 60])
    return Chart(
        title,
        figure(
            bars,
            x=axis(showgrid=False),
            y=y,
            height=250,
            barmode="stack",
            annotations=labels,
            showlegend=not stage,
        ),
    )


def save(browser, name, charts):
    page = browser.new_page(viewport={"width": 860, "height": 700})
    page.set_content(report("", charts))
    page.add_style_tag(
        content="header { display: none !important } body { background: white } "
        ".report { padding: 12px; gap: 8px } .card { border: 0; padding: 0 } "
        ".report .js-plotly-plot .barlayer .point text { fill: white !important }"
    )
    page.wait_for_selector(".barlayer .point")
    page.evaluate("Promise.all([...document.querySelectorAll('.js-plotly-plot')].map(Plotly.Plots.resize))")
    page.locator(".report").screenshot(path=Path(__file__).with_name(name))


with chromium() as browser:
    save(browser, "timeline.png", timeline_charts())
    save(
        browser,
        "memory.png",
        [
            memory_chart("The first stage, which has the embedding", 0),
            memory_chart("The last stage, which has the head and the loss", 3),
        ],
    )
