"""MaxText: one JAX mesh, on which every sharded axis must divide evenly."""

from meshplan.trainers.base import Trainer
from meshplan.trainers.maxtext.rules import rules

TRAINER = Trainer(
    name="maxtext",
    framework="maxtext",
    title="MaxText",
    version="0.2.5",
    rules=rules,
    precisions=("bf16", "fp8", "fp32"),
    zero_stages=(3,),
    schedules=("gpipe", "interleaved"),
    recomputes=("none", "selective", "full"),
    hybrid_sharding=True,
    tp_overlap=False,
    stack={"compile": True},
    switches={
        "loss": ("plain", "chunked"),
        "offload": ((), ("activations",)),
        "recompute_modules": (
            ("attention", "norms", "activation"),
            ("norms", "mlp", "moe"),
            ("attention", "norms", "mlp", "moe"),
        ),
    },
    never={
        "sharded_by": ("fsdp", "deepspeed"),
        "optimizer": ("adafactor", "lion"),
        "optimizer_state": ("8bit",),
    },
    for_tpus=True,
)
