"""Axolotl, LLaMA-Factory, torchtune and ms-swift. The right values are from those projects' source."""

import json
import random
from pathlib import Path

import pytest
import yaml
from launch_samples import checked, grade, samples_in

from meshplan.catalog.models import model_named
from meshplan.errors import InputError
from meshplan.handoff.edit import edited_launches
from meshplan.handoff.launch import parse_launch, read_launch
from meshplan.handoff.meaning import differences
from meshplan.launch_files.config_format import Given
from meshplan.spec.change import changed
from meshplan.trainers.presets import with_recipe

EXAMPLE = Path(__file__).parents[2] / "examples" / "axolotl-qwen3-8b-qlora.yml"
ALL = ["q", "k", "v", "o", "gate", "up", "down"]
LIGER = "axolotl.integrations.liger.LigerPlugin"
CUT = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
SWIFT = "NPROC_PER_NODE=4 swift sft --model Qwen/Qwen3-8B --dataset alpaca --max_length 4096"
BUILDERS = "torchtune.models"


def axolotl(**keys):
    return {"base_model": "Qwen/Qwen3-8B", "datasets": [{"path": "alpaca"}]} | keys


def factory(**keys):
    return {"model_name_or_path": "Qwen/Qwen3-8B", "stage": "sft", "template": "qwen3", "bf16": True} | keys


def factory_v1(**keys):
    return {"model": "Qwen/Qwen3-8B", "template": "qwen3", "train_dataset": "data.yaml"} | keys


def tune(builder="llama3_1.llama3_1_8b", model=(), **keys):
    return {
        "model": {"_component_": f"{BUILDERS}.{builder}", **dict(model)},
        "tokenizer": {"max_seq_len": 2048},
        "optimizer": {"_component_": "torch.optim.AdamW", "lr": 1e-5},
        "loss": {"_component_": "torchtune.modules.loss.CEWithChunkedOutputLoss"},
        **{"batch_size": 2, "gradient_accumulation_steps": 4, "dtype": "bf16"},
    } | keys


def launch(source, files=(), chips=8, hardware="h100", **given):
    """`source` is a script, which says how many chips it takes, or a configuration."""
    is_script = isinstance(source, str)
    texts = {
        name: json.dumps(each) if name.endswith(".json") else yaml.dump(each)
        for name, each in dict(files).items()
    }
    return parse_launch(
        source if is_script else yaml.dump(source),
        "train.sh" if is_script else "train.yaml",
        Given(cluster={"hardware": hardware} | ({} if is_script else {"chips": chips}), **given),
        lambda path: (path, texts[path]) if path in texts else None,
    )


def values_of(job, names):
    """By the last key of a job, or `lora_KEY`."""
    job = with_recipe(job)
    found = {"model": job.model.name, "compile": job.stack.compile, "attention": job.stack.attention}
    for part in (job.cluster, job.workload, job.layout, job.recipe):
        found |= dict(part)
    found |= {f"lora_{key}": value for key, value in job.recipe.lora or ()}
    return {name: list(found[name]) if isinstance(found[name], tuple) else found[name] for name in names}


