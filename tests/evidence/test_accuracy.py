import json
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from jobs import job

from meshplan.catalog.constants import constants, constants_file
from meshplan.estimator.estimate import estimate_job
from meshplan.evidence.fit import Fitter
from meshplan.evidence.left_out import FINETUNING, left_out
from meshplan.evidence.published import published_rows, published_runs
from meshplan.evidence.report import first_sources
from meshplan.evidence.scores import weighted_quantile
from meshplan.evidence.validate import validate
from meshplan.readers.jobs import read_jobs
from meshplan.spec.job import Measured, Source

# The figures of docs/scores.md, rounded up. Lower them as the model improves; never raise them.
MEDIAN, P90, DENSE, MOE, MEMORY = 0.096, 0.305, 0.08, 0.197, 0.057
TUNING_MEDIAN, TUNING_MEMORY, TUNING_CALLS = 0.148, 0.087, 0.95
FIRST_DENSE, FIRST_MOE = 0.063, 0.142
TIGHT, MEMORY_COVERAGE = 0.295, 0.905
PAGE = Path(__file__).parents[2] / "docs" / "scores.md"


@pytest.mark.accuracy
def test_the_left_out_scores_are_no_worse_than_the_documented_ones():
    accuracy = left_out()
    scores, tuning = accuracy.scores, accuracy.scores.apart[FINETUNING]
    assert scores.step_time.median <= MEDIAN
    assert scores.step_time.p90 <= P90
    assert scores.by_kind["dense"].median <= DENSE
    assert scores.by_kind["moe"].median <= MOE
    assert scores.memory.median <= MEMORY
    assert scores.memory_by_source["simumax-b200"].median <= 0.01
    assert scores.fits.ran_out_called_safe == 0
    assert scores.fits.tight <= TIGHT
    assert min(scores.fits.safe_right, tuning.fits.safe_right) >= 0.95
    assert np.median(list(scores.regret.values())) <= 0.03
    assert 0.75 <= scores.coverage <= 0.88
    assert 0.75 <= scores.memory_coverage <= MEMORY_COVERAGE
    assert tuning.step_time.median <= TUNING_MEDIAN
    assert tuning.memory.median <= TUNING_MEMORY
    assert tuning.fits.right >= TUNING_CALLS
    assert constants_file()["interval"] == pytest.approx(accuracy.interval, rel=0.01)
    assert constants_file()["memory_odds"] == pytest.approx(asdict(accuracy.odds), rel=0.03)
    assert f"| {scores.step_time.median:.1%} | {scores.step_time.p90:.1%} |" in PAGE.read_text()


@pytest.mark.accuracy
def test_the_first_sources_are_no_worse_than_documented():
    medians = first_sources()
    assert medians["dense"] <= FIRST_DENSE
    assert medians["moe"] <= FIRST_MOE


def test_the_readme_repeats_the_generated_scores():
    rows = re.findall(
        r"^\| [^|]+ \| [\d,]+ \| \d+ \| [\d.]+% \|", (PAGE.parents[1] / "README.md").read_text(), re.M
    )
    assert len(rows) == 6
    assert [row for row in rows if row not in PAGE.read_text().replace("**", "")] == []


def test_the_shipped_constants_are_what_a_refit_gives():
    refitted = Fitter.of(published_runs()).fit()
    assert {name: each.value for name, each in constants().items()} == pytest.approx(
        {name: refitted[name] for name in constants()}, rel=0.01
    )


def test_a_left_out_source_has_no_part_in_its_fit():
    def doubled(run):
        twice = run.measured.model_copy(update={"step_time_s": 2 * run.measured.step_time_s})
        return run.model_copy(update={"measured": twice})

    runs = published_runs()[:771:4]
    spoilt = [doubled(run) if run.source.key == "maxtext-v5e" else run for run in runs]
    assert Fitter.of(spoilt).fit(["maxtext-v5e"]) == Fitter.of(runs).fit(["maxtext-v5e"])


def test_every_constant_is_within_its_range():
    assert all(each.low <= each.value <= each.high and each.meaning for each in constants().values())


def test_the_ultra_scale_sweep_is_called_right(shared):
    scores = validate(read_jobs(shared / "runs" / "ultrascale_sweep.jsonl"))
    assert (scores.basis, scores.fits.runs) == ("unseen", 1640)
    assert scores.fits.right >= 0.975
    assert scores.fits.missed_oom <= 10
    assert scores.regret["ultrascale"] <= 0.06


def test_shipped_rows_differ_from_the_published_only_where_they_say_so(shared):
    def rows(name):
        return [json.loads(line) for line in (shared / "runs" / f"{name}.jsonl").read_text().splitlines()]

    first = rows("published")
    for row, recipe in zip(first, rows("recipes"), strict=True):
        for path, value in recipe["set"].items():
            part, key = path.split(".")
            row.setdefault(part, {})[key] = value
    for ours, original in zip(
        published_rows(), first + rows("more_pretraining") + rows("finetuning"), strict=True
    ):
        assert ours["measured"] == original["measured"]
        parts = [
            "cluster",
            "workload",
            "layout",
            "stack",
            "recipe",
            *["model"] * isinstance(original["model"], dict),
        ]
        assert all(ours.get(part) == original.get(part) for part in parts) or ours["source"]["corrected"]


def test_each_source_weighs_the_same():
    values, sources = np.array([1, 2, 3, 4, 50, 60]), np.array(list("aaaabc"))
    assert weighted_quantile(values, sources, 0.5) == 50


def test_scores_of_known_errors():
    def run(key, ratio, sweep=None, **layout):
        base = job(**layout)
        measured = Measured(step_time_s=estimate_job(base).step_time_s / ratio)
        return base.model_copy(update={"measured": measured, "source": Source(key=key, sweep=sweep)})

    runs = [
        run("a", 1.1),
        run("b", 0.8),
        run("c", 0.4, "s", tp=2),
        run("c", 1.0, "s", tp=8, recompute="full"),
    ]
    scores = validate(runs, unpriced={"d": 3})
    assert (scores.by_source["a"].median, scores.by_source["b"].bias) == pytest.approx((0.1, -0.2))
    assert (scores.by_source["d"].median, scores.unpriced) == (1, 3)
    assert scores.regret["c"] == pytest.approx(
        runs[2].measured.step_time_s / runs[3].measured.step_time_s - 1
    )


def test_the_interval_is_wider_where_there_is_less_evidence():
    def width(*arguments, **keys):
        low, high = estimate_job(job(*arguments, **keys)).step_time_range_s
        return high / low

    assert width() < width(hardware="l40s")
    assert width() < width(framework="other")
    assert width() < width("mixtral-8x7b")
    assert width() < width(framework="megatron", lora=16)


def test_an_estimate_names_near_runs_or_none():
    (nearest, *_) = estimate_job(
        job("llama-3-70b", chips=64, batch=128, tp=4, cp=2, pp=4, vpp=5)
    ).nearest_runs
    assert nearest.description.startswith("llama-3-70b on 64 h100, megatron dp2 tp4 cp2 pp4, bf16")
    assert nearest.url.startswith("https://")
    assert estimate_job(job("kimi-k2", "rtx-4090", 2, 512)).nearest_runs == ()
