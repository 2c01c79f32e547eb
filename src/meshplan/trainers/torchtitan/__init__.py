"""torchtitan: FSDP2, DTensor and torch's pipeline schedules."""

from meshplan.trainers.base import Trainer
from meshplan.trainers.torchtitan.rules import rules

TRAINER = Trainer(
    name="torchtitan",
    framework="torchtitan",
    title="torchtitan",
    version="0.3.0",
    rules=rules,
    precisions=("bf16", "fp8", "mxfp8", "nvfp4", "fp32"),
    zero_stages=(2, 3),
    schedules=("1f1b", "interleaved", "zero-bubble", "zbv", "dualpipe"),
    recomputes=("none", "selective", "full"),
    hybrid_sharding=True,
    tp_overlap=True,
    stack={"compile": True},
    switches={
        "loss": ("chunked", "fused"),
        "dispatcher": ("alltoall", "hybridep", "deepep"),
        "cuda_graphs": ("full", "none"),
        "offload": ((), ("optimizer", "weights")),
        "recompute_layers": (0.25, 0.5, 0.75),
    },
    never={"sharded_by": ("deepspeed",)},
)