PURE_BF16 = {"precision": "bf16", "master_weights": "none", "optimizer_state": "bf16"}
MIXED = {"master_weights": "fp32", "optimizer_state": "fp32"}
FILES = [
    (axolotl(), {"seq_len": 512, "micro_batch": 1, "global_batch": 8, "recompute": "none", **PURE_BF16}),
    (axolotl(lora_r=16), {"lora": None, "zero": 0, "loss": "plain", "fused_kernels": False}),
    (axolotl(bf16=False), {"precision": "fp32"}),
    (axolotl(bf16="auto", fp16=True), {"precision": "fp16", **MIXED}),
    (axolotl(fp8=True, fsdp_config={"fsdp_version": 2}), {"precision": "fp8", "fp8_weights": False}),
    (axolotl(adapter="lora", lora_r=16), {"lora_targets": ["q", "v"], "lora_base": "16bit", **MIXED}),
    (
        axolotl(adapter="qlora", lora_r=64, load_in_4bit=True, lora_target_linear=True),
        {"lora_rank": 64, "lora_targets": ALL, "lora_base": "4bit"},
    ),
    (
        axolotl(
            adapter="lora", lora_r=8, lora_target_modules=r"model.layers.[\d]+.(mlp|self_attn).(up|q)_proj"
        ),
        {"lora_targets": ["q", "up"]},
    ),
    (axolotl(adapter="lora", lora_r=8, base_model="unsloth/Qwen3-8B-bnb-4bit"), {"lora_base": "4bit"}),
    (axolotl(gradient_checkpointing="offload"), {"recompute": "full", "offload": ["activations"]}),
    (axolotl(plugins=[CUT]), {"loss": "chunked", "fused_kernels": False}),
    (axolotl(plugins=[CUT], cut_cross_entropy=False), {"loss": "plain"}),
    (axolotl(plugins=[LIGER], liger_rms_norm=True), {"loss": "plain", "fused_kernels": True}),
    (axolotl(liger_fused_linear_cross_entropy=True), {"loss": "plain"}),  # without its plugin
    (axolotl(torch_compile="auto", eager_attention=True), {"compile": True, "attention": "naive"}),
    (axolotl(fsdp=["shard_grad_op", "auto_wrap"]), {"zero": 2, "sharded_by": "fsdp", **MIXED}),
    (
        axolotl(fsdp_version=2, fsdp_config={"offload_params": True, "activation_checkpointing": True}),
        {"zero": 3, "offload": ["optimizer", "weights"], "recompute": "full", **PURE_BF16},
    ),
    (
        axolotl(
            fsdp_config={"fsdp_version": 2}, dp_shard_size=2, dp_replicate_size=2, tensor_parallel_size=2
        ),
        {"tp": 2, "dp": 4, "shard": 2, "global_batch": 4},
    ),
    (axolotl(sequence_parallel_degree=4), {"cp": 4, "zero": 0, "global_batch": 2, "cp_exchange": "ring"}),
    (
        axolotl(deepspeed="deepspeed_configs/zero3_bf16.json", context_parallel_size=8),
        {"zero": 3, "cp": 8, "cp_exchange": "all-to-all", "global_batch": 1},
    ),
    (axolotl(deepspeed={"zero_optimization": {"stage": 1}}), {"zero": 1, "sharded_by": "deepspeed"}),
    (
        factory(),
        {
            "seq_len": 2048,
            "micro_batch": 8,
            "recompute": "full",
            "lora_rank": 8,
            "lora_targets": ALL,
            **MIXED,
        },
    ),
    (factory(max_length=99, lora_target="q_proj,v_proj"), {"seq_len": 2048, "lora_targets": ["q", "v"]}),
    (factory(finetuning_type="full"), {"lora": None, "precision": "bf16", **MIXED}),
    (factory(finetuning_type="full", bf16=False), {"precision": "fp32"}),
    (factory(finetuning_type="full", bf16=False, pure_bf16=True), PURE_BF16),
    (factory(disable_gradient_checkpointing=True), {"recompute": "none"}),
    (factory(use_unsloth_gc=True, enable_liger_kernel=True), {"offload": ["activations"], "loss": "chunked"}),
    (factory(model_name_or_path="Qwen/Qwen3-8B-AWQ"), {"model": "qwen3-8b", "lora_base": "4bit"}),
    (factory(deepspeed="ds_z2_offload_config.json"), {"zero": 2, "offload": ["optimizer"]}),
    (
        factory_v1(dist_config={"name": "fsdp2", "cp_size": 2}, global_batch_size=32),
        {"zero": 3, "cp": 2, "micro_batch": 1, "global_batch": 32, "recompute": "full", "lora": None},
    ),
    (factory_v1(peft_config={"name": "lora", "r": 16}), {"lora_rank": 16, "zero": 0, "global_batch": 8}),
    (
        tune(),
        {"model": "llama-3.1-8b", "zero": 3, "global_batch": 64, "recompute": "none", "loss": "chunked"}
        | {"reduce_each_microbatch": True, **PURE_BF16},
    ),
    (tune(fsdp_reshard_after_forward=False, batch_size="${epochs}", epochs=3), {"zero": 2, "micro_batch": 3}),
    (tune(tensor_parallel_dim=2, data_parallel_replicate_dim=2), {"tp": 2, "shard": 2, "global_batch": 32}),
    (tune(ac_mode="selective", ac_option=2), {"recompute": "full", "recompute_layers": 16}),
    (tune(compile={"model": True, "loss": True}), {"compile": True}),
    (tune(optimizer={"_component_": "bitsandbytes.optim.PagedAdamW8bit"}), {"optimizer_state": "8bit"}),
    (tune(optimizer={"_component_": "bitsandbytes.optim.PagedAdamW"}), {"optimizer_state": "fp32"}),
    (
        tune("qwen2_5.qlora_qwen2_5_1_5b_instruct", {"lora_attn_modules": ["q_proj", "output_proj"]}),
        {
            "model": "qwen2.5-1.5b",
            "lora_rank": 8,
            "lora_targets": ["q", "o"],
            "lora_base": "4bit",
            **PURE_BF16,
        },
    ),
]
CONFIGS = {"axolotl.yml": axolotl(), "factory.yaml": factory(), "tune.yaml": tune()}
COMMANDS = [
    ("CUDA_VISIBLE_DEVICES=0,1 axolotl train axolotl.yml --micro-batch-size 3", {"global_batch": 6}),
    ("axolotl train axolotl.yml --launcher torchrun -- --nnodes=2 --nproc_per_node=8", {"chips": 16}),
    (
        "accelerate launch --num_processes 4 -m axolotl.cli.train axolotl.yml --deepspeed zero1.json",
        {"chips": 4, "zero": 1},
    ),
    (
        "NNODES=2 NPROC_PER_NODE=4 llamafactory-cli train factory.yaml lora_rank=64 bf16=null fp16=true",
        {"chips": 8, "chips_per_node": 4, "lora_rank": 64, "precision": "fp16"},
    ),
    (
        "export CUDA_VISIBLE_DEVICES=0,1,2\nlmf train --stage sft --model_name_or_path Qwen/Qwen3-8B --bf16 "
        "--quantization_bit 4 --per_device_train_batch_size 2",
        {"global_batch": 6, "lora_base": "4bit", "seq_len": 2048},
    ),
    ("torchrun --nproc_per_node 2 src/train.py factory.yaml", {"chips": 2, "lora_rank": 8}),
    ("tune run full_finetune_single_device --config tune.yaml batch_size=1", {"chips": 1, "global_batch": 4}),
    (
        "tune run --nnodes 2 --nproc_per_node 8 full_finetune_distributed --config tune.yaml "
        "optimizer=torchao.optim.AdamW8bit ~optimizer.lr enable_activation_checkpointing=True",
        {"chips": 16, "optimizer_state": "8bit", "recompute": "full"},
    ),
    (SWIFT, {"chips": 4, "global_batch": 16, "lora_rank": 8, "lora_targets": ALL, "recompute": "full"}),
    (f"{SWIFT} --per_device_train_batch_size 3", {"global_batch": 24}),  # 16 sequences, rounded up
    (f"{SWIFT} --model_name robot --train_type full", {"model": "qwen3-8b", "lora": None, **PURE_BF16}),
    (f"{SWIFT} --tuner_type full --torch_dtype float32", {"precision": "fp16", **MIXED}),
    (f"{SWIFT} --deepspeed zero3_offload", {"zero": 3, "offload": ["optimizer", "weights"]}),
    (f"{SWIFT} --deepspeed zero2 --deepspeed_autotp_size 2", {"zero": 2, "tp": 2}),
    (f"{SWIFT} --sequence_parallel_size 4", {"cp": 4, "cp_exchange": "all-to-all", "global_batch": 4}),
    (f"{SWIFT} --fsdp fsdp2 --gradient_checkpointing false", {"zero": 3, "recompute": "full"}),
    (f"{SWIFT} --quant_method bnb --quant_bits 4 --target_modules q_proj", {"lora_base": "4bit"}),
    (f"{SWIFT} --quant_bits 4", {"lora_base": "16bit"}),
    (
        f"{SWIFT} --packing true --packing_length 8192 --use_liger_kernel true",
        {"seq_len": 8192, "loss": "chunked"},
    ),
    (f"{SWIFT} --packing_length 8192", {"seq_len": 4096}),
    ("swift pt --model Qwen/Qwen3-8B --max_length 1024", {"chips": 1, "global_batch": 16}),
]


