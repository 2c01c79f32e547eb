"""Accelerate's FSDP2 around a Hugging Face model."""

from meshplan.trainers.accelerate.rules import rules
from meshplan.trainers.base import Trainer

TRAINER = Trainer(
    name="accelerate",
    framework="fsdp",
    title="Accelerate",
    version="1.16.0",
    rules=rules,
    precisions=("bf16", "fp16", "fp8", "fp32"),
    zero_stages=(2, 3),
    schedules=("1f1b",),
    recomputes=("none", "full"),
    hybrid_sharding=True,
    tp_overlap=False,
    stack={},
    switches={
        "reduce_each_microbatch": (True, False),
        "loss": ("chunked", "plain"),
        "loss_parallel": (False,),
        "fused_kernels": (True, False),
        "offload": ((), ("activations",), ("optimizer", "weights")),
    },
    never={"sharded_by": ("deepspeed",)},
    exports_like="transformers",
)
