"""DeepSpeed's ZeRO data parallelism around a Hugging Face model."""

from collections.abc import Iterator

from meshplan.spec.columns import SELECTIVE, Layouts
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Workload
from meshplan.spec.model import Model
from meshplan.trainers import base


def rules(model: Model, workload: Workload, chip: Hardware, layouts: Layouts) -> Iterator[base.Rule]:
    for degree in ("tp", "cp", "pp", "ep", "etp"):
        yield getattr(layouts, degree) == 1, f"{degree} 1: only its data parallelism is exported"
    yield (layouts.zero == 0) | (layouts.shard == layouts.dp), "shard = dp: ZeRO shards over all ranks"
    yield layouts.recompute != SELECTIVE, "recompute none or full"


TRAINER = base.Trainer(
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
)