@pytest.mark.parametrize(("source", "right"), FILES + COMMANDS)
def test_a_launch_is_read_with_its_own_defaults(source, right):
    read = launch(source, CONFIGS)
    assert values_of(read.job, right) == right
    assert read.job.stack.framework == "transformers"


def test_swift_takes_its_environment_from_its_file():
    config = {"ENV": {"NPROC_PER_NODE": 2}, "model": "Qwen/Qwen3-8B", "max_length": 512, "deepspeed": "zero1"}
    job = launch("swift sft run.yaml --lora_rank 4", {"run.yaml": config}).job
    assert (job.cluster.chips, job.layout.zero, job.recipe.lora.rank) == (2, 1, 4)


def test_a_deepspeed_file_at_the_repository_root_wins_over_its_name(tmp_path):
    (tmp_path / "examples/full").mkdir(parents=True)
    (tmp_path / "examples/ds_z3_config.json").write_text('{"zero_optimization": {"stage": 1}}')
    (path := tmp_path / "examples/full/run.yaml").write_text(
        yaml.dump(factory(deepspeed="examples/ds_z3_config.json"))
    )
    assert read_launch(path, Given(cluster={"hardware": "h100", "chips": 8})).job.layout.zero == 1
    assert "was not found" in " ".join(launch(factory(deepspeed="examples/ds_z3_config.json")).notes)


