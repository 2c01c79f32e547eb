"""Files of Megatron-LM, its forks and its wrappers. The right values follow from each one's own parser."""

import json
import re

import pytest

from meshplan.errors import InputError
from meshplan.handoff.check import check_and_fix
from meshplan.handoff.launch import parse_launch
from meshplan.launch_files.config_format import Given
from meshplan.trainers.megatron import unmodelled
from meshplan.trainers.presets import with_recipe

RUN = "torchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py"
SHAPE = "--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --seq-length 4096 --micro-batch-size 1"
GPT = f"{RUN} {SHAPE} --vocab-size 32000 --bf16"
MOE = f"{GPT} --num-experts 8 --expert-model-parallel-size 8"
FULL = f"{GPT} --recompute-granularity full"
FORK = f"deepspeed --num_nodes 2 --num_gpus 8 pretrain_gpt.py {SHAPE} --vocab-size 32000 --fp16 --deepspeed"
SWIFT = "NPROC_PER_NODE=8 megatron sft --max_length 2048 --packing true"
HYBRID = f"{GPT} --disable-bias-linear --position-embedding-type none"


def launch(text, name="train.sh", files=(), **given):
    files = dict(files)
    cluster = {"hardware": "h100"} | ({"chips": given.pop("chips")} if "chips" in given else {})
    return parse_launch(
        text,
        name,
        Given(cluster=cluster, **given),
        lambda path: (path, files[path]) if path in files else None,
    )


def values(job, keys):
    def value(key):
        found = with_recipe(job)
        for part in key.split("."):
            found = getattr(found, part)
        return found

    return {key: value(key) for key in keys}


