"""Launches are read with the defaults of transformers, TRL, Accelerate and DeepSpeed."""

import json
from pathlib import Path

import pytest
from transformers_jobs import read

from meshplan.catalog.models import model_named
from meshplan.errors import InputError
from meshplan.handoff.launch import read_launch
from meshplan.launch_files.config_format import Given
from meshplan.trainers.presets import recipe_of

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = "--model_name_or_path meta-llama/Llama-3.1-8B"
TRL = f"trl sft --num_processes 4 {MODEL}"
SIZES = "--model_max_length 512 --per_device_train_batch_size 2"
OWN = f"torchrun --nproc_per_node 8 train.py {MODEL} --bf16 {SIZES}"
ALONE = {"chips": 8, "model": model_named("llama-3-8b"), "seq_len": 4096, "micro_batch": 1, "batch": 64}
EVERY = ("q", "k", "v", "o", "gate", "up", "down")


def values_of(job):
    recipe = recipe_of(job)
    lora = {f"lora.{key}": value for key, value in recipe.lora or ()}
    return {
        **dict(job.cluster),
        **dict(job.workload),
        **dict(job.layout),
        **dict(job.stack),
        **dict(recipe),
        **lora,
    }


def assert_has(job, wanted):
    found = values_of(job)
    assert {key: found.get(key) for key in wanted} == wanted


@pytest.mark.parametrize(
    ("command", "wanted"),
    [
        # SFTConfig and ModelConfig as they come
        (
            TRL,
            {"seq_len": 1024, "micro_batch": 8, "global_batch": 32, "precision": "bf16", "recompute": "full"},
        ),
        (TRL, {"master_weights": "fp32", "loss": "chunked", "zero": 0, "lora": None}),
        (
            f"{TRL} --dtype bfloat16",
            {"master_weights": "none", "optimizer_state": "bf16", "gradients": "bf16"},
        ),
        (f"{TRL} --no_gradient_checkpointing --fp16", {"recompute": "none", "precision": "fp16"}),
        (f"{TRL} --activation_checkpointing false", {"recompute": "none"}),
        (f"{TRL} --lora_r 64", {"lora": None}),
        (f"{TRL} --use_peft", {"lora.rank": 16, "lora.targets": ("q", "v"), "lora.base": "fp32"}),
        (f"{TRL} --use_peft --lora_target_modules all-linear --dtype bfloat16", {"lora.targets": EVERY}),
        (f"{TRL} --use_peft --lora_target_modules o_proj up_proj", {"lora.targets": ("o", "up")}),
        (
            f"{TRL} --use_peft --load_in_4bit",
            {"lora.base": "4bit", "lora.fp32_activations": True, "master_weights": "none"},
        ),
        (
            f"{TRL} --optim paged_adamw_8bit --activation_offloading",
            {"optimizer_state": "8bit", "offload": ("activations",)},
        ),
        (f"{TRL} --accelerate_config zero2", {"chips": 4, "zero": 2, "sharded_by": "deepspeed"}),
        (f"{TRL} --max_seq_length 512", {"loss": "plain", "recompute": "none", "seq_len": 512}),
        # A script of one's own, on the Trainer
        (
            OWN,
            {
                "framework": "transformers",
                "zero": 0,
                "loss": "plain",
                "recompute": "none",
                "global_batch": 16,
            },
        ),
        (f"{OWN} --use_liger_kernel True", {"loss": "chunked", "fused_kernels": True}),
        (
            f"""{OWN} --use_liger_kernel --liger_kernel_config '{{"fused_linear_cross_entropy": false}}'""",
            {"loss": "plain", "fused_kernels": True},
        ),
        (f"{OWN} --lora_r 8 --bits 8", {"lora.rank": 8, "lora.base": "8bit", "master_weights": "fp32"}),
        (f"{OWN} --lora_r 8 --use_lora False", {"lora": None}),
        (f"{OWN} --use_lora --use_qlora --lora_rank 32", {"lora.rank": 32, "lora.base": "4bit"}),
        (f"{OWN} --peft_method lora --lora_rank 16", {"lora.rank": 16, "lora.targets": EVERY}),
        (
            f"{OWN} --fsdp 'full_shard auto_wrap offload'",
            {
                "zero": 3,
                "master_weights": "fp32",
                "gradient_traffic": "bf16",
                "offload": ("optimizer", "weights"),
            },
        ),
        (
            f"""{OWN} --fsdp shard_grad_op --fsdp_config '{{"activation_checkpointing": true}}'""",
            {"zero": 2, "recompute": "full", "reduce_each_microbatch": False},
        ),
        (
            f"""{OWN} --gradient_checkpointing --gradient_checkpointing_kwargs '{{"every_n_layers": 3}}'""",
            {"recompute": "full", "recompute_layers": 11},
        ),
        (f"{OWN} --attn_implementation eager --torch_compile", {"attention": "naive", "compile": True}),
        (OWN.replace("torchrun --nproc_per_node 8", "python"), {"chips": 1}),
    ],
)
def test_flags_are_read_with_their_scripts_defaults(command, wanted):
    launch = read(command)
    assert_has(launch.job, wanted)
    assert launch.unmodelled == ()


