"""What must hold of every estimate, over seeded samples of legal layouts."""

import json
from dataclasses import asdict

import numpy as np
import pytest
from jobs import job, request, sample_jobs

from meshplan.catalog.constants import fitted_values
from meshplan.catalog.hardware import chip_of, hardware_named, hardware_names
from meshplan.catalog.models import model_names
from meshplan.cost.placement import rank_coordinates
from meshplan.cost.price import Price
from meshplan.cost.stages import stage_of
from meshplan.estimator.estimate import estimate_job, estimate_jobs
from meshplan.estimator.operation_counts import count_operations
from meshplan.estimator.timeline import pipeline_timeline
from meshplan.spec.change import changed
from meshplan.spec.stages import chunk_layers, rank_of_chunk
from meshplan.trainers.table import table_of

SEARCHES = [
    request("llama-3-70b", chips=96, batch=192),
    request("llama-3-8b", "mi300x", 32, precision="fp8"),
    request("llama-2-13b", chips=16, compile=False, trainers=["torchtitan"]),
    request("qwen3-30b-a3b", "gb200", 128, 4096, 256),
    request("deepseek-v3", "h800", 64, 4096, 64, "fp8"),
    request("gemma-3-27b", "tpu-v5p", 256, 32768),
    request("mixtral-8x7b", "tpu-v6e", 512, 4096, 512),
    request("nemotron-3-nano-30b-a3b", "l40s", 16),
    request("gpt2", "v100-32gb", 8, 1024, precision="fp16"),
]


@pytest.fixture(scope="module")
def jobs():
    return [each for seed, search in enumerate(SEARCHES) for each in sample_jobs(search, 60, seed)]


@pytest.fixture(scope="module")
def estimates(jobs):
    return estimate_jobs(jobs)


def priced(jobs):
    return Price(table_of(jobs), fitted_values())


def test_parts_sum_to_totals(estimates):
    for estimate in estimates:
        parts = asdict(estimate.breakdown_s).values()
        assert min(parts) >= 0
        assert sum(parts) == pytest.approx(estimate.step_time_s)
        for stage in estimate.memory.stages:
            kinds = [stage.weights_gib, stage.gradients_gib, stage.optimizer_gib, stage.activations_gib]
            assert min(kinds) >= 0
            assert sum(kinds) + stage.buffers_gib == pytest.approx(stage.allocated_gib)
            assert stage.allocated_gib <= stage.reserved_gib


def test_numbers_are_finite_and_possible(estimates):
    for estimate in estimates:
        json.dumps(estimate.to_dict(), allow_nan=False)
        low, high = estimate.step_time_range_s
        assert 0 < low < estimate.step_time_s < high
        assert 0 < estimate.mfu < 1
        assert estimate.fits == (estimate.memory.reserved_gib <= estimate.memory.capacity_gib)


def test_a_job_costs_the_same_alone_as_among_others(jobs, estimates):
    for each, together in list(zip(jobs, estimates, strict=True))[::20]:
        alone = estimate_job(each)
        assert alone.step_time_s == pytest.approx(together.step_time_s, rel=1e-12)
        assert alone.memory.allocated_gib == pytest.approx(together.memory.allocated_gib, rel=1e-12)
        assert alone.nearest_runs == together.nearest_runs


def test_the_few_stages_that_a_search_looks_at_include_the_fullest(jobs, estimates):
    fullest = [estimate.memory.allocated_gib for estimate in estimates]
    assert priced(jobs).allocated / 2**30 == pytest.approx(fullest, rel=1e-9)


@pytest.mark.parametrize(
    "figures",
    [
        ("bf16_flops", "fp16_flops", "fp8_flops"),
        ("hbm_bandwidth",),
        ("scale_up_bandwidth",),
        ("scale_out_bandwidth",),
    ],
)
def test_faster_hardware_is_never_slower(jobs, figures):
    def faster(each):
        chip = chip_of(each.cluster)
        overrides = {name: 1.5 * getattr(chip, name) for name in figures if getattr(chip, name)}
        return changed(each, cluster={"overrides": overrides})

    assert (priced([faster(each) for each in jobs]).step.total <= priced(jobs).step.total * (1 + 1e-12)).all()


