import html
import json
import re

import pytest

from meshplan.charts.layout import breakdown_chart, memory_chart
from meshplan.charts.page import Chart, Fact, Facts, Heading, Link, Table, report
from meshplan.charts.ranks import ranks_chart
from meshplan.charts.theme import axis, figure, label
from meshplan.charts.timeline import timeline_chart
from meshplan.estimator.estimate import estimate_job
from meshplan.readers.jobs import job_from

MARKUP = "</script><b>&%{x}"


def job(chips=64, batch=64, hardware="h100", model="llama-3-8b", **layout):
    cluster, workload = {"hardware": hardware, "chips": chips}, {"seq_len": 4096, "global_batch": batch}
    return job_from({"model": model, "cluster": cluster, "workload": workload, "layout": layout})


def test_users_text_stays_text():
    drawn = figure([{"name": label(MARKUP), "meta": MARKUP}], x=axis("x"))
    parts = [MARKUP, Heading(MARKUP), Facts([Fact(MARKUP, MARKUP, MARKUP)]), Table([MARKUP], [[MARKUP]])]
    page = report(
        MARKUP, [*parts, Link(MARKUP, "javascript:1"), Chart(MARKUP, drawn, MARKUP)], subtitle=MARKUP
    )
    assert MARKUP not in page
    assert 'href="javascript' not in page
    assert page.count(html.escape(MARKUP)) == 13
    assert json.loads(re.search(r'application/json">(.*?)</script>', page)[1]) == drawn
    assert not re.search("<|%{", label(MARKUP))


def test_the_waterfall_ends_at_the_step_time():
    estimate = estimate_job(job(tp=2, pp=4))
    parts, whole = breakdown_chart(estimate).figure["data"]
    assert parts["base"][-1] + parts["x"][-1] == pytest.approx(estimate.step_time_s)
    assert whole["x"][0] + whole["error_x"]["array"][0] == pytest.approx(estimate.step_time_range_s[1])


def test_each_stack_reaches_what_its_stage_reserves():
    memory = estimate_job(job(tp=2, pp=4)).memory
    drawn = memory_chart(memory).figure
    heights = [sum(stack) for stack in zip(*(trace["y"] for trace in drawn["data"]), strict=True)]
    assert max(heights) == pytest.approx(memory.needed_gib)
    assert all(height >= stage.allocated_gib for height, stage in zip(heights, memory.stages, strict=True))
    assert drawn["layout"]["shapes"][0]["y0"] == memory.capacity_gib


def boxes(chart):
    return sum(trace["x"].count(None) for trace in chart.figure["data"])


def test_the_timeline_has_a_box_for_each_pass_and_says_what_it_leaves_out():
    assert boxes(timeline_chart(job(tp=2, pp=4))) == 4 * 8 * 2  # stages, microbatches, forward and back
    long = timeline_chart(job(batch=4096, tp=2, pp=4))
    assert 0 < boxes(long) < 1000
    assert "is left out" in long.caption


def test_rank_zero_has_one_peer_fewer_than_each_degree():
    chart = ranks_chart(job(tp=4, cp=2, pp=2))
    cells, *legend = chart.figure["data"]
    colours = [cells["colorscale"][role][1] for column in cells["z"] for role in column]
    peers = {key["name"]: colours.count(key["marker"]["color"]) for key in legend}
    assert peers == {"rank 0": 1, "its TP group": 3, "its CP group": 1, "its DP group": 3, "its PP group": 1}
    assert "Inside a node: TP, CP. Across nodes: DP, PP." in chart.caption


@pytest.mark.parametrize(("hardware", "chips"), [("h100", 1), ("h100", 12), ("gb200", 144), ("h100", 16384)])
def test_the_rank_map_is_bounded_and_says_so(hardware, chips):
    chart = ranks_chart(job(chips, chips, hardware))
    assert sum(map(len, chart.figure["data"][0]["z"])) == min(chips, 512)
    assert ("Drawn: 512 of" in chart.caption) == (chips > 512)


def test_a_comparison_report_has_every_cluster_with_its_days_and_cost(cli, tmp_path):
    flags = (
        "--hardware",
        "h100,a100-40gb",
        "--chips",
        "1,16",
        "--seq-len",
        2048,
        "--batch",
        32,
        "--tokens",
        "1T",
        "--offload",
        "none",
    )
    rows = cli("plan", "llama-3-8b", *flags, "--days", 2000, "--report", tmp_path / "r.html", "--json").json[
        "clusters"
    ]
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    cost = json.loads(re.search(r'application/json">(.*?)</script>', page)[1])
    drawn = {(trace["name"], *trace["x"], *trace["y"]) for trace in cost["data"]}
    assert drawn == {(row["hardware"], row["run"]["days"], row["run"]["cost"]) for row in rows if row["run"]}
    assert page.count("<td>nothing fits</td>") == 2
    assert re.search("Cheapest within 2000 days</dt><dd>16 .*at an assumed price", page)
    assert page.count("A chip fails every") == 1
    assert "Days, 80% interval" in page