def test_a_scripts_yaml_is_read_under_its_flags_and_beside_its_launchers():
    files = {
        "zero3.yaml": "distributed_type: DEEPSPEED\nnum_processes: 8\ndeepspeed_config: {zero_stage: 3}",
        "args.yaml": "model_name_or_path: Qwen/Qwen2.5-7B\nmax_length: 32768\n"
        "per_device_train_batch_size: 2\n"
        "gradient_accumulation_steps: 8\nuse_peft: true\nlora_target_modules: [q_proj, k_proj]",
    }
    job = read(
        "accelerate launch --config_file zero3.yaml sft.py --config args.yaml --max_length 4096", files=files
    ).job
    assert job.model.name == "qwen2.5-7b"
    assert_has(job, {"zero": 3, "seq_len": 4096, "global_batch": 128, "lora.targets": ("q", "k")})


@pytest.mark.parametrize(
    ("zero", "more", "wanted"),
    [
        ({"stage": 3, "offload_param": {"device": "nvme"}}, {}, {"offload": ("weights",)}),
        ({"stage": 2, "offload_param": {"device": "cpu"}}, {}, {"offload": ()}),
        ({"stage": 2, "cpu_offload": True}, {}, {"offload": ("optimizer",)}),
        ({"stage": 2}, {"tensor_parallel": {"autotp_size": 2}}, {"tp": 2, "dp": 4}),
        ({"stage": 3, "mics_shard_size": 4}, {}, {"shard": 4}),
        (
            {"stage": 3},
            {"bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}},
            {"master_weights": "none", "optimizer_state": "bf16"},
        ),
        (
            {"stage": 1},
            {"data_types": {"grad_accum_dtype": "fp32"}},
            {"gradients": "fp32", "gradient_traffic": "bf16"},
        ),
        ({"stage": 1}, {"optimizer": {"type": "Lion"}}, {"optimizer": "lion"}),
    ],
)
def test_deepspeeds_keys_become_the_recipe(zero, more, wanted):
    launch = read(json.dumps({"zero_optimization": zero, **more}), "ds.json", **ALONE)
    assert_has(launch.job, wanted | {"framework": "deepspeed"})
    assert launch.unmodelled == ()


def test_accelerates_fsdp_keeps_whole_gradients_unless_the_trainer_is_told():
    files = {"a.yaml": "distributed_type: FSDP\nnum_processes: 8\nmixed_precision: bf16"}
    command = OWN.replace("torchrun --nproc_per_node 8", "accelerate launch --config_file a.yaml")
    told = """ --accelerator_config '{"gradient_accumulation_kwargs": {"sync_each_batch": true}}'"""
    assert [
        read(text, files=files).job.recipe.reduce_each_microbatch for text in (command, command + told)
    ] == [False, True]


@pytest.mark.parametrize(
    ("more", "listed", "kind"),
    [
        ("--use_peft --use_dora", "--use_dora", "costs_memory"),
        ("--use_peft --lora_target_modules q_proj in_proj", "in_proj", "costs_memory"),
        ("--use_peft --lora_dropout 0.1 --no_gradient_checkpointing", "--lora_dropout 0.1", "costs_memory"),
        ("--use_peft --lora_dropout 0.1", "--lora_dropout 0.1", "speed_only"),
        ("--optim galore_adamw", "--optim galore_adamw", "saves_memory"),
        ("--my_own_trick 3", "--my_own_trick 3", None),
    ],
)
def test_what_is_not_modelled_is_listed_with_its_direction(more, listed, kind):
    launch = read(f"{TRL} --learning_rate 1e-4 --dataset_name mine {more}")
    assert [listed in each for each in launch.unmodelled] == [True]
    kinds = ("speed_only", "saves_memory", "costs_memory")
    assert [
        each
        for each in kinds
        if not launch.options.unread(launch.config_format.harmless, getattr(launch.config_format, each))
    ] == [kind] * bool(kind)


@pytest.mark.parametrize(
    ("text", "name", "words"),
    [
        (TRL.replace("sft", "dpo"), "a.sh", "DPO training"),
        (TRL.replace("sft", "reward"), "a.sh", "reward training"),
        (OWN.replace("train.py", "run_kto.py"), "a.sh", "KTO training"),
        (f"{OWN} --stage ppo", "a.sh", "PPO training"),
        ("model_name_or_path: x\nnum_generations: 8", "a.yaml", "GRPO training"),
        ("python src/grpo.py --config gone.yaml", "a.sh", "GRPO training"),
        (f"{OWN} --vision_tower openai/clip", "a.sh", "vision tower"),
        ("model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct", "a.yaml", "vision tower"),
        (f"{OWN} --load_in_4bit", "a.sh", "without adapters"),
        (f"{OWN} --peft_method pt", "a.sh", "does not price"),
        ("model_name_or_path: gpt2\nuse_peft: true\nmax_length: null", "a.yaml", "Pass --seq-len"),
    ],
)
def test_what_a_job_cannot_say_is_named_and_refused(text, name, words):
    with pytest.raises(InputError, match=words):
        read(text, name, chips=8)


def test_a_mirror_in_four_bits_is_a_quantised_base():
    command = "python sft.py --model_name_or_path unsloth/Meta-Llama-3.1-8B-bnb-4bit --use_peft --do_train"
    assert read(command).job.recipe.lora.base == "4bit"


def test_the_example_is_qlora_on_one_gpu():
    job = read_launch(EXAMPLES / "trl-qlora.sh", Given(cluster={"hardware": "rtx-4090"})).job
    assert_has(
        job, {"chips": 1, "lora.base": "4bit", "lora.fp32_activations": False, "optimizer_state": "8bit"}
    )


def test_real_files_are_read_as_their_index_says(shared):
    folder, checked = shared / "launch-files", 0
    for row in map(json.loads, (folder / "index.jsonl").read_text().splitlines()):
        if row["file"].startswith(("open-r1", "LLaMA-Factory/examples/deepspeed")):
            flags = dict(zip(row["flags"][::2], row["flags"][1::2], strict=True))
            numbers = {
                key: int(flags[flag])
                for key in ("seq_len", "micro_batch", "batch")
                if (flag := f"--{key}".replace("_", "-")) in flags
            }
            cluster = {"hardware": flags["--hardware"]} | (
                {"chips": int(flags["--chips"])} if "--chips" in flags else {}
            )
            job = read_launch(
                folder / row["file"], Given(model_named(flags["--model"]), cluster=cluster, **numbers)
            ).job
            for key, value in row["right"].items():
                section, name = key.split(".")
                assert job.to_dict()[section][name] == value, (row["file"], key)
            checked += 1
    assert checked == 6
