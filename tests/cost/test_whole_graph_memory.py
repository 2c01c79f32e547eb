"""Memory under XLA, against what its TPU compiler assigned to the same jobs."""

import json
from statistics import median

import pytest
from jobs import job
from tpu_compiler import compiled_runs

from meshplan.catalog.shipped import DATA
from meshplan.estimator.estimate import estimate_job, estimate_jobs
from meshplan.spec.job import Job


@pytest.fixture(scope="module")
def priced():
    runs = compiled_runs()
    return list(zip(runs, estimate_jobs(runs), strict=True))


def test_the_sample_covers_every_chip_and_is_marked_as_compiled(priced):
    runs = [run for run, _ in priced]
    assert len(runs) >= 40
    assert len({run.cluster.hardware for run in runs}) == 5
    assert all(run.source.compiled and run.measured.step_time_s is None for run in runs)


def test_the_median_error_is_within_six_percent_in_each_sample(priced):
    for key in {run.source.key for run, _ in priced}:
        errors = [
            abs(estimate.memory.allocated_gib / run.measured.peak_memory_gib - 1)
            for run, estimate in priced
            if run.source.key == key and not run.measured.oom
        ]
        assert median(errors) < 0.06, key


def test_no_job_that_xla_refuses_is_called_a_fit(priced):
    refused = [(run.id, estimate.fits) for run, estimate in priced if run.measured.oom]
    assert len(refused) >= 5
    assert [name for name, fits in refused if fits] == []


def test_dropless_experts_get_room_for_the_worst_load():
    """layers/moe.py sizes it as min(ep, experts / top_k) even loads: for Mixtral, at most 4."""

    def saved(ep):
        keys = {"framework": "maxtext", "ep": ep, "recompute": "selective"}
        return (
            estimate_job(job("mixtral-8x7b", "tpu-v5p", 64, 4096, 64, **keys))
            .memory.stages[0]
            .activations_gib
        )

    even_load = 32 * 4096 * 2 * (2 * 14336 + 4096) * 2 / 2**30  # layers × tokens × top_k × widths × bytes
    assert [saved(ep) - saved(1) for ep in (2, 4, 8)] == pytest.approx(
        [even_load * more for more in (1, 3, 3)]
    )


def test_googles_published_runs_fit():
    lines = (DATA / "runs.jsonl").read_text().splitlines()
    runs = [Job.parse(json.loads(line)) for line in lines if '"framework":"maxtext"' in line]
    assert len(runs) >= 70
    assert [
        run.id for run, estimate in zip(runs, estimate_jobs(runs), strict=True) if not estimate.fits
    ] == []