def test_more_recomputation_never_takes_more_memory(jobs):
    none, selective, full = (
        priced(
            [
                changed(
                    each,
                    layout={"recompute": kind},
                    recipe={"recompute_layers": None, "recompute_modules": None, "offload": []},
                )
                for each in jobs
            ]
        )
        for kind in ("none", "selective", "full")
    )
    assert (full.allocated <= selective.allocated * (1 + 1e-12)).all()
    assert (selective.allocated <= none.allocated * (1 + 1e-12)).all()
    assert (full.step.total > none.step.total).all()


def test_the_largest_microbatch_fits_and_the_next_does_not():
    largest = estimate_job(job(tp=4)).memory.max_micro_batch
    assert estimate_job(job(tp=4, micro_batch=largest)).fits
    assert not estimate_job(job(tp=4, micro_batch=2 * largest)).fits


def test_stages_over_arrays_match_the_chunks_one_by_one(jobs):
    for each in jobs[::3]:
        layout, chunks = each.layout, each.layout.pp * each.layout.vpp
        counts = chunk_layers(each.model.layers, chunks, layout.first_stage_less, layout.last_stage_less)
        counts[-1] += each.model.mtp_layers
        ranks = [rank_of_chunk(chunk, layout.pp, layout.schedule) for chunk in range(chunks)]
        assert (
            stage_of(table_of([each]), np.arange(layout.pp)).layers.tolist()
            == np.bincount(ranks, counts).tolist()
        )


@pytest.mark.parametrize(
    ("schedule", "vpp"),
    [("gpipe", 1), ("1f1b", 1), ("interleaved", 5), ("zero-bubble", 2), ("zbv", 2), ("dualpipe", 2)],
)
@pytest.mark.parametrize("batch", [16, 64])
def test_the_simulator_agrees_with_the_step(schedule, vpp, batch):
    real = job("llama-2-70b", chips=32, tp=8, pp=4, batch=batch, schedule=schedule, vpp=vpp)
    step = priced([real]).step
    assert (step.work + step.bubble).item() == pytest.approx(pipeline_timeline(real).duration_s, rel=0.02)


def test_activations_match_the_published_formula():
    """Korthikanti et al. 2022: s·b·h·(34 + 5·a·s/h)/t a layer. We leave out its two 1-byte dropout masks."""
    shape = {"layers": 4, "hidden": 6144, "ffn": 24576, "heads": 64, "vocab": 512, "gated": False}
    estimate = estimate_job(job(shape, "a100-80gb", seq_len=2048, tp=8, micro_batch=4, attention="naive"))
    expected = 4 * 2048 * 4 * 6144 * (32 + 5 * 64 * 2048 / 6144) / 8
    assert estimate.memory.stages[0].activations_gib * 2**30 == pytest.approx(expected)


def test_matmul_flops_are_six_per_weight_and_token():
    weights = 8_030_261_248 - 128256 * 4096 - 65 * 4096
    assert count_operations(job(tp=2)).matmul_flops == pytest.approx(6 * weights * 64 * 8192 / 8)


@pytest.mark.parametrize(("zero", "hides"), [(0, True), (1, False)])
def test_nanotron_hides_its_gradients_traffic_only_without_zero(zero, hides):
    on, off = (
        estimate_job(job(chips=64, tp=2, zero=zero, framework="nanotron", dp_overlap=overlap)).step_time_s
        for overlap in (True, False)
    )
    assert (on < off) == hides


def test_ranks_are_placed_with_tp_innermost():
    (place,) = rank_coordinates(job(chips=32, tp=4, cp=2, pp=2), [29])
    assert (place.node, place.tp, place.cp, place.dp, place.pp) == (3, 1, 1, 1, 1)


def test_every_preset_and_every_chip_is_priced():
    models = [job(name, chips=64) for name in model_names()]
    chips = [
        job(hardware=name, precision="bf16" if hardware_named(name).bf16_flops else "fp16")
        for name in hardware_names()
    ]
    assert all(0 < estimate.mfu < 0.85 for estimate in estimate_jobs(models + chips))
