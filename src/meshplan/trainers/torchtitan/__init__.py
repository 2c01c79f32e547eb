"""torchtitan: FSDP2, DTensor and torch's pipeline schedules."""

from meshplan.trainers.base import Trainer
from meshplan.trainers.torchtitan.rules import rules

TRAINER = Trainer(
    name="torchtitan",
    framework="torchtitan",
    title="torchtitan",
    version="0.3.0",
    rules=rules,
    precisions=("bf16", "fp8", "fp32"),
    zero_stages=(2, 3),
    schedules=("1f1b", "interleaved", "zero-bubble", "zbv", "dualpipe"),
    recomputes=("none", "selective", "full"),
    hybrid_sharding=True,
    tp_overlap=True,
    stack={"compile": True},
)
