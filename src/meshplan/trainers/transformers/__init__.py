"""Hugging Face model code, as under Trainer, TRL, Axolotl, LLaMA-Factory and ms-swift."""

from meshplan.trainers.base import Trainer
from meshplan.trainers.transformers.rules import rules

TRAINER = Trainer(
    name="transformers",
    framework="transformers",
    title="Transformers",
    version="5.27.1",
    rules=rules,
    precisions=("bf16", "fp16", "fp32"),
    zero_stages=(0, 2, 3),
    schedules=("1f1b",),
    recomputes=("none", "full"),
    hybrid_sharding=True,
    tp_overlap=False,
    stack={},
    switches={
        "sharded_by": ("fsdp", "deepspeed"),
        "reduce_each_microbatch": (True, False),
        "loss": ("chunked", "plain"),
        "loss_parallel": (False,),
        "fused_kernels": (True, False),
        "offload": (
            (),
            ("activations",),
            ("optimizer",),
            ("optimizer", "weights"),
            ("optimizer", "weights", "activations"),
        ),
    },
    never={"ep_overlap": (True,)},
)