CASES = {
    "defaults": (
        MOE,
        {"recipe.dispatcher": "allgather", "recipe.expert_kernels": "looped", "recipe.loss": "plain"},
    ),
    "deepep": (
        f"{MOE} --moe-token-dispatcher-type flex --moe-enable-deepep",
        {"recipe.dispatcher": "deepep"},
    ),
    "block scales": (f"{GPT} --fp8-format e4m3 --fp8-recipe blockwise", {"workload.precision": "fp8-block"}),
    "an idle fp8 recipe": (f"{GPT} --fp8-recipe mxfp8 --fp8-param-gather", {"workload.precision": "bf16"}),
    "offload": (
        f"{GPT} --use-distributed-optimizer --optimizer-cpu-offload --use-precision-aware-optimizer",
        {"recipe.offload": ("optimizer",)},
    ),
    "no share offloaded": (
        f"{GPT} --optimizer-cpu-offload --optimizer-offload-fraction 0.0",
        {"recipe.offload": ()},
    ),
    "one group": (
        f"{FULL} --recompute-method uniform --recompute-num-layers 32",
        {"recipe.recompute_layers": 1},
    ),
    "a block in each chunk": (
        f"{FULL} --recompute-method block --recompute-num-layers 3 --pipeline-model-parallel-size 2 "
        "--num-layers-per-virtual-pipeline-stage 4 --global-batch-size 64",
        {"recipe.recompute_layers": 12, "layout.vpp": 4},
    ),
    "older graphs": (
        f"{GPT} --cuda-graph-impl local --cuda-graph-scope full_iteration",
        {"recipe.cuda_graphs": "full"},
    ),
    "some layers offloaded": (f"{GPT} --cpu-offloading-num-layers 8", {"recipe.offload_share": 0.25}),
    "dist_muon": (f"{GPT} --optimizer dist_muon", {"recipe.optimizer": "muon", "layout.zero": 1}),
    "2021": (
        f"{RUN} {SHAPE} --fp16 --merge-file m.txt --data-impl mmap --checkpoint-activations --DDP-impl local",
        {"model.vocab": 50257, "layout.recompute": "full", "stack.attention": "naive", "layout.zero": 0},
    ),
    "Pai": (
        f"{RUN} {SHAPE} --patch-tokenizer-type DeepSeekV2Tokenizer --padded-vocab-size 102400 "
        "--num-experts 64 --extra-vocab-size 2400 "
        "--moe-ffn-hidden-size 1408 --num-shared-experts 2 --moe-first-k-dense-replace 1",
        {"model.moe.shared_ffn": 2816, "model.moe.dense_layers": 1, "model.vocab": 102400},
    ),
    "EPFL": (
        f"{GPT} --num_attention_heads_kv 8 --glu_activation swiglu --no_tie_embed_logits",
        {"model.kv_heads": 8, "model.gated": True, "model.tied": False},
    ),
    "a tokenizer's vocabulary": (f"{RUN} {SHAPE} --tokenizer-type Llama2Tokenizer", {"model.vocab": 32000}),
    "a hybrid's pattern": (
        f"{HYBRID} --hybrid-override-pattern 'M-M|*-/*-' --pipeline-model-parallel-size 2",
        {
            "model.mixers": "M-MA-",
            "model.feed_forwards": "-D--D",
            "model.mtp_layers": 1,
            "model.mamba.heads": 128,
        },
    ),
    "a hybrid's shares": (  # the 8B hybrid of arXiv 2406.07887
        f"{HYBRID} --num-layers 56 --hybrid-attention-ratio 0.08 --hybrid-mlp-ratio 0.5",
        {"model.mixer_pattern": "M-M-M--M-MA-M-M-M-M--MA-M-M-M-M-MA--M-M-M-M-MA-M--M-M-M-"},
    ),
    "the fork's heads and ends": (
        f"{FORK} --num-layers 22 --num-key-value-heads 8 --zero-stage 1 --pipeline-model-parallel-size 4 "
        "--pp-partition-method 'type:transformer|embedding' --global-batch-size 64",
        {"stack.framework": "deepspeed", "model.kv_heads": 8, "layout.zero": 1, "layout.first_stage_less": 1},
    ),
    "the fork's experts": (
        f"{FORK} --num-experts 32 --moe-expert-parallel-size 16",
        {"layout.ep": 16, "model.moe.top_k": 1, "model.feed_forwards": "DE", "recipe.capacity_factor": 1.0},
    ),
    "the fork's one expert": (f"{FORK} --num-experts 1 --moe-expert-parallel-size 1", {"model.moe": None}),
    "Ulysses": (
        f"{FORK} --ds-sequence-parallel-size 4 --use-flash-attn-v2",
        {"layout.cp": 4, "recipe.cp_exchange": "all-to-all"},
    ),
    "swift's defaults": (
        f"NNODES=2 {SWIFT} --model Qwen/Qwen3-30B-A3B --tensor_model_parallel_size 2",
        {"cluster.chips": 16, "workload.precision": "bf16", "workload.global_batch": 16, "layout.zero": 1}
        | {
            "layout.etp": 1,
            "layout.recompute": "selective",
            "recipe.dispatcher": "alltoall",
            "recipe.loss": "fused",
        },
    ),
    "swift's false": (
        f"{SWIFT} --load Qwen2.5-7B-Instruct-mcore "
        "--use_distributed_optimizer False --recompute_granularity none",
        {"model.name": "qwen2.5-7b", "layout.zero": 0, "layout.recompute": "none"},
    ),
    "swift's adapters": (
        f"{SWIFT} --model Qwen/Qwen3-8B --train_type lora --lora_rank 32 --target_modules linear_qkv",
        {"recipe.lora.rank": 32, "recipe.lora.targets": ("q", "k", "v")},
    ),
}


@pytest.mark.parametrize(("text", "right"), CASES.values(), ids=CASES)
def test_a_script_means_what_its_own_parser_takes_it_to(text, right):
    assert values(launch(text).job, right) == right


def test_the_forks_configuration_decides_its_stage_and_offload():
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu"}}
    files = {"ds.json": json.dumps({"zero_optimization": zero, "train_batch_size": 64, "steps_per_print": 1})}
    read = launch(f"{FORK} --zero-stage 1 --deepspeed_config ds.json", files=files)
    right = {"layout.zero": 3, "recipe.offload": ("optimizer",), "workload.global_batch": 64}
    assert values(read.job, right) == right
    assert read.unmodelled == ()


