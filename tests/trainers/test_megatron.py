"""Megatron's exports. Expected flags and refusals are from megatron-core 0.19.2 and Transformer Engine."""

import re
from itertools import accumulate, product

import pytest
from jobs import job
from megatron_jobs import random_jobs

from meshplan.catalog.hardware import chip_of
from meshplan.catalog.models import model_named, model_names
from meshplan.errors import InputError
from meshplan.handoff.export import export_files, unexportable
from meshplan.handoff.launch import parse_launch
from meshplan.handoff.meaning import differences
from meshplan.launch_files.config_format import Given
from meshplan.launch_files.splits import split_of
from meshplan.trainers.refusal import refusal

MODELS = [
    *("llama-3-8b", "qwen3-30b-a3b", "deepseek-v3", "gpt-oss-20b", "mistral-7b"),
    *("nemotron-3-nano-30b-a3b", "glm-5.2", "gemma-3-4b", "olmoe-1b-7b", "qwen3-next-80b-a3b"),
]
MOE = {"model": "qwen3-30b-a3b", "chips": 64, "ep": 8}


def script(**keys):
    return export_files(job(**keys)).files["launch.sh"]


def test_whatever_the_rules_accept_is_exported_and_reads_back():
    jobs = list(random_jobs(MODELS, 30, seed=0))
    assert len(jobs) >= 25
    for each in jobs:
        launch = parse_launch(export_files(each).files["launch.sh"], "launch.sh", Given())
        assert differences(each, launch.job) == []
        assert launch.unmodelled == ()


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        (
            {"hardware": "gb200", "precision": "nvfp4", "optimizer": "muon"},
            ["--fp4-format e2m1", "--optimizer muon"],
        ),
        (
            {"hardware": "gb300", "precision": "mxfp8", "fp8_weights": True},
            ["--fp8-recipe mxfp8", "--fp8-param-gather", "--reuse-grad-buf-for-mxfp8-param-ag"],
        ),
        ({"precision": "fp8-block"}, ["--fp8-recipe blockwise"]),
        ({"optimizer_state": "8bit"}, ["--use-precision-aware-optimizer", "--exp-avg-sq-dtype fp8"]),
        ({"offload": "optimizer"}, ["--optimizer-cpu-offload", "--use-precision-aware-optimizer"]),
        ({"offload": "activations", "offload_share": 0.25}, ["--cpu-offloading-num-layers 8"]),
        ({"offload": "activations", "offload_share": 1}, ["--cpu-offloading-num-layers 31"]),
        ({"zero": 3, "gradients": "fp32"}, ["--megatron-fsdp-main-grads-dtype fp32"]),
        (
            {"pp": 2, "vpp": 4, "recompute_layers": 8},
            ["--recompute-method block", "--recompute-num-layers 2"],
        ),
        ({"hardware": "a100-80gb", "tp": 2, "tp_overlap": True}, ["UB_SKIPMC=1"]),
        ({"model": "gpt-oss-20b", "cp": 2}, ["--cp-comm-type a2a"]),
        (
            {"seq_len": 131072},
            ["--no-create-attention-mask-in-dataloader", "--manual-gc", "--log-interval 1 "],
        ),
        (MOE, ["--moe-aux-loss-coeff 0.01", "--moe-router-fusion"]),
        (MOE | {"cuda_graphs": "partial"}, ["attn moe_router moe_preprocess", "NCCL_GRAPH_REGISTER=0"]),
        (
            MOE | {"ep_overlap": True},
            ["--overlap-moe-expert-parallel-comm", "CUDA_DEVICE_MAX_CONNECTIONS=32"],
        ),
    ],
)
def test_a_switch_is_written_with_the_flags_that_it_needs(keys, flags):
    text = script(**keys)
    assert [flag for flag in flags if flag not in text] == []


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"lora": 16}, "pretrain_gpt.py trains all weights"),
        ({"optimizer": "muon", "zero": 3}, "zero 0 or 1 for muon"),
        ({"optimizer": "muon", "precision": "fp16"}, "not fp16"),
        ({"zero": 3, "precision": "fp16"}, "zero 0 or 1 for fp16"),
        ({"offload": "activations", "pp": 2}, "pp 1"),
        ({"precision": "fp8", "fp8_weights": True, "offload": "optimizer"}, "fp8_weights off"),
        ({"hardware": "rtx-4090", "precision": "fp8-block"}, "Hopper or later"),
        ({"model": "gpt-oss-20b", "cp": 2, "cp_exchange": "all-gather"}, "all-to-all for attention sinks"),
        ({"model": "mistral-7b", "cp": 2, "cp_exchange": "ring"}, "sliding windows"),
        ({"chips": 16, "tp": 4, "cp": 4, "cp_exchange": "all-to-all"}, "8 key-value heads"),
        ({"model": "gpt2", "seq_len": 1024, "recompute_modules": "mlp"}, "an MLP without biases"),
        ({"recompute": "full", "cuda_graphs": "partial"}, "no full recomputation"),
        (MOE | {"cuda_graphs": "full"}, "capacity_factor"),
        (MOE | {"ep_overlap": True, "pp": 2}, "interleaved"),
        (MOE | {"dispatcher": "deepep", "capacity_factor": 1}, "alltoall or hybridep"),
        ({"model": "deepseek-v2", "chips": 40, "batch": 40, "ep": 40, "dispatcher": "deepep"}, "32, 48, 64"),
    ],
)
def test_what_megatron_asserts_is_a_rule(keys, words):
    assert words in refusal(job(**keys), "megatron")


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        (
            "nemotron-3-nano-30b-a3b",
            "--hybrid-layer-pattern 'MEMEM*EMEMEM*EMEMEM*EMEMEM|*EMEMEM*EMEMEMEM*EMEMEMEME'",
        ),
        ("deepseek-v3.2", "--dsa-indexer-topk 2048"),
        ("gemma-3-4b", "--spec meshplan_layers post_norms"),
        ("olmo-2-7b", "--spec meshplan_layers full_qk_norm"),
        ("llama-4-scout", "--moe-router-topk 1"),
    ],
)
def test_blocks_beyond_the_plain_decoder_are_exported(model, flag):
    assert flag in script(model=model, pp=2)


