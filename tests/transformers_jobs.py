"""Seeded jobs with random recipes, for the three trainers that launch a transformers model."""

import random

from jobs import job

from meshplan.errors import InputError
from meshplan.handoff.launch import parse_launch
from meshplan.launch_files.config_format import Given
from meshplan.trainers.refusal import refusal
from meshplan.trainers.registry import EXPORT_TARGETS

TRAINERS = ("transformers", "accelerate", "deepspeed")
MODELS = (
    "llama-3.2-1b",
    "qwen2.5-7b",
    "qwen3-30b-a3b",
    "gemma-3-4b",
    "phi-3-mini",
    "gpt2",
    "deepseek-v2-lite",
)
TARGETS = ("q,v", "q,k,v", "q,k,v,o", "gate,up,down", "q,k,v,o,gate,up,down", "up,down")
# Each is stated with the chance beside it, and is otherwise the usual one.
KEYS = {
    "master_weights": (0.3, ("fp32", "none")),
    "optimizer": (0.15, ("adamw", "lion", "sgd", "adafactor", "muon")),
    "optimizer_state": (0.3, ("fp32", "bf16", "8bit")),
    "gradients": (0.15, ("fp32", "bf16")),
    "gradient_traffic": (0.15, ("fp32", "bf16")),
    "reduce_each_microbatch": (0.5, (True, False)),
    "loss": (0.7, ("plain", "chunked", "fused")),
    "loss_parallel": (0.8, (False,)),
    "fused_kernels": (0.4, (True, False)),
    "offload": (
        0.4,
        ("optimizer", "activations", "optimizer,weights", "optimizer,weights,activations", "weights"),
    ),
    "cp_exchange": (0.3, ("ring", "all-gather")),
    "expert_kernels": (0.1, ("looped", "grouped")),
    "fp8_weights": (0.05, (True,)),
    "recompute_layers": (0.15, (1, 2, 4, 6, 8, 16)),
    "compile": (0.15, (True,)),
    "attention": (0.1, ("naive",)),
    "dp_overlap": (0.1, (False,)),
    "document_len": (0.1, (16,)),
    "tp": (0.15, (2,)),
    "cp": (0.15, (2,)),
    "shard": (0.15, (1, 2)),
    "precision": (0.3, ("fp16", "fp32", "fp8")),
}


def _drawn(chance, trainer, models, chips, keys):
    stated = {key: chance.choice(values) for key, (share, values) in keys.items() if chance.random() < share}
    if chance.random() < (0.5 if trainer == "transformers" else 0.15):
        stated["lora"] = {
            "rank": chance.choice((4, 16)),
            "targets": chance.choice(TARGETS),
            "base": chance.choice(("16bit", "16bit", "4bit", "8bit", "fp32")),
            "fp32_activations": chance.random() < 0.15,
        }
    zero = chance.choice((0, 0, 1, 2, 3, 3))
    if trainer == "transformers" and zero:
        stated["sharded_by"] = chance.choice(("fsdp", "deepspeed"))
    return stated | {
        "model": chance.choice(models),
        "chips": chance.choice(chips),
        "framework": EXPORT_TARGETS[trainer].framework,
        "zero": zero,
        "sp": False,
        "micro_batch": chance.choice((1, 2)),
        "recompute": "full" if "recompute_layers" in stated else chance.choice(("none", "full")),
    }


def legal_jobs(trainer, count, seed, *, models=MODELS, chips=(1, 4, 16), keys=KEYS, seq_len=2048, batch=64):
    chance, found = random.Random(f"{trainer} {seed}"), []
    while len(found) < count:
        try:
            drawn = job(seq_len=seq_len, batch=batch, **_drawn(chance, trainer, models, chips, keys))
        except InputError:
            continue
        found += [drawn] * (refusal(drawn, trainer) is None)
    return found


def read(text, name="launch.sh", files=(), hardware="h100", chips=None, **given):
    def open_file(path):
        base = path.rpartition("/")[2]
        return (base, files[base]) if base in files else None

    cluster = ({"hardware": hardware} if hardware else {}) | ({"chips": chips} if chips else {})
    return parse_launch(text, name, Given(cluster=cluster, **given), open_file)
