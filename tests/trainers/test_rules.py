"""Each refusal here is one that the trainer's own code makes."""

from dataclasses import replace

import numpy as np
import pytest

from meshplan.catalog.hardware import hardware_named
from meshplan.errors import InputError
from meshplan.readers.jobs import job_from
from meshplan.spec.change import changed
from meshplan.spec.columns import Layouts
from meshplan.trainers.refusal import candidates_of, refusal
from meshplan.trainers.registry import EXPORT_TARGETS, TRAINERS


def job(trainer, model="llama-3-8b", chips=32, seq_len=8192, batch=128, hardware=None, stack=(), **layout):
    return job_from(
        {
            "model": model,
            "cluster": {
                "hardware": hardware or ("tpu-v5p" if trainer == "maxtext" else "h100"),
                "chips": chips,
            },
            "workload": {"seq_len": seq_len, "global_batch": batch},
            "layout": layout,
            "stack": {"framework": "fsdp" if trainer == "accelerate" else trainer, **dict(stack)},
        }
    )


@pytest.mark.parametrize(
    ("trainer", "legal", "change", "reason"),
    [
        ("megatron", {"model": "qwen2.5-7b", "chips": 28, "batch": 28, "tp": 4}, {"tp": 7}, "kv_heads 4"),
        ("megatron", {"tp": 2, "stack": {"tp_overlap": True}}, {"sp": False}, "sequence parallelism"),
        ("megatron", {"tp": 8, "stack": {"tp_overlap": True}}, {"tp": 16}, "NVLink domain"),
        ("megatron", {"pp": 4, "vpp": 2, "batch": 64}, {"batch": 48}, "multiple of pp"),
        ("megatron", {"cp": 4, "seq_len": 8200}, {"seq_len": 8196}, "2 × cp"),
        ("megatron", {"zero": 3}, {"pp": 2}, "zero 0 or 1 in a pipeline"),
        ("megatron", {"model": "mixtral-8x7b", "tp": 2, "ep": 8}, {"sp": False}, "model with experts"),
        ("megatron", {"model": "gpt-oss-20b", "ep": 8}, {"etp": 2}, "biases"),
        ("torchtitan", {"tp": 8}, {"tp": 16}, "8 key-value heads"),
        ("torchtitan", {"model": "llama-3.2-1b"}, {"pp": 2}, "tied embeddings"),
        ("torchtitan", {"model": "deepseek-v3", "ep": 8}, {"cp": 2}, "multi-token prediction"),
        ("torchtitan", {"model": "mixtral-8x7b", "tp": 2, "ep": 8}, {"etp": 2}, "etp 1"),
        ("torchtitan", {"pp": 8, "batch": 32}, {"batch": 16}, "as many microbatches"),
        ("torchtitan", {"pp": 2, "schedule": "zbv"}, {"recompute": "full"}, "recompute none"),
        ("torchtitan", {"pp": 2, "schedule": "zbv"}, {"stack": {"compile": True}}, "compile off"),
        ("torchtitan", {"tp": 2}, {"stack": {"tp_overlap": True}}, "compile on"),
        ("torchtitan", {"pp": 16, "vpp": 2}, {"cp": 2}, "a layer in every chunk"),
        ("deepspeed", {"zero": 3}, {"shard": 8}, "shard = dp"),
        ("deepspeed", {"recompute": "full"}, {"recompute": "selective"}, "none or full"),
        ("accelerate", {"cp": 2}, {"shard": 1}, "shard above 1"),
        ("maxtext", {"chips": 96, "batch": 96, "shard": 32}, {"shard": 96}, "hidden 4096"),
        ("maxtext", {"pp": 2, "schedule": "gpipe"}, {"schedule": "1f1b"}, "gpipe"),
        ("maxtext", {"hardware": "tpu-v7", "micro_batch": 2}, {"micro_batch": 1}, "two devices"),
    ],
)
def test_one_change_breaks_one_rule(trainer, legal, change, reason):
    assert refusal(job(trainer, **legal), trainer) is None
    assert reason in refusal(job(trainer, **legal | change), trainer)


def test_torchtitan_cannot_put_off_its_reductions_without_a_pipeline():
    deferred = changed(job("torchtitan"), recipe={"reduce_each_microbatch": False})
    assert "reduce_each_microbatch on without a pipeline" in refusal(deferred, "torchtitan")


@pytest.mark.parametrize("trainer", ["torchtitan", "accelerate"])
def test_fsdp_frees_offloaded_weights_only_at_stage_3(trainer):
    offload = {"offload": ("optimizer", "weights")}
    assert refusal(changed(job(trainer, zero=3), recipe=offload), trainer) is None
    assert "zero 3 to offload" in refusal(changed(job(trainer, zero=2), recipe=offload), trainer)


def test_maxtext_is_the_default_on_tpus_and_only_there():
    for name, wanted in (("tpu-v6e", {"maxtext"}), ("mi300x", {"megatron", "torchtitan", "deepspeed"})):
        assert {each.name for each in TRAINERS.values() if each.default_on(hardware_named(name))} == wanted


@pytest.mark.parametrize("name", EXPORT_TARGETS)
def test_rules_give_a_grid_the_verdicts_of_its_jobs(name):
    options = [{"tp": tp, "micro_batch": size} for tp in (1, 16) for size in (1, 2)]
    rows = [[job(name, recompute=kind, **each) for each in options] for kind in ("selective", "full")]
    first = rows[0][0]
    grid = Layouts(**vars(Layouts.of(rows[0])) | {"recompute": np.array([[1], [2]]), "pp": np.array(1)})
    legal = np.ones((2, 4), dtype=bool)
    for holds, _ in EXPORT_TARGETS[name].rules(replace(candidates_of(first), layout=grid)):
        legal &= holds
    assert legal.tolist() == [[refusal(each, name) is None for each in row] for row in rows]


def test_an_unknown_trainer_gets_the_nearest_name():
    with pytest.raises(InputError, match="Did you mean torchtitan"):
        refusal(job("megatron"), "torchtitian")
