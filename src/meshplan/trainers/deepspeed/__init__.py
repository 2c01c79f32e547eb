"""DeepSpeed's ZeRO data parallelism around a Hugging Face model."""

from meshplan.trainers.base import Trainer
from meshplan.trainers.deepspeed.rules import rules

TRAINER = Trainer(
    name="deepspeed",
    framework="deepspeed",
    title="DeepSpeed",
    version="0.19.8",
    rules=rules,
    precisions=("bf16", "fp16", "fp32"),
    zero_stages=(1, 2, 3),
    schedules=("1f1b",),
    recomputes=("none", "full"),
    hybrid_sharding=False,
    tp_overlap=False,
    stack={},
    switches={
        "loss": ("chunked", "plain"),
        "fused_kernels": (True, False),
        "offload": ((), ("activations",), ("optimizer",), ("optimizer", "weights")),
    },
    never={"sharded_by": ("fsdp",)},
    exports_like="transformers",
)
