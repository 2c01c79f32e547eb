"""What transformers, Accelerate and DeepSpeed refuse, and that all else exports as it was priced."""

import json
from itertools import pairwise

import pytest
import yaml
from jobs import job
from launching import run_launch
from transformers_jobs import TRAINERS, legal_jobs, read

from meshplan.handoff.export import export_files, write_export
from meshplan.handoff.meaning import differences
from meshplan.trainers.refusal import refusal
from meshplan.trainers.registry import trainer_of_framework

FSDP, DEEPSPEED = {"sharded_by": "fsdp", "zero": 3}, {"sharded_by": "deepspeed", "zero": 3}


def tuning(**keys):
    return job(**{"seq_len": 2048, "batch": 16, "framework": "transformers"} | keys)


def launched(exported, folder):
    write_export(export_files(exported), folder, force=True)
    return dict(pairwise(run_launch(folder / "launch.sh").arguments))


@pytest.mark.parametrize("trainer", TRAINERS)
def test_whatever_the_rules_accept_exports_and_reads_back(trainer):
    for original in legal_jobs(trainer, 25, seed=0):
        files = export_files(original).files
        launch = read(files["launch.sh"], files=files, hardware=None)
        assert differences(original, launch.job) == []
        assert launch.unmodelled == launch.notes == ()


@pytest.mark.parametrize(
    ("legal", "change", "reason"),
    [
        ({"fused_kernels": True}, {"model": "olmoe-1b-7b"}, "Liger Kernel has none"),
        ({"loss": "chunked"}, {"loss": "fused"}, "plain or chunked"),
        ({"lora": {"rank": 8, "targets": "q,v"}}, {"model": "phi-3-mini"}, "one matrix, qkv_proj"),
        ({"lora": 8}, {"lora": {"rank": 8, "targets": "head"}}, "no adapter on the head"),
        ({"lora": {"rank": 8, "base": "4bit"}}, {"model": "qwen3-30b-a3b"}, "stacked experts"),
        ({"lora": {"rank": 8, "base": "8bit"}}, FSDP, "4bit or unquantised"),
        ({"master_weights": "none"}, {"precision": "fp16"}, "master_weights fp32 to train in fp16"),
        ({"offload": "activations"}, {"offload": "optimizer", "zero": 0}, "zero 2 or 3 to offload"),
        (FSDP | {"offload": "optimizer,weights"}, {"offload": "optimizer"}, "together"),
        (DEEPSPEED | {"offload": "optimizer,weights"}, {"zero": 2}, "zero 3 to offload the weights"),
        (DEEPSPEED | {"offload": "optimizer"}, {"optimizer_state": "8bit"}, "without 8bit state"),
        (DEEPSPEED, {"reduce_each_microbatch": False}, "reduce_each_microbatch on"),
        ({"recompute_layers": 16}, {"recompute_layers": 20}, "every nth layer"),
        ({"framework": "fsdp", "cp": 2}, {"model": "gemma-3-27b"}, "cp 1 for windows"),
        ({"framework": "fsdp", "cp": 2}, {"model": "qwen3-next-80b-a3b"}, "recurrent layers"),
    ],
)
def test_one_change_breaks_one_rule(legal, change, reason):
    trainer = trainer_of_framework(tuning(**legal).stack.framework)
    assert refusal(tuning(**legal), trainer) is None
    assert reason in refusal(tuning(**legal | change), trainer)


def test_qlora_on_one_gpu_starts_from_the_presets_weights(tmp_path):
    lora = {"rank": 16, "base": "4bit", "targets": "q,v"}
    flags = launched(tuning(hardware="rtx-4090", chips=1, lora=lora, optimizer_state="8bit"), tmp_path)
    assert "--model_name_or_path=meta-llama/Meta-Llama-3-8B" in flags
    wanted = {"--lora_r": "16", "--load_in_4bit": "true", "--dtype": "bfloat16", "--optim": "adamw_8bit"}
    assert {name: flags[name] for name in wanted} == wanted
    assert (flags["--lora_target_modules"], flags["q_proj"]) == ("q_proj", "v_proj")
    assert "bitsandbytes" in (tmp_path / "launch.sh").read_text()


def test_accelerate_shards_gradients_while_it_accumulates(tmp_path):
    flags = launched(job("llama-3-70b", chips=64, batch=256, framework="fsdp"), tmp_path)
    assert json.loads(flags["--accelerator_config"]) == {
        "gradient_accumulation_kwargs": {"sync_each_batch": True}
    }
    assert yaml.safe_load((tmp_path / "accelerate.yaml").read_text())["fsdp_config"][
        "fsdp_cpu_ram_efficient_loading"
    ]


def test_nothing_overrides_accelerates_fp8(tmp_path):
    flags = launched(job(precision="fp8", framework="fsdp"), tmp_path)
    config = yaml.safe_load((tmp_path / "accelerate.yaml").read_text())
    assert (config["mixed_precision"], flags["--bf16"]) == ("fp8", "false")
    assert not config["fsdp_config"]["fsdp_cpu_ram_efficient_loading"]


@pytest.mark.parametrize(("launcher", "framework"), [("accelerate", "fsdp"), ("deepspeed", "deepspeed")])
def test_a_launch_of_run_clm_reads_as_its_own_trainer(launcher, framework):
    """The first release exported these."""
    files = {
        "accelerate.yaml": "distributed_type: FSDP\nnum_processes: 8\nmixed_precision: bf16\n"
        "fsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true}",
        "ds_config.json": '{"bf16": {"enabled": true}, "zero_optimization": {"stage": 3}}',
    }
    start = {
        "accelerate": 'accelerate launch --config_file "$HERE/accelerate.yaml" "${TRAIN_SCRIPT:-run_clm.py}"',
        "deepspeed": 'torchrun --nproc_per_node 8 run_clm.py --deepspeed "$HERE/ds_config.json"',
    }
    rest = " --config_name Qwen/Qwen2.5-7B --block_size 4096 --per_device_train_batch_size 2 --bf16"
    launch = read(start[launcher] + rest + " --tokenizer_name t --train_file d.txt --do_train", files=files)
    assert (launch.job.stack.framework, launch.job.layout.zero, launch.job.workload.global_batch) == (
        framework,
        3,
        16,
    )
    assert (launch.job.recipe.master_weights, launch.unmodelled) == ("fp32", ())


def test_fsdp_on_one_chip_exports():
    lone = job("llama-3.2-1b", chips=1, seq_len=2048, framework="transformers", zero=3, sharded_by="fsdp")
    assert "distributed_type: FSDP" in export_files(lone).files["accelerate.yaml"]
