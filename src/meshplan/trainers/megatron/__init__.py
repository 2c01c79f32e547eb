"""Megatron-LM on Megatron Core, with Transformer Engine."""

from meshplan.trainers.base import Trainer
from meshplan.trainers.megatron.rules import rules

TRAINER = Trainer(
    name="megatron",
    framework="megatron",
    title="Megatron",
    version="0.19.2",
    rules=rules,
    precisions=("bf16", "fp16", "fp8", "fp8-block", "mxfp8", "nvfp4", "fp32"),
    zero_stages=(1, 3),
    schedules=("1f1b", "interleaved"),
    recomputes=("none", "selective", "full"),
    hybrid_sharding=True,
    tp_overlap=True,
    stack={},
    switches={
        "gradients": ("fp32",),
        "fp8_weights": (True, False),
        "dispatcher": ("deepep", "hybridep", "alltoall"),
        "expert_kernels": ("grouped", "looped"),
        "ep_overlap": (False, True),
        "cuda_graphs": ("none", "partial", "full"),
        "cp_exchange": ("ring", "all-to-all", "all-gather"),
        "offload": ((), ("optimizer",)),
        "recompute_layers": (0.25, 0.5),
        "recompute_modules": (("norms", "activation", "mla_up"), ("mla_up", "mlp", "moe"), ("attention",)),
    },
    never={"optimizer": ("adafactor",), "sharded_by": ("fsdp", "deepspeed")},
)