def test_automatic_precision_follows_the_chip_and_a_flag_that_repeats_it_changes_nothing():
    assert launch(axolotl(), hardware="v100").job.workload.precision == "fp16"
    for config in (tune(), axolotl(fsdp_config={"fsdp_version": 2}), factory(finetuning_type="full")):
        assert launch(config, precision="bf16").job == launch(config).job


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (axolotl(rl="dpo"), "DPO"),
        (axolotl(rl="ebft"), "reinforcement"),
        (axolotl(reward_model=True, num_labels=1), "reward"),
        (axolotl(kd_trainer=True), "distillation"),
        (axolotl(processor_type="AutoProcessor"), "vision tower"),
        (axolotl(deepspeed="mine.json"), "mine.json"),
        (factory(stage="kto"), "KTO"),
        (factory(image_max_pixels=4096), "vision tower"),
        (factory(tensor_model_parallel_size=2), "Megatron adapter"),
        ({"model_name_or_path": "Qwen/Qwen3-8B", "template": "qwen3", "export_dir": "out"}, "export"),
        (tune(loss={"_component_": "torchtune.rlhf.loss.DPOLoss"}), "DPO"),
        (tune(teacher_model={"_component_": "llama"}), "distillation"),
        (tune("llama3_2_vision.llama3_2_vision_11b"), "vision tower"),
        (tune("mine.my_model"), "Pass --model"),
        (tune(tokenizer={"max_seq_len": None}), "Pass --seq-len"),
        (
            "tune run lora_finetune_single_device --config llama3/8B_lora",
            "tune cp llama3/8B_lora 8B_lora.yaml",
        ),
        (SWIFT.replace("sft", "rlhf"), "DPO"),
        (f"{SWIFT.replace('sft', 'rlhf')} --rlhf_type grpo", "GRPO"),
        (f"{SWIFT} --task_type embedding", "embedder"),
        (f"{SWIFT} --tuner_type vera", "vera"),
        (SWIFT.replace("=4", "=$GPUS"), "--set GPUS"),
        (SWIFT.removesuffix(" --max_length 4096"), "Pass --seq-len"),
    ],
)
def test_what_is_not_priced_is_named(source, words):
    with pytest.raises(InputError, match=words):
        launch(source)


