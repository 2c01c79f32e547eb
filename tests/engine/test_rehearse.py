"""A rehearsal counts what real ranks do, and the estimate agrees with it."""

from functools import partial

import pytest
import torch
from engine import tasks, witness
from engine.jobs import DENSE, case, small_job
from torch.distributed.fsdp import MixedPrecisionPolicy

from meshplan.catalog.models import model_named
from meshplan.engine.data_parallel import share_unit
from meshplan.engine.launch import World, launch
from meshplan.engine.layers import FeedForward
from meshplan.engine.meshes import build_meshes
from meshplan.engine.meter import Meter
from meshplan.engine.rehearse import fake_world, rehearse, tally_fake_step
from meshplan.engine.support import as_run
from meshplan.engine.tensor_parallel import split_tensors
from meshplan.readers.jobs import job_from

pytestmark = pytest.mark.engine


@pytest.mark.parametrize(
    "text",
    [
        "dense dp=2 zero=0 precision=bf16",
        "ornate dp=2 zero=2 precision=bf16",
        "dense dp=2 tp=2 precision=bf16 recompute=selective",
        "dense cp=2 micro_batch=4",
        "sparse dp=2 ep=2 micro_batch=2 recompute=full",
        "dense pp=2 micro_batch=2 precision=bf16",
        "dense dp=2 pp=2 schedule=zbv",
    ],
)
def test_it_equals_a_real_run(text):
    job = case(text)
    rehearsed = [tally_fake_step(job, stage) for stage in range(job.layout.pp)]
    task = partial(tasks.metered_step, job, [each.peak_bytes for each in rehearsed])
    ranks = launch(task, World(job.cluster.chips, "cpu"))
    assert rehearsed == ranks[:: job.cluster.chips // job.layout.pp]


def test_flops_are_six_for_each_weight_and_token():
    job = small_job(tp=2, dp=2, seq_len=16, batch=8)
    layer = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 80
    rehearsal = rehearse(job)
    assert rehearsal.matmul_flops == 6 * (4 * layer + 32 * 256) * 16 * 8 / 4
    assert rehearsal.attention_flops == 3 * 4 * (4 * 32 * 16 * 16 / 2) * 8 / 4


@pytest.mark.parametrize("index", range(20))
def test_the_estimate_agrees(index):
    job, stage = witness.small_sample(20, seed=0)[index]
    assert witness.misses(rehearse(job, stage)) == {}


@pytest.mark.parametrize(
    ("model", "layers", "batch", "layout", "stage"),
    [
        # Two microbatches never hold all chunks' whole gradients, and the optimizer's step holds only shards.
        ("qwen3-30b-a3b", 16, 16, {"pp": 2, "vpp": 8, "recompute": "full"}, 0),
        # A late stage of 1F1B has two microbatches in flight, however many there are.
        ("llama-3-8b", 8, 32, {"pp": 8, "micro_batch": 2, "recompute": "full"}, 6),
        # The last chunk has no layer, and only one of it is in flight.
        ("llama-3-8b", 15, 32, {"pp": 4, "vpp": 4, "last_stage_less": 1}, 3),
    ],
)
def test_the_estimate_of_memory_agrees_in_uneven_pipelines(model, layers, batch, layout, stage):
    job = {
        "model": model_named(model).to_dict() | {"layers": layers},
        "cluster": {"hardware": "h100", "chips": 16},
        "workload": {"seq_len": 16384 if layout["pp"] > 2 else 2048, "global_batch": batch},
        "layout": layout | {"zero": 3},
    }
    assert witness.misses(rehearse(as_run(job_from(job)), stage)) == {}


B, D, F = 64, 32, 128


@pytest.mark.parametrize(
    ("layout", "forward", "backward"),
    [
        ({"dp": 4, "zero": 0}, 0, 8 * D * F),
        ({"dp": 4}, 4 * D * F, 8 * D * F),
        ({"tp": 4}, 4 * B * D, 4 * B * D),
        ({"dp": 4, "tp": 2}, 4 * B * D / 4 + 4 * D * F / 2, 4 * B * D / 4 + 8 * D * F / 2),
    ],
    ids=["dp", "fsdp", "tp", "fsdp_tp"],
)
def test_the_two_matmul_layer_moves_the_rooflines_bytes(layout, forward, backward):
    """The roofline's elements take two bytes, and its all-reduce counts as a scatter and a gather."""
    job = small_job(DENSE | {"kv_heads": 4}, **layout)
    with fake_world(0, job.cluster.chips):
        meshes, layer = build_meshes(job.layout, "cpu"), FeedForward(D, F, False, frozenset())
        split_tensors(layer, meshes.dense["tp"], sp=True)
        share_unit(layer, meshes, job, MixedPrecisionPolicy(torch.bfloat16), reshard=True)
        meter = Meter(meshes.group_axes())

        def moved():
            return sum(size * (1 + (kind == "all_reduce")) for (kind, *_), size in meter.bytes.items())

        with meter.watching([]):
            out = layer(torch.zeros(B // job.cluster.chips, D, dtype=torch.bfloat16, requires_grad=True))
            assert moved() == forward
            out.sum().backward()
        assert moved() == forward + backward
        assert meter.matmul_flops == 12 * B * D * F / job.cluster.chips


def test_the_command_reports_any_stage(cli, job_file):
    path = job_file(case("dense pp=2 dp=64 batch=128 precision=bf16"))
    result = cli("rehearse", path, "--stage", 1, "--json").json
    assert result["flops"] == result["matmul_flops"] + result["attention_flops"]
    assert result["peak_bytes"] > 0 < result["estimate"]["peak_bytes"]
    # Two microbatches each send back the gradient of 16 tokens of width 32.
    sent = {"kind": "send_recv", "group": "pp", "ranks": 2, "calls": 2, "bytes": 2 * 16 * 32 * 2}
    assert sent in result["collectives"]
    assert "allocator" in cli("rehearse", path).out
    refused = cli("rehearse", path, "--stage", 2)
    assert (refused.status, "Use 0 to 1" in refused.err) == (2, True)
