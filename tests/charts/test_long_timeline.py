import re

import pytest

from meshplan.charts.timeline import timeline_chart
from meshplan.estimator.timeline import pipeline_timeline
from meshplan.readers.jobs import job_from


def job_with(microbatches, **layout):
    cluster = {"hardware": "h100", "chips": 8 * layout["pp"]}
    workload = {"seq_len": 8192, "global_batch": microbatches}
    return job_from(
        {"model": "llama-3.1-405b", "cluster": cluster, "workload": workload, "layout": {"tp": 8, **layout}}
    )


@pytest.mark.parametrize("layout", [{"pp": 8, "vpp": 4}, {"pp": 32}, {"pp": 16, "schedule": "zbv"}], ids=str)
def test_an_abridged_step_has_the_length_and_idle_share_of_the_whole(layout):
    job = job_with(224, **layout)
    chart, whole = timeline_chart(job), pipeline_timeline(job)
    idle = float(re.search(r"idles ([\d.]+)%", chart.caption)[1]) / 100
    assert idle == pytest.approx(whole.bubble_share, abs=0.002)
    drawn = [x for trace in chart.figure["data"] for x in trace["x"] if x is not None]
    assert max(drawn) == pytest.approx(chart.figure["layout"]["xaxis"]["range"][1], rel=1e-3)


def test_a_very_long_step_is_still_drawn():
    chart = timeline_chart(job_with(65536, pp=16, vpp=8))
    assert chart.figure["data"]
    assert "65,536 microbatches" in chart.caption
