"""Megatron-LM on Megatron Core, with Transformer Engine."""

from meshplan.trainers.base import Trainer
from meshplan.trainers.megatron.rules import rules

TRAINER = Trainer(
    name="megatron",
    framework="megatron",
    title="Megatron",
    version="0.19.2",
    rules=rules,
    precisions=("bf16", "fp16", "fp8", "fp32"),
    zero_stages=(1, 3),
    schedules=("1f1b", "interleaved"),
    recomputes=("none", "selective", "full"),
    hybrid_sharding=True,
    tp_overlap=True,
    stack={},
)