@pytest.mark.parametrize(
    ("source", "listed", "effect"),
    [
        (
            axolotl(adapter="lora", lora_r=8, lora_mlp_kernel=True, lora_o_kernel=False),
            "lora_mlp_kernel",
            "saves",
        ),
        (axolotl(adapter="lora", lora_r=8, peft_use_dora=True, use_pose=False), "peft_use_dora", "costs"),
        (axolotl(optimizer="adamw_torch_4bit"), "adamw_torch_4bit", "saves"),
        (axolotl(plugins=["mine.Plugin", LIGER]), "Plugin", None),
        (axolotl(brand_new=False), "brand_new", None),
        (factory(finetuning_type="freeze", deepspeed="ds_z3_config.json"), "freeze", "saves"),
        (factory(finetuning_type="full"), "the launcher's sharding", "saves"),
        (tune(optimizer_in_bwd=True), "optimizer_in_bwd", "saves"),
        (tune(tokenizer={"max_seq_len": 32768}), "without compile", "costs"),
        (f"CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 {SWIFT}", "device_map", "saves"),
    ],
)
def test_only_what_matters_is_listed_with_its_direction(source, listed, effect):
    read = launch(source)
    ((key, text),) = read.unread.items()
    patterns = {"saves": read.config_format.saves_memory, "costs": read.config_format.costs_memory}
    assert listed in text
    assert [name for name, pattern in patterns.items() if pattern.search(key)] == [effect] * bool(effect)


@pytest.mark.parametrize(
    ("source", "recipe"),
    [
        (axolotl(gradient_accumulation_steps=8), {"loss": "chunked", "fused_kernels": True}),
        (
            axolotl(gradient_accumulation_steps=8, fsdp_config={"fsdp_version": 2}),
            {"offload": ["optimizer", "weights"]},
        ),
        (factory(disable_gradient_checkpointing=True), {"loss": "chunked", "fused_kernels": True}),
        (factory(), {"offload": ["activations"]}),
        (
            factory_v1(global_batch_size=64, dist_config={"name": "fsdp2"}),
            {"offload": ["optimizer", "weights"]},
        ),
        (tune(), {"offload": ["optimizer", "weights", "activations"]}),
        (f"{SWIFT} --gradient_accumulation_steps 8", {"loss": "chunked", "fused_kernels": True}),
        (f"{SWIFT} --deepspeed zero2", {"offload": ["optimizer"]}),
        ("tune run --nproc_per_node 2 full_finetune_distributed --config tune.yaml batch_size=2", {}),
        ("CUDA_VISIBLE_DEVICES=0 llamafactory-cli train factory.yaml per_device_train_batch_size=8", {}),
    ],
)
def test_advice_in_its_own_keys_gives_the_promised_job(source, recipe):
    read = launch(source, CONFIGS)
    wanted = with_recipe(changed(read.job, layout={"micro_batch": 4, "recompute": "full"}, recipe=recipe))
    edits = list(edited_launches(read, read.config_format.settings_for(wanted, read.options)))
    assert [] in [differences(wanted, each.launch.job) for each in edits]
    assert all(each.launch.unread == read.unread for each in edits)


def test_any_value_is_read_or_refused_in_words():
    rng, outcomes = random.Random(0), set()
    odd = [None, True, False, 0, -1, 3, 1.5, "", "auto", "x" * 300, [], ["a", 1], {"a": 1}, "${batch_size}"]
    configs = [config for config, _ in FILES]
    for _ in range(300):
        config = rng.choice(configs)
        keys = rng.sample(sorted(config), 1) + rng.sample(sorted(rng.choice(configs)), 1)
        try:
            outcomes.add(launch(config | {key: rng.choice(odd) for key in keys}).config_format.title)
        except InputError:
            outcomes.add("refused")
    assert outcomes >= {"refused", "Axolotl", "LLaMA-Factory", "torchtune"}


def test_the_example_has_nothing_unmodelled():
    read = read_launch(EXAMPLE, Given(cluster={"hardware": "h100", "chips": 2}))
    assert (read.job.model, read.job.workload.global_batch, read.unmodelled) == (
        model_named("qwen3-8b"),
        16,
        (),
    )


def test_real_files_are_read_rightly(shared):
    folder, ours = shared / "launch-files", ("axolotl/", "torchtune/", "LLaMA-Factory/examples/train")
    samples = [each for each in samples_in(folder) if each["file"].startswith(ours)]
    assert len(samples) == 17
    assert {each["file"]: grade(each, *checked(folder, each))[0] for each in samples} == {
        each["file"]: "right" for each in samples
    }