def test_a_configuration_that_is_not_at_hand_is_reported():
    assert launch(f"{FORK} --deepspeed_config gone.json").unmodelled == ("--deepspeed_config gone.json",)


def test_swift_reads_its_yaml_with_the_environment_in_it():
    text = (
        "ENV: {NPROC_PER_NODE: 4}\nmodel: Qwen/Qwen3-8B\nmax_length: 1024\nmicro_batch_size: 2\ndataset: [a]"
    )
    job = launch("megatron sft run.yaml --global_batch_size 32", files={"run.yaml": text}).job
    assert (job.cluster.chips, job.layout.micro_batch, job.workload.global_batch) == (4, 2, 32)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GPT.replace("gpt", "bert"), "BERT"),
        (GPT.replace("gpt", "t5"), "T5"),
        (f"{GPT} --rollout-batch-size 32", "reinforcement learning"),
        (f"{GPT} --img-h 336 --decoder-seq-length 1024", "--seq-len 1024"),
        (f"{GPT} --skip-train", "only evaluates"),
        (f"{FORK} --num-experts 32 64", "differs from layer to layer"),
        (f"{SWIFT} --model someone/private", "Pass --model"),
        ("megatron rlhf --rlhf_type dpo --model Qwen/Qwen3-8B", "dpo"),
        (f"{HYBRID} --hybrid-layer-pattern MGD", "Pass --model"),
        (f"{HYBRID} --hybrid-attention-ratio 0.8 --hybrid-mlp-ratio 0.8", "from 0 to 1"),
    ],
)
def test_other_work_is_named_and_refused(text, words):
    with pytest.raises(InputError, match=words):
        launch(text)


def test_a_vision_language_script_gives_its_decoder_when_asked():
    read = launch(f"{GPT} --img-h 336 --decoder-seq-length 1024", seq_len=1024)
    assert read.job.workload.seq_len == 1024
    assert any("vision tower" in note for note in read.notes)


def test_a_conversion_after_the_training_is_not_taken_for_it():
    text = f"{GPT} --tensor-model-parallel-size 4\npython tools/hf2mcore_qwen.py {SHAPE}"
    assert launch(text).job.layout.tp == 4


@pytest.mark.parametrize(
    ("option", "kind"),
    [
        ("--no-gradient-accumulation-fusion", unmodelled.SPEED_ONLY),
        ("--moe-router-num-groups 4", unmodelled.SPEED_ONLY),
        ("--ddp-bucket-size 1000", unmodelled.SPEED_ONLY),
        ("--fine-grained-activation-offloading", unmodelled.SAVES_MEMORY),
        ("--moe-expert-capacity-factor 2", unmodelled.SAVES_MEMORY),
        ("--optimizer-offload-fraction 0.6", unmodelled.COSTS_MEMORY),
    ],
)
def test_what_is_not_priced_is_listed_with_its_direction(option, kind):
    assert launch(f"{MOE} --optimizer-cpu-offload {option} --lr 1e-4 --log-interval 1").unmodelled == (
        option,
    )
    assert kind.search(option.split()[0][2:])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (f"{SWIFT} --model Qwen/Qwen3-8B --micro_batch_size 16 --global_batch_size 128", r"--[a-z_]+"),
        (
            f"{RUN} {SHAPE} --fp16 --merge-file m.txt --data-impl mmap --global-batch-size 64",
            r"--((tensor|pipeline)-model-parallel-size|micro-batch-size|checkpoint-act.*|num-layers-per.*)",
        ),
    ],
    ids=["ms-swift", "2021"],
)
def test_advice_is_in_the_words_of_the_files_own_release(text, options):
    check, _ = check_and_fix(launch(text))
    assert check.estimate.memory.verdict == "out of memory"
    assert check.better.estimate.fits
    assert all(re.fullmatch(options, change.option) for change in check.better.changes)