def test_chunked_attention_is_exported_only_within_one_chunk():
    assert "--window-size" not in script(model="llama-4-scout", seq_len=8192)
    assert "chunked_window" in unexportable(model_named("llama-4-scout"), "megatron", 16384)


def test_a_chunk_may_not_start_with_a_layer_that_reuses_a_choice_of_keys():
    mixers, legal = model_named("glm-5.2").mixer_pattern, 0
    for pp, first, last in product((2, 3, 4, 6), range(4), range(4)):
        each = job("glm-5.2", chips=48, batch=48, pp=pp, first_stage_less=first, last_stage_less=last)
        starts = list(accumulate(split_of(each)))[:-1]
        assert (refusal(each, "megatron") is None) == all(mixers[at] == "S" for at in starts)
        legal += refusal(each, "megatron") is None
    assert legal


def test_most_presets_can_be_built():
    built = [name for name in model_names() if not unexportable(model_named(name), "megatron", 1024)]
    assert len(built) >= 0.85 * len(model_names())


def test_an_mi250x_is_launched_as_its_two_dies():
    with pytest.raises(InputError, match="two GPUs of 64 GiB") as refused:
        script(hardware="mi250x", chips=8)
    overrides = {name: float(figure) for name, figure in re.findall(r"(\w+)=(\d+)", str(refused.value))}
    text = script(hardware="mi250x", chips=16, cluster={"overrides": overrides})
    assert "--nnodes 2 --nproc_per_node 8" in text
    bare = re.sub(r"# meshplan: .*", "", text)
    read = parse_launch(bare, "launch.sh", Given(cluster={"hardware": "mi250x"})).job
    assert (read.cluster.chips, chip_of(read.cluster).hbm_bytes) == (16, 64 * 2**30)
